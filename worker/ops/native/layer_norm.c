/* Layer norm, a row at a time. */
#include <math.h>

#include "kernels.h"

enum { ROWS_PER_TASK = 16 };

/* The mean of (x - centre), or of its square. Separate sums let the compiler use vectors without reordering any. */
static inline float moment(const float *x, int width, float centre, bool squared) {
    float sums[PANEL] = {0}, total = 0;
    int i = 0;
    for (; i + PANEL <= width; i += PANEL)
        for (int lane = 0; lane < PANEL; lane++) {
            float offset = x[i + lane] - centre;
            sums[lane] += squared ? offset * offset : offset;
        }
    for (; i < width; i++) total += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
    for (int lane = 0; lane < PANEL; lane++) total += sums[lane];
    return total / width;
}

static void normalise_rows(const void *job, int task) {
    const struct layer_norm norm = *(const struct layer_norm *)job;
    for (int row = task * ROWS_PER_TASK; row < min((task + 1) * ROWS_PER_TASK, norm.rows); row++) {
        const float *x = norm.x + (size_t)row * norm.width;
        float *out = norm.out + (size_t)row * norm.width;
        float mean = moment(x, norm.width, 0, false);
        float scale = 1 / sqrtf(moment(x, norm.width, mean, true) + norm.epsilon);
        for (int i = 0; i < norm.width; i++) out[i] = (x[i] - mean) * scale * norm.weight[i] + norm.bias[i];
    }
}

void layer_norm(struct threads *threads, const struct layer_norm *norm) {
    threads_run(threads, normalise_rows, norm, ceil_div(norm->rows, ROWS_PER_TASK));
}
