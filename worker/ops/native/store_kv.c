/* Head norms, rope and the KV write, in one pass over a step's rows. */
#include <math.h>

#include "kernels.h"

enum { ROWS_PER_TASK = 4 };

static void normalise_and_rotate(const float *restrict head, const float *norm, float epsilon,
                                 const float *restrict rotation, int head_dim, float *restrict out) {
    float normalised[head_dim];
    const float *x = head;
    if (norm) {
        float squares[PANEL] = {0}, total = 0;
        for (int i = 0; i < head_dim; i += PANEL)
            for (int lane = 0; lane < PANEL; lane++) squares[lane] += head[i + lane] * head[i + lane];
        for (int lane = 0; lane < PANEL; lane++) total += squares[lane];
        float scale = 1 / sqrtf(total / head_dim + epsilon);
        for (int i = 0; i < head_dim; i++) normalised[i] = head[i] * scale * norm[i];
        x = normalised;
    }
    if (!rotation) return (void)memcpy(out, x, head_dim * sizeof *x);
    int half = head_dim / 2;
    for (int i = 0; i < half; i++) {
        float cos = rotation[i], sin = rotation[half + i];
        out[i] = x[i] * cos - x[half + i] * sin;
        out[half + i] = x[half + i] * cos + x[i] * sin;
    }
}

static void write_key(const struct paging *paging, bfloat16 *tile, int slot, const float *key) {
    int head_dim = paging->head_dim;
    bfloat16 narrowed[head_dim], *first = tile + packed_offset(slot, 0, head_dim);
    for (int i = 0; i < head_dim; i++) narrowed[i] = narrow(key[i]);
    for (int pair = 0; pair < head_dim / 2; pair++)
        memcpy(first + pair * LINE, narrowed + 2 * pair, 2 * sizeof(bfloat16));
}

static void write_value(const struct paging *paging, bfloat16 *tile, int slot, const float *value, bool is_last) {
    /* Attention takes values in pairs of slots. It gives an unwritten partner no weight, but that may hold NaN. */
    bool clear_partner = is_last && slot % 2 == 0;
    int head_dim = paging->head_dim, padded = whole_panels(head_dim);
    bfloat16 narrowed[padded];
    for (int i = 0; i < head_dim; i++) narrowed[i] = narrow(value[i]);
    for (int i = head_dim; i < padded; i++) narrowed[i] = 0;
    for (int first = 0; first < head_dim; first += PANEL) {
        bfloat16 *line = tile + packed_offset(first, slot, paging->block_size);
        if (clear_partner) memset(line, 0, LINE * sizeof *line);
        for (int i = 0; i < PANEL; i++) line[2 * i] = narrowed[first + i];
    }
}

static void store_row(const struct store_kv *store, int sequence, int row) {
    const struct paging *paging = &store->paging;
    int head_dim = paging->head_dim, query_width = paging->query_heads * head_dim;
    int kv_width = paging->kv_heads * head_dim;
    const float *queries = store->qkv + (size_t)row * (query_width + 2 * kv_width);
    const float *keys = queries + query_width, *values = keys + kv_width;
    const float *rotation = store->rotation ? store->rotation + (size_t)row * head_dim : NULL;
    const float *query_norm = store->head_norms, *key_norm = query_norm ? query_norm + head_dim : NULL;

    float *rotated = store->queries + (size_t)row * query_width;
    for (int at = 0; at < query_width; at += head_dim)
        normalise_and_rotate(queries + at, query_norm, store->epsilon, rotation, head_dim, rotated + at);

    int position = paging->positions[row], slot = position % paging->block_size;
    bool is_last = row + 1 == paging->starts[sequence + 1];
    for (int head = 0; head < paging->kv_heads; head++) {
        float key[head_dim];
        normalise_and_rotate(keys + head * head_dim, key_norm, store->epsilon, rotation, head_dim, key);
        size_t tile = tile_offset(paging, sequence, head, position);
        write_key(paging, paging->keys + tile, slot, key);
        write_value(paging, paging->values + tile, slot, values + head * head_dim, is_last);
    }
}

static void store_task(const void *job, int task) {
    const struct store_kv *store = job;
    const int32_t *starts = store->paging.starts;
    int end = min((task + 1) * ROWS_PER_TASK, starts[store->paging.sequences]);
    for (int row = task * ROWS_PER_TASK, sequence = 0; row < end; row++) {
        while (starts[sequence + 1] <= row) sequence++;
        store_row(store, sequence, row);
    }
}

void store_kv(struct threads *threads, const struct store_kv *store) {
    threads_run(threads, store_task, store, ceil_div(store->paging.starts[store->paging.sequences], ROWS_PER_TASK));
}
