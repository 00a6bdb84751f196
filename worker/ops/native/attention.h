/* Causal attention over paged KV, the same code for prefill and decode. Rows that all claim the last position
 * attend to everything, which is what a vision tower needs.
 *
 * A query is one head of one row. A task takes queries of one sequence that share a KV head, so that they share its
 * loads, and walks the context in spans. Each span gives a query a part: a softmax over that span alone. A query's
 * parts are joined from first to last, as they come if one task has them all, or else by a second job. Spans start at
 * fixed positions, and a position in a query's future or before its window adds exactly zero. So a query's result
 * depends neither on the others in its tile, nor on how the spans were shared out.
 */
#pragma once

#include <float.h>
#include <math.h>

#include "exponential.h"
#include "tile.h"

enum {
    SPAN = 256,
    SCORES_STRIDE = SPAN + PANEL, /* Rows a power of two apart would compete for the same cache sets. */
    LEAD = SPAN / 2 + 2 * PANEL,  /* of the prefetching, in positions. Scoring takes keys twice as fast as they come. */
    TASK_QUERIES = 48,
    TASK_TILES = TASK_QUERIES / TILE_ROWS,
    THREAD_TASKS = 8,      /* With fewer tasks for each thread, some would wait long for the last. */
    PARTS_BYTES = 8 << 20, /* the most that may wait for the second job */
};

/* Query `q` of a sequence is head `q % group` of the KV head's group, in the sequence's row `q / group`. */
struct attention_task {
    int sequence, kv_head, first_query, queries;
    int start, end; /* of its positions. The start is a span's. */
    char *parts;    /* `[span][query]`, to be joined by the second job; or NULL if the task has the whole context */
};

struct attention_job {
    struct attention attention;
    const struct attention_task *tasks;
    int task_count;
};

struct part {
    float largest, total;       /* of the scores, and of the weights, which are relative to the largest score */
    _Alignas(64) float mixed[]; /* the weighted sum of values */
};

struct query_tile {
    int first, rows; /* among the task's queries */
    int firsts[TILE_ROWS], lengths[TILE_ROWS]; /* A row sees the positions from the one to the other. */
    operand *queries;
};

/* With an odd number of panels, the last is multiplied twice, and the spare sums land in the padding. */
INLINE size_t part_bytes(int head_dim) {
    return sizeof(struct part) + ceil_div(head_dim, TILE_COLUMNS) * TILE_COLUMNS * sizeof(float);
}

INLINE struct part *part_at(void *parts, size_t index, int head_dim) {
    return (struct part *)((char *)parts + index * part_bytes(head_dim));
}

INLINE int first_seen(const struct attention *attention, int position) {
    return attention->window ? max(position + 1 - attention->window, 0) : 0;
}

INLINE int query_row(const struct paging *paging, const struct attention_task *task, int query) {
    return paging->starts[task->sequence] + (task->first_query + query) / (paging->query_heads / paging->kv_heads);
}

/* In the queries and in the output. */
INLINE size_t query_offset(const struct paging *paging, const struct attention_task *task, int query) {
    int group = paging->query_heads / paging->kv_heads;
    int head = task->kv_head * group + (task->first_query + query) % group;
    return ((size_t)query_row(paging, task, query) * paging->query_heads + head) * paging->head_dim;
}

KERNEL void begin_tile(struct query_tile *tile, const struct attention *attention, const struct attention_task *task) {
    const struct paging *paging = &attention->paging;
    int head_dim = paging->head_dim, rows = tile->rows;
    float scale = LOG2_E / sqrtf(head_dim); /* Scores are in base two. */
    operand *operands = tile->queries;
    for (int i = 0; i < rows; i++) {
        int position = paging->positions[query_row(paging, task, tile->first + i)];
        tile->firsts[i] = first_seen(attention, position);
        tile->lengths[i] = position + 1;
        const float *query = attention->queries + query_offset(paging, task, tile->first + i);
        for (int d = 0; d < head_dim; d += LANES)
            store_operands(operands + operand_offset(rows, i, d), load_some(query + d, head_dim - d) * scale);
    }
}

/* A span's KV, as the offset of each run of PANEL positions. Such a run never straddles two blocks. */
struct span {
    int start, length;
    size_t keys[SPAN / PANEL], values[SPAN / PANEL];
};

