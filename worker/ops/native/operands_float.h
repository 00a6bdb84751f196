/* The matmul primitives for CPUs without a bfloat16 dot product: activations stay float, and weights are widened.
 *
 * An operand is an activation as the matmul takes it. A step multiplies STEP_INPUTS inputs of each output.
 */
#pragma once

#include "vector.h"

#ifndef ADD_PRODUCT /* A version may have a `multiply_add` for the inner loop alone. */
#define ADD_PRODUCT multiply_add
#endif

typedef float operand;
enum { STEP_INPUTS = 1 };

INLINE void store_operands(operand *to, vector values) { store(to, values); }

/* From LANES outputs' pairs of weights, those of the step that starts at input 0 or 1 of the pair. */
INLINE vector step_weights(vector pairs, int input) {
    return (vector)(input ? (bit_vector)pairs & 0xFFFF0000 : (bit_vector)pairs << 16);
}

INLINE vector step(vector sums, vector weights, const operand *x) { return ADD_PRODUCT(broadcast(*x), weights, sums); }
