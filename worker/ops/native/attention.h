/* Causal attention over paged KV, the same code for prefill and decode. Rows that all claim the last position
 * attend to everything, which is what a vision tower needs.
 *
 * A query is one head of one row. A task takes queries of one sequence that share a KV head, so that they share its
 * loads, and walks the context in spans. Each query keeps a running softmax: its largest score so far, the total of
 * its weights, and its weighted sum of values. Spans start at fixed positions, and a position in a query's future
 * or before its window adds exactly zero, so a query's result does not depend on the others in its tile.
 */
#pragma once

#include <float.h>
#include <math.h>

#include "exponential.h"
#include "tile.h"

enum {
    SPAN = 256,
    SCORES_STRIDE = SPAN + PANEL, /* Rows a power of two apart would compete for the same cache sets. */
    TASK_QUERIES = 48,
    TASK_TILES = TASK_QUERIES / TILE_ROWS,
};

/* Query `q` of a sequence is head `q % group` of the KV head's group, in the sequence's row `q / group`. */
struct attention_task {
    int sequence, kv_head, first_query, queries;
};

struct attention_job {
    struct attention attention;
    const struct attention_task *tasks;
    int task_count;
};

struct query_tile {
    int rows;
    int length; /* of the longest context, which is the last row's */
    int firsts[TILE_ROWS], lengths[TILE_ROWS]; /* A row sees the positions from the one to the other. */
    size_t offsets[TILE_ROWS]; /* in the queries and in the output */
    float largest[TILE_ROWS];
    vector totals[TILE_ROWS];
    operand *queries;
    float *mixed; /* rows of `mixed_stride` */
};

/* With an odd number of panels, the last is multiplied twice, and the spare sums land in the padding. */
INLINE int mixed_stride(int head_dim) { return ceil_div(head_dim, TILE_COLUMNS) * TILE_COLUMNS; }

INLINE int first_seen(const struct attention *attention, int position) {
    return attention->window ? max(position + 1 - attention->window, 0) : 0;
}

KERNEL void begin_tile(struct query_tile *tile, const struct attention *attention, struct attention_task task,
                       int first_query) {
    const struct paging *paging = &attention->paging;
    int head_dim = paging->head_dim, group = paging->query_heads / paging->kv_heads;
    float scale = LOG2_E / sqrtf(head_dim); /* Scores are in base two. */
    for (int i = 0; i < tile->rows; i++) {
        int row = paging->starts[task.sequence] + (first_query + i) / group;
        int head = task.kv_head * group + (first_query + i) % group;
        tile->length = tile->lengths[i] = paging->positions[row] + 1;
        tile->firsts[i] = first_seen(attention, paging->positions[row]);
        tile->offsets[i] = ((size_t)row * paging->query_heads + head) * head_dim;
        tile->largest[i] = -FLT_MAX; /* finite, so that a span which the row does not see gives no NaN */
        tile->totals[i] = broadcast(0);
        const float *query = attention->queries + tile->offsets[i];
        for (int d = 0; d < head_dim; d += LANES)
            store_operands(tile->queries + operand_offset(tile->rows, i, d), load_some(query + d, head_dim - d) * scale);
    }
    memset(tile->mixed, 0, tile->rows * mixed_stride(head_dim) * sizeof(float));
}

/* A span's KV, as the offset of each run of PANEL positions. Such a run never straddles two blocks. */
struct span {
    int start, length;
    size_t keys[SPAN / PANEL], values[SPAN / PANEL];
};

INLINE int context_length(const struct paging *paging, struct attention_task task) {
    int group = paging->query_heads / paging->kv_heads;
    return paging->positions[paging->starts[task.sequence] + (task.first_query + task.queries - 1) / group] + 1;
}

INLINE int first_span(const struct attention *attention, struct attention_task task) {
    const struct paging *paging = &attention->paging;
    int row = paging->starts[task.sequence] + task.first_query / (paging->query_heads / paging->kv_heads);
    return first_seen(attention, paging->positions[row]) / SPAN * SPAN;
}