KERNEL void locate_span(struct span *span, const struct paging *paging, const struct attention_task *task, int start) {
    span->start = start;
    span->length = min(SPAN, task->end - start);
    for (int at = 0; at < span->length;) {
        size_t tile = tile_offset(paging, task->sequence, task->kv_head, start + at);
        int slot = (start + at) % paging->block_size;
        for (; slot < paging->block_size && at < span->length; slot += PANEL, at += PANEL) {
            span->keys[at / PANEL] = tile + packed_offset(slot, 0, paging->head_dim);
            span->values[at / PANEL] = tile + packed_offset(0, slot, paging->block_size);
        }
    }
}

/* Runs of KV to prefetch, as the offsets of their keys. A block's V tile is as large as its K tile, so a run of keys
 * stands for the same part of the values. */
struct lookahead {
    const struct paging *paging;
    size_t runs[SPAN / PANEL];
    int count;
    int run, within; /* how far the prefetching has come: runs, and then elements */
};

/* Take `length` positions from `position` on. Past its end, a task's context is followed by the next task's. */
KERNEL void look_ahead(struct lookahead *ahead, const struct attention_job *job, const struct attention_task *task,
                       int position, int length) {
    const struct paging *paging = ahead->paging = &job->attention.paging;
    ahead->count = ahead->run = ahead->within = 0;
    for (; ahead->count * PANEL < length; position += PANEL) {
        while (position >= task->end) {
            position -= whole_panels(task->end);
            if (++task == job->tasks + job->task_count) return;
            position += task->start;
        }
        ahead->runs[ahead->count++] = tile_offset(paging, task->sequence, task->kv_head, position) +
                                      packed_offset(position % paging->block_size, 0, paging->head_dim);
    }
}

INLINE void multiply_and_prefetch(struct product *product, struct lookahead *ahead) {
    const struct paging *paging = ahead->paging;
    product->upcoming_step = 0;
    product->upcoming[0] = product->upcoming[1] = product->panels[0];
    if (ahead->run < ahead->count) {
        product->upcoming_step = LINE;
        product->upcoming[0] = paging->keys + ahead->runs[ahead->run] + ahead->within;
        product->upcoming[1] = paging->values + ahead->runs[ahead->run] + ahead->within;
        ahead->within += product->pairs / RUN_PAIRS * RUN_PAIRS * LINE;
        for (int size = paging->head_dim * PANEL; ahead->within >= size; ahead->within -= size) ahead->run++;
    }
    multiply(product);
}

KERNEL void score(const struct query_tile *tile, const struct paging *paging, const struct span *span, int length,
                  struct lookahead *ahead, float *scores) {
    struct product product = {
        .rows = tile->rows,
        .pairs = paging->head_dim / 2,
        .x = tile->queries,
        .sums_stride = SCORES_STRIDE,
    };
    for (int run = 0, runs = ceil_div(length, PANEL); run < runs; run += 2) {
        for (int panel = 0; panel < 2; panel++)
            product.panels[panel] = paging->keys + span->keys[min(run + panel, runs - 1)];
        product.sums = scores + run * PANEL;
        multiply_and_prefetch(&product, ahead);
    }
}

/* Turn scores into weights, and begin each row's part. */
KERNEL void weigh(const struct query_tile *tile, int head_dim, int start, int length, float *scores, operand *weights,
                  struct part *parts) {
    int rows = tile->rows, padded = whole_panels(length);
    for (int i = 0; i < rows; i++) {
        float *row = scores + i * SCORES_STRIDE;
        for (int past = min(tile->firsts[i] - start, padded); past > 0; past--) row[past - 1] = -INFINITY;
        for (int future = max(tile->lengths[i] - start, 0); future < padded; future++) row[future] = -INFINITY;
    }
    for (int i = 0; i < rows; i++) {
        const float *row = scores + i * SCORES_STRIDE;
        vector peaks = broadcast(-FLT_MAX); /* finite, so that a span which the row does not see gives no NaN */
        for (const float *run = row; run < row + padded; run += PANEL) {
            vector peak = load(run);
            UNROLL for (int at = LANES; at < PANEL; at += LANES) peak = maximum(peak, load(run + at));
            peaks = maximum(peaks, peak);
        }
        part_at(parts, i, head_dim)->largest = largest_lane(peaks);
    }
    for (int i = 0; i < rows; i++) {
        struct part *part = part_at(parts, i, head_dim);
        const float *row = scores + i * SCORES_STRIDE;
        operand *to = weights + operand_offset(rows, i, 0);
        vector totals = broadcast(0), largest = broadcast(part->largest);
        for (const float *run = row; run < row + padded; run += PANEL, to += rows * PANEL)
            UNROLL for (int at = 0; at < PANEL; at += LANES) {
                vector weight = power_of_two(load(run + at) - largest);
                totals += weight;
                store_operands(to + at, weight);
            }
        part->total = sum_lanes(totals);
    }
}

