/* A matmul over rows that are already tiles of operands, with the bias, activation and residual after it.
 *
 * A task is two panels times a band of tiles. Tasks of one band are neighbours, so its operands stay in a core's L2
 * cache while the weights stream past. The file that includes this defines `multiply_tile`.
 */
#pragma once

#include "exponential.h"

enum {
    BAND_BYTES = 320 << 10,
    MIN_BAND_ROWS = 48, /* With fewer, streaming the weights would take longer than multiplying them. */
    PREFETCH_BYTES = 48 * LINE_BYTES,
};

struct linear_job {
    struct linear linear;
    char *operands;
    size_t row_bytes; /* of operands */
    int tiles, bands, panel_pairs;
    const float *row_units, *output_units; /* as in pairs.h */
};

struct tile {
    int first_row, rows, first_outputs[2];
    const char *operands, *panels[2];
    size_t ahead; /* Prefetch from so many bytes past each panel's start, */
    int slower;   /* and move on so many times as slowly as through the panel. */
};

/* Write `[rows][TILE_COLUMNS]` sums: the first panel's columns, then the second's. */
INLINE void multiply_tile(const struct linear_job *job, const struct tile *tile, float *sums);

static inline struct linear_job plan_linear(const struct linear *linear, size_t row_bytes) {
    return (struct linear_job){
        .linear = *linear,
        .row_bytes = row_bytes,
        .tiles = ceil_div(linear->rows, TILE_ROWS),
        .bands = ceil_div(linear->rows, max(BAND_BYTES / row_bytes, MIN_BAND_ROWS)),
        .panel_pairs = ceil_div(linear->outputs, linear->gate.weight ? PANEL : TILE_COLUMNS),
    };
}

INLINE vector with_bias(const float *sums, const float *bias, int output, int count) {
    return bias ? load(sums) + load_some(bias + output, count) : load(sums);
}

INLINE vector activate(vector value, enum gelu gelu) {
    return gelu == GELU_TANH ? gelu_tanh(value) : gelu == GELU_ERF ? gelu_erf(value) : silu(value);
}

/* Write the panel of outputs that starts at `first_output`. A gate's sums are in the panel after `sums`. */
INLINE void write_panel(const struct linear *linear, const float *sums, float *out, int rows, int first_output,
                        int columns) {
    for (int row = 0; row < rows; row++, sums += TILE_COLUMNS, out += linear->outputs)
        UNROLL for (int column = 0; column < PANEL; column += LANES) {
            int output = first_output + column, count = columns - column;
            vector value = with_bias(sums + column, linear->matrix.bias, output, count);
            if (linear->gate.weight)
                value *= activate(with_bias(sums + column + PANEL, linear->gate.bias, output, count), linear->gelu);
            else if (linear->gelu)
                value = activate(value, linear->gelu);
            if (linear->add) value += load_some(out + column, count);
            store_some(out + column, value, count);
        }
}

KERNEL void finish_panel(const struct linear *linear, const float *sums, int first_row, int rows, int first_output) {
    float *out = linear->out + (size_t)first_row * linear->outputs + first_output;
    int columns = linear->outputs - first_output;
    if (columns < PANEL || linear->matrix.bias || linear->gate.bias || linear->gelu)
        return write_panel(linear, sums, out, rows, first_output, columns);
    /* The usual case is compiled by itself, without the branches and constants of the others. */
    struct linear usual = {.outputs = linear->outputs, .gate.weight = linear->gate.weight, .add = linear->add};
    write_panel(&usual, sums, out, rows, first_output, PANEL);
}

KERNEL void multiply_band(const void *argument, int task) {
    const struct linear_job *job = argument;
    const struct linear *linear = &job->linear;
    int band = task / job->panel_pairs, panel = task % job->panel_pairs;
    int first_tile = part_start(job->tiles, job->bands, band);
    int tiles = part_start(job->tiles, job->bands, band + 1) - first_tile;

    /* The second panel is the gate's, or is in the matrix's second half. Either way, tasks read two long streams. */
    bool gated = linear->gate.weight;
    int second_panel = gated ? panel : panel + job->panel_pairs;
    size_t bytes = panel_bytes(&linear->quantization, linear->inputs);
    _Alignas(64) float sums[TILE_ROWS * TILE_COLUMNS];
    struct tile tile = {
        .first_outputs = {panel * PANEL, second_panel * PANEL},
        .panels = {(const char *)linear->matrix.weight + panel * bytes,
                   (const char *)(gated ? linear->gate : linear->matrix).weight + second_panel * bytes},
        .slower = tiles,
    };
    for (int i = 0; i < tiles; i++) {
        tile.first_row = part_start(linear->rows, job->tiles, first_tile + i);
        tile.rows = part_start(linear->rows, job->tiles, first_tile + i + 1) - tile.first_row;
        tile.operands = job->operands + tile.first_row * job->row_bytes;
        /* A lone tile waits for memory, and fetches just ahead of itself. Several share the next task's panels. */
        tile.ahead = tiles == 1 ? PREFETCH_BYTES : bytes + part_start(bytes / LINE_BYTES, tiles, i) * LINE_BYTES;
        for (int row = tile.first_row; row < tile.first_row + tile.rows; row++)
            for (int side = 0; side < 2; side++)
                __builtin_prefetch(linear->out + (size_t)row * linear->outputs + tile.first_outputs[side], 1, 2);
        multiply_tile(job, &tile, sums);
        finish_panel(linear, sums, tile.first_row, tile.rows, tile.first_outputs[0]);
        if (!gated) finish_panel(linear, sums + PANEL, tile.first_row, tile.rows, tile.first_outputs[1]);
    }
}