KERNEL void locate_span(struct span *span, const struct paging *paging, struct attention_task task, int start) {
    span->start = start;
    span->length = min(SPAN, context_length(paging, task) - start);
    for (int at = 0; at < span->length;) {
        size_t tile = tile_offset(paging, task.sequence, task.kv_head, start + at);
        int slot = (start + at) % paging->block_size;
        for (; slot < paging->block_size && at < span->length; slot += PANEL, at += PANEL) {
            span->keys[at / PANEL] = tile + packed_offset(slot, 0, paging->head_dim);
            span->values[at / PANEL] = tile + packed_offset(0, slot, paging->block_size);
        }
    }
}

/* A block's V tile is as large as its K tile, so scoring a run of keys prefetches the same part of the values. */
KERNEL void score(const struct query_tile *tile, const struct paging *paging, const struct span *span, int length,
                  float *scores) {
    struct product product = {
        .rows = tile->rows,
        .pairs = paging->head_dim / 2,
        .x = tile->queries,
        .sums_stride = SCORES_STRIDE,
        .upcoming_step = LINE,
    };
    for (int run = 0, runs = ceil_div(length, PANEL); run < runs; run += 2) {
        for (int panel = 0; panel < 2; panel++) {
            size_t offset = span->keys[min(run + panel, runs - 1)];
            product.panels[panel] = paging->keys + offset;
            product.upcoming[panel] = paging->values + offset;
        }
        product.sums = scores + run * PANEL;
        multiply(&product);
    }
}

/* Turn scores into weights, and bring what earlier spans left to the same scale. */
KERNEL void weigh(struct query_tile *tile, int head_dim, int start, int length, float *scores, operand *weights) {
    int rows = tile->rows, padded = ceil_div(length, LANES) * LANES;
    float rescales[ceil_div(TILE_ROWS, LANES) * LANES];
    memset(rescales, 0, sizeof rescales);
    for (int i = 0; i < rows; i++) {
        float *row = scores + i * SCORES_STRIDE;
        for (int past = min(tile->firsts[i] - start, padded); past > 0; past--) row[past - 1] = -INFINITY;
        for (int future = max(tile->lengths[i] - start, 0); future < padded; future++) row[future] = -INFINITY;
        vector peaks = broadcast(tile->largest[i]);
        for (int at = 0; at < padded; at += LANES) peaks = maximum(peaks, load(row + at));
        float largest = largest_lane(peaks);
        rescales[i] = tile->largest[i] - largest;
        tile->largest[i] = largest;
    }
    for (int i = 0; i < rows; i += LANES) store(rescales + i, power_of_two(load(rescales + i)));
    for (int i = 0; i < rows; i++) {
        const float *row = scores + i * SCORES_STRIDE;
        vector totals = tile->totals[i] * rescales[i], largest = broadcast(tile->largest[i]);
        for (int at = 0; at < padded; at += LANES) {
            vector weight = power_of_two(load(row + at) - largest);
            totals += weight;
            store_operands(weights + operand_offset(rows, i, at), weight);
        }
        tile->totals[i] = totals;
        float *mixed = tile->mixed + i * mixed_stride(head_dim);
        for (int d = 0; d < head_dim; d += LANES) store(mixed + d, load(mixed + d) * rescales[i]);
    }
}

/* Add the weighted values, a block at a time, and prefetch the keys of the span that comes next. */
KERNEL void mix(const struct query_tile *tile, const struct paging *paging, const struct span *span, int length,
                const operand *weights, const struct span *next) {
    int head_dim = paging->head_dim, block_size = paging->block_size;
    struct product product = {
        .rows = tile->rows,
        .sums_stride = mixed_stride(head_dim),
        .resume = true,
        .upcoming_step = LINE,
    };
    for (int at = 0, count; at < length; at += count) {
        count = min(length - at, block_size - (span->start + at) % block_size);
        product.pairs = ceil_div(count, 2);
        product.x = weights + operand_offset(tile->rows, 0, at);
        const bfloat16 *values = paging->values + span->values[at / PANEL];
        const bfloat16 *upcoming = at < next->length ? paging->keys + next->keys[at / PANEL] : values;
        for (int d = 0; d < head_dim; d += TILE_COLUMNS) {
            for (int panel = 0; panel < 2; panel++) {
                size_t offset = (size_t)min(d + panel * PANEL, whole_panels(head_dim) - PANEL) * block_size;
                product.panels[panel] = values + offset;
                product.upcoming[panel] = upcoming + offset;
            }
            product.sums = tile->mixed + d;
            multiply(&product);
        }
    }
}