/* Sum the weighted values, a block at a time. */
KERNEL void mix(const struct query_tile *tile, const struct paging *paging, const struct span *span, int length,
                const operand *weights, struct lookahead *ahead, struct part *parts) {
    int head_dim = paging->head_dim, block_size = paging->block_size;
    struct product product = {.rows = tile->rows, .sums_stride = part_bytes(head_dim) / sizeof(float)};
    for (int at = 0, slot = span->start % block_size, count; at < length; at += count, slot = 0) {
        count = min(length - at, block_size - slot);
        product.pairs = ceil_div(count, 2);
        product.x = weights + operand_offset(tile->rows, 0, at);
        product.resume = at > 0;
        const bfloat16 *values = paging->values + span->values[at / PANEL];
        for (int d = 0; d < head_dim; d += TILE_COLUMNS) {
            for (int panel = 0; panel < 2; panel++) {
                size_t first = min(d + panel * PANEL, whole_panels(head_dim) - PANEL);
                product.panels[panel] = values + first * block_size;
            }
            product.sums = parts->mixed + d;
            multiply_and_prefetch(&product, ahead);
        }
    }
}

/* Bring two parts to one scale, and add the second to the first. A part with no weight changes nothing. */
KERNEL void join(struct part *whole, const struct part *part, int head_dim) {
    float largest = part->largest > whole->largest ? part->largest : whole->largest;
    vector scales = power_of_two((vector){whole->largest - largest, part->largest - largest});
    whole->largest = largest;
    whole->total = whole->total * scales[0] + part->total * scales[1];
    for (int d = 0; d < head_dim; d += LANES)
        store(whole->mixed + d, load(whole->mixed + d) * scales[0] + load(part->mixed + d) * scales[1]);
}

KERNEL void finish_queries(const struct attention *attention, const struct attention_task *task, void *parts) {
    int head_dim = attention->paging.head_dim;
    for (int query = 0; query < task->queries; query++) {
        const struct part *whole = part_at(parts, query, head_dim);
        float *out = attention->out + query_offset(&attention->paging, task, query), scale = 1 / whole->total;
        for (int d = 0; d < head_dim; d += LANES) store_some(out + d, load(whole->mixed + d) * scale, head_dim - d);
    }
}

KERNEL void attend_task(const void *argument, int index) {
    const struct attention_job *job = argument;
    const struct paging *paging = &job->attention.paging;
    const struct attention_task *task = &job->tasks[index];
    int head_dim = paging->head_dim, tile_count = ceil_div(task->queries, TILE_ROWS);

    _Alignas(64) operand queries[task->queries * whole_panels(head_dim)], weights[TILE_ROWS * SPAN];
    _Alignas(64) float scores[TILE_ROWS * SCORES_STRIDE];
    _Alignas(64) char wholes[task->queries * part_bytes(head_dim)], latest[TILE_ROWS * part_bytes(head_dim)];
    struct query_tile tiles[TASK_TILES];
    for (int t = 0; t < tile_count; t++) {
        tiles[t].first = part_start(task->queries, tile_count, t);
        tiles[t].rows = part_start(task->queries, tile_count, t + 1) - tiles[t].first;
        tiles[t].queries = queries + tiles[t].first * whole_panels(head_dim);
        begin_tile(&tiles[t], &job->attention, task);
    }

    for (int start = task->start, done = 0; start < task->end; start += SPAN, done++) {
        struct span span;
        struct lookahead ahead;
        locate_span(&span, paging, task, start);
        look_ahead(&ahead, job, task, start + LEAD, span.length);
        for (const struct query_tile *tile = tiles; tile < tiles + tile_count; tile++) {
            int length = min(SPAN, tile->lengths[tile->rows - 1] - start);
            if (length <= 0) continue;
            struct part *parts = task->parts ? part_at(task->parts, done * task->queries + tile->first, head_dim)
                                 : done      ? (struct part *)latest
                                             : part_at(wholes, tile->first, head_dim);
            score(tile, paging, &span, length, &ahead, scores);
            weigh(tile, head_dim, start, length, scores, weights, parts);
            mix(tile, paging, &span, length, weights, &ahead, parts);
            for (int i = 0; !task->parts && done && i < tile->rows; i++)
                join(part_at(wholes, tile->first + i, head_dim), part_at(parts, i, head_dim), head_dim);
        }
    }
    if (!task->parts) finish_queries(&job->attention, task, wholes);
}

