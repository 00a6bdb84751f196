/* The exponential, for softmax and SiLU. */
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f

/* 2 ** x for x <= 0, within 3e-7 of it. It is exactly 1 at 0, and exactly 0 where it would near the slow subnormals. */
INLINE vector power_of_two(vector x) {
    const float rounder = 0x1.8p23f + 127; /* Adding it leaves round(x) + 127, a float's exponent, in the low bits. */
    vector rounded = x + rounder, fraction = x - (rounded - rounder);
    vector series = multiply_add(broadcast(0.00132647234f), fraction, broadcast(0.00967151833f));
    series = multiply_add(series, fraction, broadcast(0.055507338f));
    series = multiply_add(series, fraction, broadcast(0.24022242f));
    series = multiply_add(series, fraction, broadcast(0.693146978f));
    series = multiply_add(series, fraction, broadcast(1));
    return choose((bit_vector)(x < -100.0f), broadcast(0), series * (vector)((bit_vector)rounded << 23));
}

INLINE vector silu(vector x) {
    vector minus_magnitude = (vector)((bit_vector)x | 0x80000000), decay = power_of_two(minus_magnitude * LOG2_E);
    return choose((bit_vector)(x < 0.0f), x * decay, x) / (decay + 1.0f);
}
