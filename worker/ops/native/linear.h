/* Linear layers with bfloat16 weights. */
#pragma once

#include "linears.h"
#include "pairs.h"

INLINE void prepare_row(const struct linear *linear, const float *x, float scale, char *operands, int rows, int row) {
    for (int i = 0; i < linear->inputs; i += LANES) {
        vector values = load_some(x + i, linear->inputs - i);
        if (linear->norm) values = values * scale * load_some(linear->norm + i, linear->inputs - i);
        store_operands((operand *)operands + operand_offset(rows, row, i), values);
    }
}

static inline bool run_linear(struct threads *threads, const struct linear *linear) {
    return run_linears(threads, linear, 1);
}
