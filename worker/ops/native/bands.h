/* A matmul over rows that are already tiles of operands, with the bias, activation and residual after it.
 *
 * A task is two panels times a band of tiles. Tasks of one band are neighbours, so its operands stay in a core's L2
 * cache while the weights stream past.
 */
#pragma once

#include "exponential.h"
#include "tile.h"

enum {
    BAND_BYTES = 320 << 10,
    MIN_BAND_ROWS = 48, /* With fewer, streaming the weights would take longer than multiplying them. */
    PREFETCH_LINES = 48,
};

struct linear_job {
    struct linear linear;
    operand *operands;
    int padded_inputs, tiles, bands, panel_pairs;
    const float *row_units, *output_units; /* If sums are integers, what a 1 stands for in each. Otherwise NULL. */
};

static inline struct linear_job plan_linear(const struct linear *linear) {
    int padded_inputs = whole_panels(linear->inputs);
    return (struct linear_job){
        .linear = *linear,
        .padded_inputs = padded_inputs,
        .tiles = ceil_div(linear->rows, TILE_ROWS),
        .bands = ceil_div(linear->rows, max(BAND_BYTES / (padded_inputs * sizeof(operand)), MIN_BAND_ROWS)),
        .panel_pairs = ceil_div(linear->outputs, linear->gate.weight ? PANEL : TILE_COLUMNS),
    };
}

INLINE float sum_of_squares(const float *x, int count) {
    vector squares = broadcast(0);
    for (int i = 0; i < count; i += LANES) {
        vector values = load_some(x + i, count - i);
        squares = multiply_add(values, values, squares);
    }
    return sum_lanes(squares);
}

/* Turn a panel's integer sums into floats. */
INLINE void scale_panel(const struct linear_job *job, float *sums, int first_row, int rows, int first_output) {
    for (int column = 0; column < PANEL; column += LANES) {
        vector output_units = load(job->output_units + first_output + column);
        for (int row = 0; row < rows; row++) {
            float *sum = sums + row * TILE_COLUMNS + column;
            vector counts = __builtin_convertvector((integer_vector)load(sum), vector);
            store(sum, counts * (output_units * job->row_units[first_row + row]));
        }
    }
}

INLINE vector with_bias(const float *sums, const float *bias, int output, int count) {
    return bias ? load(sums) + load_some(bias + output, count) : load(sums);
}

/* Write the panel of outputs that starts at `first_output`. A gate's sums are in the panel after `sums`. */
KERNEL void finish_panel(const struct linear *argument, const float *sums, int first_row, int rows, int first_output) {
    const struct linear linear = *argument;
    for (int column = 0; column < PANEL; column += LANES) {
        int output = first_output + column, count = linear.outputs - output;
        for (int row = 0; row < rows; row++) {
            const float *sum = sums + row * TILE_COLUMNS + column;
            float *out = linear.out + (size_t)(first_row + row) * linear.outputs + output;
            vector value = with_bias(sum, linear.matrix.bias, output, count);
            if (linear.gate.weight) value *= silu(with_bias(sum + PANEL, linear.gate.bias, output, count));
            if (linear.gelu) value = linear.gelu == GELU_TANH ? gelu_tanh(value) : gelu_erf(value);
            if (linear.add) value += load_some(out, count);
            store_some(out, value, count);
        }
    }
}

KERNEL void multiply_band(const void *argument, int task) {
    const struct linear_job *job = argument;
    const struct linear *linear = &job->linear;
    int band = task / job->panel_pairs, output = task % job->panel_pairs * PANEL;
    int first_tile = part_start(job->tiles, job->bands, band);
    int tiles = part_start(job->tiles, job->bands, band + 1) - first_tile;

    /* The second panel is the gate's, or is in the matrix's second half. Either way, tasks read two long streams. */
    bool gated = linear->gate.weight;
    int second_output = gated ? output : output + job->panel_pairs * PANEL;
    _Alignas(64) float sums[TILE_ROWS * TILE_COLUMNS];
    struct product product = {
        .pairs = ceil_div(linear->inputs, 2),
        .panels = {linear->matrix.weight + packed_offset(output, 0, linear->inputs),
                   (gated ? linear->gate : linear->matrix).weight + packed_offset(second_output, 0, linear->inputs)},
        .sums = sums,
        .sums_stride = TILE_COLUMNS,
        .upcoming_step = ceil_div(LINE, tiles),
    };
    for (int i = 0; i < tiles; i++) {
        int first_row = part_start(linear->rows, job->tiles, first_tile + i);
        product.rows = part_start(linear->rows, job->tiles, first_tile + i + 1) - first_row;
        product.x = job->operands + (size_t)first_row * job->padded_inputs;
        /* A lone tile waits for memory, and fetches just ahead of itself. Several share the next task's panels. */
        int lines_ahead = tiles == 1 ? PREFETCH_LINES : product.pairs + part_start(product.pairs, tiles, i);
        for (int panel = 0; panel < 2; panel++) product.upcoming[panel] = product.panels[panel] + lines_ahead * LINE;
        for (int row = first_row; row < first_row + product.rows; row++) {
            __builtin_prefetch(linear->out + (size_t)row * linear->outputs + output, 1, 2);
            __builtin_prefetch(linear->out + (size_t)row * linear->outputs + second_output, 1, 2);
        }
        multiply(&product);
        if (job->row_units) {
            scale_panel(job, sums, first_row, product.rows, output);
            scale_panel(job, sums + PANEL, first_row, product.rows, second_output);
        }
        finish_panel(linear, sums, first_row, product.rows, output);
        if (!gated) finish_panel(linear, sums + PANEL, first_row, product.rows, second_output);
    }
}
