/* The inner loop of every matmul: up to TILE_ROWS rows of operands times two panels, summed in registers. */
#pragma once

#include "vector.h"

enum {
    TILE_VECTORS = TILE_COLUMNS / LANES,
    SUM_REGISTERS = 2 * TILE_ROWS,
};

/* A tile's operands are `[inputs / PANEL][rows][PANEL]`, so that the loop reads one stream at constant offsets. */
INLINE size_t operand_offset(int rows, int row, int input) {
    return ((size_t)(input / PANEL) * rows + row) * PANEL + input % PANEL;
}

struct product {
    int rows, pairs; /* of inputs */
    const operand *x;
    const bfloat16 *panels[2];
    float *sums; /* The first panel's columns, then the second's. */
    int sums_stride;
    bool resume; /* Go on from what `sums` holds, not from zero. */
    /* Weights that will be wanted soon. Each pointer is prefetched, and moved by the step, once for each pair. */
    const bfloat16 *upcoming[2];
    int upcoming_step;
};

/* The columns of `width` vectors, from vector `first`. Constant arguments make these loops straight code. */
INLINE void multiply_columns(const struct product *product, int rows, int first, int width) {
    vector sums[TILE_ROWS][TILE_VECTORS];
    float *stored = product->sums + first * LANES;
    ptrdiff_t stride = product->sums_stride, upcoming_step = product->upcoming_step;
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < width; v++)
            sums[row][v] = product->resume ? load(stored + row * stride + v * LANES) : broadcast(0);

    const operand *x = product->x;
    const bfloat16 *lines[2] = {product->panels[0], product->panels[1]};
    const bfloat16 *upcoming[2] = {product->upcoming[0], product->upcoming[1]};
    for (int pairs = product->pairs; pairs > 0; pairs -= PANEL / 2, x += (rows - 1) * PANEL) {
        UNROLL for (int pair = 0; pair < PANEL / 2; pair++, x += 2) {
            if (pair == pairs) break;
            UNROLL for (int input = 0; input < 2; input += STEP_INPUTS) {
                vector weights[TILE_VECTORS];
                UNROLL for (int v = 0; v < width; v++) {
                    int column = (first + v) * LANES, panel = column / PANEL;
                    weights[v] = step_weights(load(lines[panel] + column % PANEL * 2), input);
                    if (input == 0 && column % PANEL == 0) __builtin_prefetch(upcoming[panel]);
                }
                UNROLL for (int row = 0; row < rows; row++)
                    UNROLL for (int v = 0; v < width; v++)
                        sums[row][v] = step(sums[row][v], weights[v], x + row * PANEL + input);
            }
            UNROLL for (int panel = 0; panel < 2; panel++) {
                lines[panel] += LINE;
                upcoming[panel] += upcoming_step;
            }
        }
    }

    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < width; v++) store(stored + row * stride + v * LANES, sums[row][v]);
}

INLINE void multiply_rows(const struct product *product, int rows) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    /* Fewer rows take more columns at once, to keep enough independent sums in flight. */
    int fitting = rows * 8 <= SUM_REGISTERS - 4 ? 8 : rows * 4 <= SUM_REGISTERS - 4 ? 4 : 2;
    int width = min(fitting, TILE_VECTORS);
    UNROLL for (int first = 0; first < TILE_VECTORS; first += width) multiply_columns(product, rows, first, width);
}

KERNEL __attribute__((noinline)) void multiply(const struct product *product) {
    _Static_assert(TILE_ROWS <= 12, "add cases");
#define CASE(rows) case rows: multiply_rows(product, rows); break;
    switch (product->rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}
