/* Chooses a token for each row of logits, as ../../draws.py describes. ../../sampler.py is the oracle.
 *
 * A task is one row, so its result depends on nothing else. Scores are edited in place.
 */
#pragma once

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "exponential.h"

enum { SEGMENT = 256 };

/* The highest of the scores, or NaN if any is. */
KERNEL float highest_score(const float *scores, int count) {
    vector peaks[2] = {broadcast(-INFINITY), broadcast(-INFINITY)};
    bit_vector is_nan = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        UNROLL for (int half = 0; half < 2; half++) {
            vector values = load(scores + i + half * LANES);
            peaks[half] = maximum(peaks[half], values);
            is_nan |= (bit_vector)(values != values);
        }
    float highest = largest_lane(maximum(peaks[0], peaks[1]));
    for (int lane = 0; lane < LANES; lane++)
        if (is_nan[lane]) return NAN;
    for (; i < count; i++)
        if (!(scores[i] <= highest) && !isnan(highest)) highest = scores[i];
    return highest;
}

KERNEL int first_equal(const float *scores, int count, float wanted) {
    int first = 0;
    for (; first + SEGMENT < count; first += SEGMENT) {
        int found = 0;
        for (int i = first; i < first + SEGMENT; i++) found |= scores[i] == wanted;
        if (found) break;
    }
    while (scores[first] != wanted) first++;
    return first;
}

/* The weights of a draw. Only those above `floor` count. */
struct lottery {
    const float *scores;
    int count;
    float highest, coldness, floor;
};

INLINE vector weights_at(const struct lottery *lottery, int first) {
    int left = lottery->count - first;
    vector scores = load_some(lottery->scores + first, left);
    for (int lane = left; lane < LANES; lane++) scores[lane] = -INFINITY;
    vector weights = power_of_two((scores - lottery->highest) * lottery->coldness * LOG2_E);
    return choose((bit_vector)(weights > lottery->floor), weights, broadcast(0));
}

/* Write the running sum at the end of each segment, and return the last. */
KERNEL double sum_segments(struct lottery lottery, double *bounds) {
    double total = 0;
    for (int first = 0; first < lottery.count; first += SEGMENT) {
        vector sums = broadcast(0);
        if (first + SEGMENT <= lottery.count) {
            struct lottery whole = lottery; /* With a constant count, the loop has no tail to look for. */
            whole.scores += first, whole.count = SEGMENT;
            for (int i = 0; i <= SEGMENT - LANES; i += LANES) sums += weights_at(&whole, i);
        } else
            for (int i = first; i < lottery.count; i += LANES) sums += weights_at(&lottery, i);
        *bounds++ = total += sum_lanes(sums);
    }
    return total;
}

/* The index at which the running sum passes `target`, and its weight. Rounding never picks a weight of zero. */
KERNEL int invert(const struct lottery *lottery, const double *bounds, double total, double target, float *weight) {
    int segment = 0, chosen = 0;
    while (bounds[segment] <= target && bounds[segment] < total) segment++;
    double left = target - (segment ? bounds[segment - 1] : 0);
    for (int first = segment * SEGMENT; first < min((segment + 1) * SEGMENT, lottery->count); first += LANES) {
        vector weights = weights_at(lottery, first);
        for (int lane = 0; lane < LANES; lane++) {
            if (!weights[lane]) continue;
            chosen = first + lane, *weight = weights[lane];
            if ((left -= *weight) < 0) return chosen;
        }
    }
    return chosen;
}

KERNEL int draw_index(const float *scores, int count, float highest, const struct draw *draw) {
    struct lottery lottery = {scores, count, highest, draw->coldness, draw->min_p ? nextafterf(draw->min_p, 0) : 0};
    double bounds[ceil_div(count, SEGMENT)], total = sum_segments(lottery, bounds), enough = draw->top_p * total;
    for (uint32_t attempt = 0;; attempt++) {
        float weight = 1;
        int index = invert(&lottery, bounds, total, uniform(draw, attempt) * total, &weight);
        if (draw->top_p == 1 || weight == 1) return index;
        lottery.floor = weight;
        total = sum_segments(lottery, bounds);
        if (total < enough || !total) return index;
    }
}

INLINE float log_probability(float logit, float highest, float log_total) {
    return fmaxf(logit - highest - log_total, -FLT_MAX);
}

