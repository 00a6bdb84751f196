/* Linear layers, each with the norm before it. A layer's experts are many small ones, so they share two jobs.
 *
 * The file that includes this defines `operand_row_bytes` and `prepare_row`.
 */
#pragma once

#include "bands.h"
#include "norm.h"

INLINE size_t operand_row_bytes(const struct linear *linear);

/* Make `x` one of a tile's rows of operands. If there is a norm, multiply by `scale` and by its weights first. */
INLINE void prepare_row(const struct linear *linear, const float *x, float scale, char *operands, int rows, int row);

struct linear_jobs {
    int count;
    struct linear_job *jobs;
    int *first_tiles, *first_tasks; /* of each job, and then their total */
};

/* The job that has this tile or task. */
static inline int job_of(const int *firsts, int count, int index) {
    int low = 0, high = count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (firsts[middle] <= index)
            low = middle;
        else
            high = middle;
    }
    return low;
}

KERNEL void prepare_tile(const void *argument, int index) {
    const struct linear_jobs *all = argument;
    int own = job_of(all->first_tiles, all->count, index), tile = index - all->first_tiles[own];
    const struct linear_job job = all->jobs[own];
    const struct linear *linear = &job.linear;
    int first = part_start(linear->rows, job.tiles, tile), rows = part_start(linear->rows, job.tiles, tile + 1) - first;
    for (int row = 0; row < rows; row++) {
        size_t source = linear->picked ? linear->picked[first + row] : first + row;
        const float *x = linear->x + source * linear->inputs;
        float scale = linear->norm ? rms_scale(x, linear->inputs, linear->epsilon) : 1;
        prepare_row(linear, x, scale, job.operands + first * job.row_bytes, rows, row);
    }
}

KERNEL void multiply_task(const void *argument, int index) {
    const struct linear_jobs *all = argument;
    int own = job_of(all->first_tasks, all->count, index);
    multiply_band(&all->jobs[own], index - all->first_tasks[own]);
}

KERNEL bool run_linears(struct threads *threads, const struct linear *linears, int count) {
    size_t operand_bytes = 0;
    for (int i = 0; i < count; i++) operand_bytes += linears[i].rows * operand_row_bytes(&linears[i]);
    size_t table_bytes = count * sizeof(struct linear_job) + 2 * (count + 1) * sizeof(int);
    char *operands = threads_scratch(threads, operand_bytes + table_bytes);
    if (!operands) return false;
    struct linear_jobs all = {count, (struct linear_job *)(operands + operand_bytes)};
    all.first_tiles = (int *)(all.jobs + count);
    all.first_tasks = all.first_tiles + count + 1;
    all.first_tiles[0] = all.first_tasks[0] = 0;
    for (int i = 0; i < count; i++) {
        struct linear_job *job = &all.jobs[i];
        *job = plan_linear(&linears[i], operand_row_bytes(&linears[i]));
        job->operands = operands;
        operands += linears[i].rows * job->row_bytes;
        all.first_tiles[i + 1] = all.first_tiles[i] + job->tiles;
        all.first_tasks[i + 1] = all.first_tasks[i] + job->bands * job->panel_pairs;
    }
    threads_run(threads, prepare_tile, &all, all.first_tiles[count]);
    threads_run(threads, multiply_task, &all, all.first_tasks[count]);
    return true;
}
