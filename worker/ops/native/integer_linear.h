/* A linear layer in 16-bit integers, which CPUs without a bfloat16 dot product multiply up to twice as fast as floats.
 *
 * Each row of x and each output's weights is scaled to a Euclidean length of LENGTH and rounded. So every element fits
 * 16 bits, and by Cauchy and Schwarz no sum can overflow 32. The error, as a share of a typical output, is about
 * sqrt(inputs) / 80,000: less than rounding x to bfloat16 gives, up to some 10,000 inputs. Weights are converted on
 * every call, which pays only for hundreds of rows. There is no norm and no gate.
 *
 * An integers_*.c file includes vector.h, defines multiply_add and
 *
 *     vector add_products(vector sums, vector a, vector b)    in 32-bit lanes: sums + a.low * b.low + a.high * b.high
 *
 * then includes this.
 */
#pragma once

#include <math.h>

#include "vector.h"

typedef int16_t operand;
typedef int16_t operand_vector __attribute__((vector_size(2 * LANES)));
enum { STEP_INPUTS = 2, LENGTH = 32000 };

INLINE vector step_weights(vector pairs, int input) { return pairs; }

INLINE vector step(vector sums, vector weights, const operand *x) {
    int32_t pair;
    memcpy(&pair, x, sizeof pair);
    return add_products(sums, weights, (vector)(pair + (integer_vector){0}));
}

#include "norm.h"
#include "pairs.h"

struct conversion {
    const struct linear *linear;
    const struct linear_job *job;
    bfloat16 *weights; /* integers, in the same order */
    float *row_units, *output_units;
};

/* Never zero, so that it can divide. */
INLINE float unit_for(float squares) { return sqrtf(squares + 1e-30f) / LENGTH; }

/* The addition leaves the nearest integer in each lane's low 16 bits. */
INLINE bit_vector rounded(vector values, vector scale) {
    return (bit_vector)multiply_add(values, scale, broadcast(0x1.8p23f)) & 0xFFFF;
}

KERNEL void convert_tile(const void *argument, int tile) {
    const struct conversion *conversion = argument;
    const struct linear_job job = *conversion->job;
    int first = part_start(job.linear.rows, job.tiles, tile), inputs = job.linear.inputs;
    int rows = part_start(job.linear.rows, job.tiles, tile + 1) - first;
    operand *operands = (operand *)(job.operands + first * job.row_bytes);
    for (int row = 0; row < rows; row++) {
        const float *x = job.linear.x + (size_t)(first + row) * inputs;
        float unit = conversion->row_units[first + row] = unit_for(sum_of_squares(x, inputs));
        for (int i = 0; i < inputs; i += LANES) {
            bit_vector counts = rounded(load_some(x + i, inputs - i), broadcast(1 / unit));
            operand_vector narrowed = __builtin_convertvector(counts, operand_vector);
            memcpy(operands + operand_offset(rows, row, i), &narrowed, sizeof narrowed);
        }
    }
}

KERNEL void convert_panel(const void *argument, int panel) {
    const struct conversion *conversion = argument;
    int inputs = conversion->linear->inputs, length = ceil_div(inputs, 2) * LINE;
    for (int output = panel * PANEL; output < (panel + 1) * PANEL; output += LANES) {
        const bfloat16 *from = (const bfloat16 *)conversion->linear->matrix.weight + packed_offset(output, 0, inputs);
        bfloat16 *to = conversion->weights + packed_offset(output, 0, inputs);
        vector low_squares = broadcast(0), high_squares = broadcast(0), units;
        for (int at = 0; at < length; at += LINE) {
            bit_vector pairs = (bit_vector)load(from + at);
            vector low = (vector)(pairs << 16), high = (vector)(pairs & 0xFFFF0000);
            low_squares = multiply_add(low, low, low_squares);
            high_squares = multiply_add(high, high, high_squares);
        }
        for (int lane = 0; lane < LANES; lane++) units[lane] = unit_for(low_squares[lane] + high_squares[lane]);
        store(conversion->output_units + output, units);
        vector scale = 1.0f / units;
        for (int at = 0; at < length; at += LINE) {
            bit_vector pairs = (bit_vector)load(from + at);
            bit_vector low = rounded((vector)(pairs << 16), scale), high = rounded((vector)(pairs & 0xFFFF0000), scale);
            store(to + at, (vector)(low | high << 16));
        }
    }
}

KERNEL bool run_integer_linear(struct threads *threads, const struct linear *linear) {
    struct linear_job job = plan_linear(linear, operand_row_bytes(linear));
    int outputs = job.panel_pairs * TILE_COLUMNS;
    size_t weights = packed_offset(outputs, 0, linear->inputs);
    size_t operands = linear->rows * job.row_bytes / sizeof(operand);
    bfloat16 *scratch = threads_scratch(threads, 2 * (weights + operands) + 4 * (outputs + linear->rows));
    if (!scratch) return false;
    float *units = (float *)(scratch + weights + operands);
    struct conversion conversion = {linear, &job, scratch, .row_units = units + outputs, .output_units = units};
    job.linear.matrix.weight = scratch;
    job.operands = (char *)(scratch + weights);
    job.row_units = conversion.row_units;
    job.output_units = conversion.output_units;
    threads_run(threads, convert_panel, &conversion, outputs / PANEL);
    threads_run(threads, convert_tile, &conversion, job.tiles);
    threads_run(threads, multiply_band, &job, job.bands * job.panel_pairs);
    return true;
}
