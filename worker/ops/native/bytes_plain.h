/* The primitives of quantized_linear.h as VNNI has them, in plain C. */
#pragma once

#include "vector.h"

#define HAS_VNNI 1

INLINE vector add_bytes(vector sums, vector codes, vector x) {
    integer_vector total = (integer_vector)sums;
    for (int shift = 0; shift < 32; shift += 8) {
        integer_vector signed_bytes = (integer_vector)((bit_vector)x << (24 - shift)) >> 24;
        total += (integer_vector)((bit_vector)codes >> shift & 0xFF) * signed_bytes;
    }
    return (vector)total;
}
