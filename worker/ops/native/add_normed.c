/* The residual sum of a model that normalises what each branch gives. */
#include <math.h>

#include "kernels.h"

static void add_row(const void *job, int row) {
    const struct normed_sum *sum = job;
    int width = sum->width, whole = width - width % PANEL;
    const float *restrict x = sum->x + (size_t)row * width, *restrict norm = sum->norm;
    float *restrict target = sum->target + (size_t)row * width, squares[PANEL] = {0}, total = 0;
    for (int i = 0; i < whole; i += PANEL)
        for (int lane = 0; lane < PANEL; lane++) squares[lane] += x[i + lane] * x[i + lane];
    for (int i = whole; i < width; i++) total += x[i] * x[i];
    for (int lane = 0; lane < PANEL; lane++) total += squares[lane];
    float scale = 1 / sqrtf(total / width + sum->epsilon);
    for (int i = 0; i < width; i++) target[i] += x[i] * scale * norm[i];
}

void add_normed(struct threads *threads, const struct normed_sum *sum) {
    threads_run(threads, add_row, sum, sum->rows);
}
