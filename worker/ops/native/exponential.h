/* The exponential, for softmax and the activations. */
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

INLINE vector minus_magnitude(vector x) { return (vector)((bit_vector)x | 0x80000000); }

/* x * sigmoid(y) */
INLINE vector gate_by(vector x, vector y) {
    vector decay = power_of_two(minus_magnitude(y) * LOG2_E);
    return choose((bit_vector)(y < 0.0f), x * decay, x) / (decay + 1.0f);
}

INLINE vector silu(vector x) { return gate_by(x, x); }

/* (1 + tanh(y)) / 2 is sigmoid(2 y), so the constants are twice the usual ones. */
INLINE vector gelu_tanh(vector x) {
    return gate_by(x, x * multiply_add(x * x, broadcast(0.0713548163f), broadcast(1.59576912f)));
}

/* The normal distribution's tail is within 1e-7, by formula 26.2.17 of Abramowitz and Stegun. */
INLINE vector gelu_erf(vector x) {
    vector t = 1.0f / multiply_add(minus_magnitude(x), broadcast(-0.2316419f), broadcast(1));
    vector series = multiply_add(broadcast(1.330274429f), t, broadcast(-1.821255978f));
    series = multiply_add(series, t, broadcast(1.781477937f));
    series = multiply_add(series, t, broadcast(-0.356563782f));
    series = multiply_add(series, t, broadcast(0.319381530f));
    vector tail = series * t * 0.39894228f * power_of_two(x * x * (-LOG2_E / 2));
    return x * choose((bit_vector)(x < 0.0f), tail, 1.0f - tail);
}
