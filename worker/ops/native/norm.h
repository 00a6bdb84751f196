/* The RMS norm's pass over a row. */
#pragma once

#include <math.h>

#include "vector.h"

INLINE float sum_of_squares(const float *x, int count) {
    vector squares = broadcast(0);
    for (int i = 0; i < count; i += LANES) {
        vector values = load_some(x + i, count - i);
        squares = multiply_add(values, values, squares);
    }
    return sum_lanes(squares);
}

INLINE float rms_scale(const float *x, int inputs, float epsilon) {
    return 1 / sqrtf(sum_of_squares(x, inputs) / inputs + epsilon);
}