/* `logits` takes what each edited token's score was. */
KERNEL void apply_edits(float *scores, const struct draw *draw, const struct edit *edits, float *logits) {
    for (int i = 0; i < draw->edits; i++) {
        float *score = scores + edits[i].token;
        logits[i] = *score;
        *score += edits[i].bias;
        if (edits[i].is_repeat && draw->repetition_penalty != 1) {
            double moved = *score > 0 ? *score / draw->repetition_penalty : *score * draw->repetition_penalty;
            *score = fmin(fmax(moved, -FLT_MAX), FLT_MAX);
        }
        if (edits[i].count) *score -= draw->presence_penalty + draw->frequency_penalty * edits[i].count;
    }
}

KERNEL void apply_mask(float *scores, int count, const uint8_t *mask) {
    bit_vector lane_bits;
    for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1u << lane;
    int i = 0;
    for (; i + 16 <= count; i += 16)
        UNROLL for (int at = 0; at < 16; at += LANES) {
            uint32_t bits = (mask[i / 8] | mask[i / 8 + 1] << 8) >> at;
            bit_vector is_allowed = (bit_vector)((lane_bits & bits) != 0);
            store(scores + i + at, choose(is_allowed, load(scores + i + at), broadcast(-INFINITY)));
        }
    for (; i < count; i++)
        if (!(mask[i / 8] >> i % 8 & 1)) scores[i] = -INFINITY;
}

struct sampling_job {
    struct sampling sampling;
    float *edited_logits; /* one for each edit */
    _Atomic bool *is_out_of_memory;
};

KERNEL int choose_token(const struct sampling_job *job, float *scores, float highest, const struct draw *draw) {
    const struct sampling *sampling = &job->sampling;
    int count = sampling->vocabulary;
    apply_edits(scores, draw, sampling->edits + draw->first_edit, job->edited_logits + draw->first_edit);
    if (draw->mask != NONE) apply_mask(scores, count, sampling->masks + draw->mask * sampling->mask_bytes);
    if (draw->edits || draw->mask != NONE) highest = highest_score(scores, count);
    if (!isfinite(highest)) return FAILED;
    if (!draw->coldness) return first_equal(scores, count, highest);
    if (draw->top_k <= 0 || draw->top_k >= count) return draw_index(scores, count, highest, draw);

    int32_t *kept = malloc((size_t)draw->top_k * (sizeof(int32_t) + sizeof(float)));
    if (!kept) {
        *job->is_out_of_memory = true;
        return FAILED;
    }
    float *kept_scores = (float *)(kept + draw->top_k);
    find_largest(scores, count, draw->top_k, kept, kept_scores);
    int token = kept[draw_index(kept_scores, draw->top_k, highest, draw)];
    free(kept);
    return token;
}

KERNEL void sample_row(const void *argument, int row) {
    const struct sampling_job *job = argument;
    const struct sampling *sampling = &job->sampling;
    const struct draw *draw = sampling->draws + row;
    int count = sampling->vocabulary;
    float *scores = sampling->logits + (size_t)row * count, highest = highest_score(scores, count), log_total = 0;
    sampling->ids[row] = FAILED;
    if (!isfinite(highest)) return;

    if (draw->alternatives != NONE) {
        double bounds[ceil_div(count, SEGMENT)];
        log_total = log(sum_segments((struct lottery){scores, count, highest, 1, 0}, bounds));
        int alternatives = min(draw->alternatives, count);
        float *top = sampling->top_logprobs + (size_t)row * sampling->top_width;
        find_largest(scores, count, alternatives, sampling->top_ids + (size_t)row * sampling->top_width, top);
        for (int i = 0; i < alternatives; i++) top[i] = log_probability(top[i], highest, log_total);
    }
    int token = sampling->ids[row] = draw->given == NONE ? choose_token(job, scores, highest, draw) : draw->given;
    if (token == FAILED || draw->alternatives == NONE) return;
    float logit = scores[token];
    for (int i = draw->first_edit; i < draw->first_edit + draw->edits; i++)
        if (sampling->edits[i].token == token) logit = job->edited_logits[i];
    sampling->logprobs[row] = log_probability(logit, highest, log_total);
}

static bool run_sampling(struct threads *threads, const struct sampling *sampling) {
    _Atomic bool is_out_of_memory = false;
    float *edited_logits = threads_scratch(threads, sampling->edit_count * sizeof(float));
    if (!edited_logits) return false;
    struct sampling_job job = {*sampling, edited_logits, &is_out_of_memory};
    threads_run(threads, sample_row, &job, sampling->rows);
    return !is_out_of_memory;
}
