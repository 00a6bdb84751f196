/* A linear layer, with the norm before it. */
#pragma once

#include <math.h>

#include "bands.h"

INLINE float rms_scale(const float *x, int inputs, float epsilon) {
    return 1 / sqrtf(sum_of_squares(x, inputs) / inputs + epsilon);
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

static bool run_linear(struct threads *threads, const struct linear *linear) {
    struct linear_job job = plan_linear(linear);
    job.operands = threads_scratch(threads, (size_t)linear->rows * job.padded_inputs * sizeof(operand));
    if (!job.operands) return false;
    threads_run(threads, prepare_tile, &job, job.tiles);
    threads_run(threads, multiply_band, &job, job.bands * job.panel_pairs);
    return true;
}
