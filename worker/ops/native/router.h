/* Chooses each row's experts, in float32. */
#pragma once

#include "exponential.h"
#include "norm.h"

enum { TASK_EXPERTS = 8 };

KERNEL void score_experts(const void *argument, int task) {
    const struct routing routing = *(const struct routing *)argument;
    size_t row = task % routing.rows, width = routing.width;
    int first = task / routing.rows * TASK_EXPERTS;
    const float *x = routing.x + row * width, *weights[TASK_EXPERTS];
    vector sums[TASK_EXPERTS];
    for (int e = 0; e < TASK_EXPERTS; e++) {
        weights[e] = routing.router + min(first + e, routing.experts - 1) * width;
        sums[e] = broadcast(0);
    }
    for (int i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vector values = load_some(x + i, left) * load_some(routing.norm + i, left);
        UNROLL for (int e = 0; e < TASK_EXPERTS; e++)
            sums[e] = multiply_add(values, load_some(weights[e] + i, left), sums[e]);
    }
    for (int e = 0; e < min(TASK_EXPERTS, routing.experts - first); e++)
        routing.logits[row * routing.experts + first + e] = sum_lanes(sums[e]);
}

/* A softmax over the logits, which still lack the norm's scale. */
INLINE void to_probabilities(float *logits, int count, float scale) {
    float largest = logits[0], total = 0;
    for (int e = 1; e < count; e++) largest = logits[e] > largest ? logits[e] : largest;
    for (int e = 0; e < count; e += LANES) {
        vector below = minus_magnitude((load_some(logits + e, count - e) - largest) * scale);
        store_some(logits + e, power_of_two(below * LOG2_E), count - e);
    }
    for (int e = 0; e < count; e++) total += logits[e];
    for (int e = 0; e < count; e++) logits[e] /= total;
}

/* Of equal scores the lower expert wins. Whatever the scores, NaN too, the row gets that many different experts. */
KERNEL void choose_experts(const void *argument, int row) {
    const struct routing *routing = argument;
    int count = routing->experts;
    float *probabilities = routing->logits + (size_t)row * count, scores[count];
    const float *x = routing->x + (size_t)row * routing->width;
    to_probabilities(probabilities, count, rms_scale(x, routing->width, routing->epsilon));
    bool is_chosen[count];
    for (int e = 0; e < count; e++) {
        scores[e] = probabilities[e] + (routing->choice_bias ? routing->choice_bias[e] : 0);
        is_chosen[e] = false;
    }
    float total = 0;
    for (int turn = 0; turn < routing->chosen; turn++) {
        int best = -1;
        for (int e = 0; e < count; e++)
            if (!is_chosen[e] && (best < 0 || scores[e] > scores[best])) best = e;
        is_chosen[best] = true;
        total += probabilities[best];
    }
    float divisor = routing->least_sum < 0 ? 1 : total > routing->least_sum ? total : routing->least_sum;
    struct slot *slot = routing->slots + (size_t)row * routing->chosen;
    for (int e = 0; e < count; e++)
        if (is_chosen[e]) *slot++ = (struct slot){.expert = e, .weight = probabilities[e] / divisor};
}

static void run_routing(struct threads *threads, const struct routing *routing) {
    threads_run(threads, score_experts, routing, routing->rows * ceil_div(routing->experts, TASK_EXPERTS));
    threads_run(threads, choose_experts, routing, routing->rows);
}
