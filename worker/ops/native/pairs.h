/* The tiles of bands.h, for weights in 16-bit pairs.
 *
 * If the sums are integers, the job's `row_units` and `output_units` say what a 1 stands for. Otherwise they are NULL.
 */
#pragma once

#include "bands.h"
#include "tile.h"

INLINE size_t operand_row_bytes(const struct linear *linear) { return whole_panels(linear->inputs) * sizeof(operand); }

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

INLINE void multiply_tile(const struct linear_job *job, const struct tile *tile, float *sums) {
    struct product product = {
        .rows = tile->rows,
        .pairs = ceil_div(job->linear.inputs, 2),
        .x = (const operand *)tile->operands,
        .sums = sums,
        .sums_stride = TILE_COLUMNS,
        .upcoming_step = ceil_div(LINE, tile->slower),
    };
    /* A tile that takes its panels in turn would overtake what it prefetches, so it prefetches the next task's. */
    size_t ahead = tile->ahead;
    if (tile->slower == 1 && width_for(tile->rows) < TILE_VECTORS) ahead = (size_t)product.pairs * LINE_BYTES;
    for (int panel = 0; panel < 2; panel++) {
        product.panels[panel] = (const bfloat16 *)tile->panels[panel];
        product.upcoming[panel] = (const bfloat16 *)(tile->panels[panel] + ahead);
    }
    multiply(&product);
    for (int panel = 0; job->row_units && panel < 2; panel++)
        scale_panel(job, sums + panel * PANEL, tile->first_row, tile->rows, tile->first_outputs[panel]);
}
