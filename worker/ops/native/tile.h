/* The inner loop of every matmul: up to TILE_ROWS rows of operands times two panels, summed in registers. */
#pragma once

#include "vector.h"

enum {
    TILE_VECTORS = TILE_COLUMNS / LANES,
    SUM_REGISTERS = 2 * TILE_ROWS,
    RUN_PAIRS = PANEL / 2, /* The inner loop takes a run of PANEL inputs at a time. */
};

/* A tile's operands are `[inputs / PANEL][rows][PANEL]`, so that the loop reads one stream at constant offsets. */
INLINE size_t operand_offset(size_t rows, size_t row, size_t input) {
    return (input / PANEL * rows + row) * PANEL + input % PANEL;
}

struct product {
    int rows, pairs; /* of inputs */
    const operand *x;
    const bfloat16 *panels[2];
    float *sums; /* The first panel's columns, then the second's. */
    int sums_stride;
    bool resume; /* Go on from what `sums` holds, not from zero. */
    /* Weights that will be wanted soon. Each pointer is prefetched, and moved by the step, once for each pair of a
     * whole run. They take turns even if the panels do not, as memory serves two streams faster than one. */
    const bfloat16 *upcoming[2];
    int upcoming_step;
};

INLINE void multiply_pair(vector sums[][TILE_VECTORS], const bfloat16 *const lines[2], int pair, const operand *x,
                          int rows, int first, int width) {
    UNROLL for (int input = 0; input < 2; input += STEP_INPUTS) {
        vector weights[TILE_VECTORS];
        UNROLL for (int v = 0; v < width; v++) {
            int column = (first + v) * LANES, panel = column / PANEL;
            weights[v] = step_weights(load(lines[panel] + pair * LINE + column % PANEL * 2), input);
            /* Whichever are fewer, the rows' operands or the weights, stay in registers. */
            if (rows < width)
                UNROLL for (int row = 0; row < rows; row++)
                    sums[row][v] = step(sums[row][v], weights[v], x + row * PANEL + 2 * pair + input);
        }
        if (rows >= width)
            UNROLL for (int row = 0; row < rows; row++)
                UNROLL for (int v = 0; v < width; v++)
                    sums[row][v] = step(sums[row][v], weights[v], x + row * PANEL + 2 * pair + input);
    }
}

/* The columns of `width` vectors, from vector `first`, and `turn` pairs in each turn of the loop, of which there is at
 * least one. Constant arguments make the other loops straight code. */
INLINE void multiply_columns(const struct product *product, const bfloat16 *upcoming[2], int rows, int first, int width,
                             int turn) {
    static const float zeros[TILE_COLUMNS]; /* Given a choice for each sum, GCC passes them all through the stack. */
    vector sums[TILE_ROWS][TILE_VECTORS];
    const float *from = product->resume ? product->sums + first * LANES : zeros;
    ptrdiff_t from_stride = product->resume ? product->sums_stride : 0;
    UNROLL for (int row = 0; row < rows; row++, from += from_stride)
        UNROLL for (int v = 0; v < width; v++) sums[row][v] = load(from + v * LANES);

    const operand *x = product->x;
    const bfloat16 *lines[2] = {product->panels[0], product->panels[1]};
    ptrdiff_t upcoming_step = product->upcoming_step;
    int pairs = product->pairs, passes = TILE_VECTORS / width;
    _Pragma("GCC unroll 1") do {
        UNROLL for (int pair = 0; pair < turn; pair++) {
            UNROLL for (int stream = 0; stream < 2; stream++)
                if (turn == RUN_PAIRS && pair % passes == stream % passes) {
                    __builtin_prefetch(upcoming[stream]);
                    upcoming[stream] += upcoming_step;
                }
            multiply_pair(sums, lines, pair, x, rows, first, width);
        }
        UNROLL for (int panel = 0; panel < 2; panel++) lines[panel] += turn * LINE;
        x += turn == RUN_PAIRS ? rows * PANEL : 2;
    } while ((pairs -= turn) >= turn);

    float *to = product->sums + first * LANES;
    ptrdiff_t stride = product->sums_stride;
    UNROLL for (int row = 0; row < rows; row++, to += stride)
        UNROLL for (int v = 0; v < width; v++) store(to + v * LANES, sums[row][v]);
}

/* Fewer rows take more vectors of columns at once, to keep enough independent sums in flight. */
INLINE int width_for(int rows) {
    return min(rows * 8 <= SUM_REGISTERS ? 8 : rows * 4 <= SUM_REGISTERS ? 4 : 2, TILE_VECTORS);
}

INLINE void multiply_rows(const struct product *product, int rows, int turn) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    int width = width_for(rows);
    const bfloat16 *upcoming[2] = {product->upcoming[0], product->upcoming[1]};
    UNROLL for (int first = 0; first < TILE_VECTORS; first += width)
        multiply_columns(product, upcoming, rows, first, width, turn);
}

INLINE void multiply_any_rows(const struct product *product, int turn) {
    _Static_assert(TILE_ROWS <= 12, "add cases");
#define CASE(rows) case rows: multiply_rows(product, rows, turn); break;
    switch (product->rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}

KERNEL __attribute__((noinline)) void multiply_runs(const struct product *product) {
    multiply_any_rows(product, RUN_PAIRS);
}

/* For less than a run. With this apart, the loop over runs has no branch within a turn. */
KERNEL __attribute__((noinline)) void multiply_rest(const struct product *product) { multiply_any_rows(product, 1); }

INLINE void multiply(const struct product *product) {
    int left = product->pairs % RUN_PAIRS, in_runs = product->pairs - left;
    if (in_runs) multiply_runs(product);
    if (!left) return;
    struct product rest = *product;
    rest.pairs = left;
    rest.x += operand_offset(rest.rows, 0, 2 * in_runs);
    rest.resume |= in_runs > 0;
    for (int panel = 0; panel < 2; panel++) rest.panels[panel] += (size_t)in_runs * LINE;
    multiply_rest(&rest);
}
