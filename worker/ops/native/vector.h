/* Vectors of LANES floats. Arithmetic on them is written with C's operators.
 *
 * A version_*.c file defines TARGET, LANES and TILE_ROWS, includes this, defines the primitives
 *
 *     vector multiply_add(vector a, vector b, vector c)    a * b + c
 *     vector maximum(vector a, vector b)
 *
 * and those of operands_float.h, then includes linear.h, router.h, attention.h and sample.h. For integers_*.c,
 * see integer_linear.h, and for quantized_*.c, see quantized_linear.h.
 */
#pragma once

#include "kernels.h"

#define KERNEL static __attribute__((TARGET))
#define INLINE static inline __attribute__((always_inline, TARGET))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t bit_vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integer_vector __attribute__((vector_size(4 * LANES)));

INLINE vector broadcast(float value) { return value - (vector){0}; }

INLINE vector load(const void *from) {
    vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, vector value) { memcpy(to, &value, sizeof value); }

/* These touch no memory past the first `count` floats. The other lanes load as zero. */
INLINE vector load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {0};
    for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane];
    return load(lanes);
}

INLINE void store_some(float *to, vector value, int count) {
    if (count >= LANES)
        store(to, value);
    else
        for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE float sum_lanes(vector value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[half + lane];
    return lanes[0];
}

INLINE float largest_lane(vector value) {
    float largest = value[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) largest = value[lane] > largest ? value[lane] : largest;
    return largest;
}

/* `condition` is a comparison's result: all ones or all zeros in each lane. */
INLINE vector choose(bit_vector condition, vector yes, vector no) {
    return (vector)((condition & (bit_vector)yes) | (~condition & (bit_vector)no));
}