/* The second job. Its tasks have whole contexts, whose parts the first has written. */
KERNEL void join_task(const void *argument, int index) {
    const struct attention_job *job = argument;
    const struct paging *paging = &job->attention.paging;
    const struct attention_task *task = &job->tasks[index];
    int head_dim = paging->head_dim;
    for (int query = 0; query < task->queries; query++) {
        int spans = ceil_div(paging->positions[query_row(paging, task, query)] + 1 - task->start, SPAN);
        struct part *whole = part_at(task->parts, query, head_dim);
        for (int span = 1; span < spans; span++) join(whole, part_at(whole, span * task->queries, head_dim), head_dim);
    }
    finish_queries(&job->attention, task, task->parts);
}

INLINE int spans_of(const struct attention_task *task) { return ceil_div(task->end - task->start, SPAN); }

/* Each has its queries' whole context. They go head by head, so that a prefix which sequences share is still in the
 * core's cache for the next of them. */
KERNEL int list_tasks(const struct attention *attention, struct attention_task *tasks) {
    const struct paging *paging = &attention->paging;
    int group = paging->query_heads / paging->kv_heads, count = 0;
    for (int kv_head = 0; kv_head < paging->kv_heads; kv_head++)
        for (int sequence = 0; sequence < paging->sequences; sequence++) {
            int queries = (paging->starts[sequence + 1] - paging->starts[sequence]) * group;
            for (int first = 0; first < queries; first += TASK_QUERIES) {
                struct attention_task *task = &tasks[count++];
                *task = (struct attention_task){sequence, kv_head, first, min(TASK_QUERIES, queries - first)};
                task->start = first_seen(attention, paging->positions[query_row(paging, task, 0)]) / SPAN * SPAN;
                task->end = paging->positions[query_row(paging, task, task->queries - 1)] + 1;
            }
        }
    return count;
}

KERNEL bool run_attention(struct threads *threads, const struct attention *attention) {
    const struct paging *paging = &attention->paging;
    int group = paging->query_heads / paging->kv_heads, wanted = THREAD_TASKS * threads_count(threads);
    size_t most = paging->kv_heads * (paging->starts[paging->sequences] * group / TASK_QUERIES + paging->sequences);
    /* Only the pages that are written take memory. */
    char *parts = threads_scratch(threads, PARTS_BYTES + (2 * most + wanted) * sizeof(struct attention_task));
    if (!parts) return false;
    char *parts_end = parts + PARTS_BYTES;
    struct attention_task *wholes = (struct attention_task *)parts_end, *tasks = wholes + most;
    int whole_count = list_tasks(attention, wholes), count = 0, split_count = 0;

    /* A task with more than its share of all the spans is cut into pieces, as long as there is room for its parts. */
    int64_t spans = 0;
    for (int i = 0; i < whole_count; i++) spans += spans_of(&wholes[i]);
    int share = (spans + wanted - 1) / wanted;
    for (int i = 0; i < whole_count; i++) {
        struct attention_task whole = wholes[i];
        size_t span_bytes = whole.queries * part_bytes(paging->head_dim), bytes = spans_of(&whole) * span_bytes;
        if (spans_of(&whole) <= share || threads_count(threads) == 1 || bytes > parts_end - parts) {
            tasks[count++] = whole;
            continue;
        }
        whole.parts = parts;
        parts += bytes;
        wholes[split_count++] = whole;
        for (int span = 0; span < spans_of(&whole); span += share) {
            struct attention_task *piece = &tasks[count++];
            *piece = whole;
            piece->start += span * SPAN;
            piece->end = min(piece->start + share * SPAN, whole.end);
            piece->parts += span * span_bytes;
        }
    }
    threads_run(threads, attend_task, &(struct attention_job){*attention, tasks, count}, count);
    threads_run(threads, join_task, &(struct attention_job){*attention, wholes, split_count}, split_count);
    return true;
}
