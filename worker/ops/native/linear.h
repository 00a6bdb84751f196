/* A linear layer, with the norm before it and the bias, activation and residual after it.
 *
 * The rows are first turned into tiles of operands. A task is then two panels times a band of tiles. Tasks of one
 * band are neighbours, so its operands stay in a core's L2 cache while the weights stream past.
 */
#pragma once

#include <math.h>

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
};

KERNEL float rms_scale(const float *x, int inputs, float epsilon) {
    vector squares = broadcast(0);
    for (int i = 0; i < inputs; i += LANES) {
        vector values = load_some(x + i, inputs - i);
        squares = multiply_add(values, values, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) / inputs + epsilon);
}

KERNEL void prepare_tile(const void *argument, int tile) {
    const struct linear_job *job = argument;
    const struct linear linear = job->linear;
    int first = part_start(linear.rows, job->tiles, tile), rows = part_start(linear.rows, job->tiles, tile + 1) - first;
    operand *operands = job->operands + (size_t)first * job->padded_inputs;
    for (int row = 0; row < rows; row++) {
        const float *x = linear.x + (size_t)(first + row) * linear.inputs;
        float scale = linear.norm ? rms_scale(x, linear.inputs, linear.epsilon) : 1;
        for (int i = 0; i < linear.inputs; i += LANES) {
            vector values = load_some(x + i, linear.inputs - i);
            if (linear.norm) values = values * scale * load_some(linear.norm + i, linear.inputs - i);
            store_operands(operands + operand_offset(rows, row, i), values);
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
        finish_panel(linear, sums, first_row, product.rows, output);
        if (!gated) finish_panel(linear, sums + PANEL, first_row, product.rows, second_output);
    }
}

static bool run_linear(struct threads *threads, const struct linear *linear) {
    struct linear_job job = {
        .linear = *linear,
        .padded_inputs = whole_panels(linear->inputs),
        .tiles = ceil_div(linear->rows, TILE_ROWS),
        .panel_pairs = ceil_div(linear->outputs, linear->gate.weight ? PANEL : TILE_COLUMNS),
    };
    size_t row_bytes = job.padded_inputs * sizeof(operand);
    job.bands = ceil_div(linear->rows, max(BAND_BYTES / row_bytes, MIN_BAND_ROWS));
    job.operands = threads_scratch(threads, linear->rows * row_bytes);
    if (!job.operands) return false;
    threads_run(threads, prepare_tile, &job, job.tiles);
    threads_run(threads, multiply_band, &job, job.bands * job.panel_pairs);
    return true;
}