KERNEL void finish_tile(const struct query_tile *tile, int head_dim, float *out) {
    for (int i = 0; i < tile->rows; i++) {
        const float *mixed = tile->mixed + i * mixed_stride(head_dim);
        float scale = 1 / sum_lanes(tile->totals[i]);
        for (int d = 0; d < head_dim; d += LANES)
            store_some(out + tile->offsets[i] + d, load(mixed + d) * scale, head_dim - d);
    }
}

KERNEL void attend_task(const void *argument, int index) {
    const struct attention_job *job = argument;
    const struct paging *paging = &job->attention.paging;
    struct attention_task task = job->tasks[index];
    int head_dim = paging->head_dim, tile_count = ceil_div(task.queries, TILE_ROWS);

    _Alignas(64) operand queries[task.queries * whole_panels(head_dim)], weights[TILE_ROWS * SPAN];
    _Alignas(64) float mixed[task.queries * mixed_stride(head_dim)], scores[TILE_ROWS * SCORES_STRIDE];
    struct query_tile tiles[TASK_TILES];
    for (int t = 0; t < tile_count; t++) {
        int first = part_start(task.queries, tile_count, t);
        tiles[t].rows = part_start(task.queries, tile_count, t + 1) - first;
        tiles[t].queries = queries + first * whole_panels(head_dim);
        tiles[t].mixed = mixed + first * mixed_stride(head_dim);
        begin_tile(&tiles[t], &job->attention, task, task.first_query + first);
    }

    struct span span, next;
    struct attention_task next_task = job->tasks[min(index + 1, job->task_count - 1)];
    locate_span(&next, paging, task, first_span(&job->attention, task));
    for (int start = next.start, context = context_length(paging, task); start < context; start += SPAN) {
        span = next;
        if (start + SPAN < context)
            locate_span(&next, paging, task, start + SPAN);
        else
            locate_span(&next, paging, next_task, first_span(&job->attention, next_task));
        for (struct query_tile *tile = tiles; tile < tiles + tile_count; tile++) {
            int length = min(SPAN, tile->length - start);
            if (length <= 0) continue;
            score(tile, paging, &span, length, scores);
            weigh(tile, head_dim, start, length, scores, weights);
            mix(tile, paging, &span, length, weights, &next);
        }
    }
    for (int t = 0; t < tile_count; t++) finish_tile(&tiles[t], head_dim, job->attention.out);
}

static bool run_attention(struct threads *threads, const struct attention *attention) {
    const struct paging *paging = &attention->paging;
    int group = paging->query_heads / paging->kv_heads, count = 0;
    size_t most = paging->kv_heads * (paging->starts[paging->sequences] * group / TASK_QUERIES + paging->sequences);
    struct attention_task *tasks = threads_scratch(threads, most * sizeof *tasks);
    if (!tasks) return false;
    /* Head by head, so that a prefix which sequences share is still in the core's cache for the next of them. */
    for (int kv_head = 0; kv_head < paging->kv_heads; kv_head++)
        for (int sequence = 0; sequence < paging->sequences; sequence++) {
            int queries = (paging->starts[sequence + 1] - paging->starts[sequence]) * group;
            for (int first = 0; first < queries; first += TASK_QUERIES)
                tasks[count++] = (struct attention_task){sequence, kv_head, first, min(TASK_QUERIES, queries - first)};
        }
    threads_run(threads, attend_task, &(struct attention_job){*attention, tasks, count}, count);
    return true;
}
