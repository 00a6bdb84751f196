/* The kernels' arguments. Tensors are contiguous, and bfloat16 matrices are in the order of ../layout.py.
 *
 * Every output is summed in an order fixed by the model and the token's position alone. How rows are grouped into
 * tiles and tasks changes only who does the sum, so results do not depend on the batch, the chunk or the threads.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

enum { PANEL = 16, LINE = 2 * PANEL /* a panel's elements for one pair of inputs */ };

typedef uint16_t bfloat16;

struct matrix {
    const bfloat16 *weight; /* Outputs are padded with zeros to whole pairs of panels, and inputs to whole pairs. */
    const float *bias;      /* or NULL */
};

enum gelu { NO_GELU, GELU_ERF, GELU_TANH };

struct linear {
    int rows, inputs, outputs;
    const float *x;
    const float *norm; /* the weights of an RMS norm to apply to x, or NULL */
    float epsilon;
    struct matrix matrix;
    struct matrix gate; /* If it has a weight, multiply by the SiLU of its product. */
    enum gelu gelu;
    bool add;           /* to what `out` holds */
    float *out;
};

struct layer_norm {
    int rows, width;
    const float *x, *weight, *bias;
    float epsilon;
    float *out; /* It may be x. */
};

struct embedding {
    int rows, inputs, outputs;
    const int32_t *ids;
    const bfloat16 *table;
    float *out;
};

/* Where a step's rows have their KV, in one layer. Tiles are as large as if head_dim were whole panels. */
struct paging {
    int query_heads, kv_heads, head_dim, block_size;
    int sequences, table_width;
    const int32_t *positions, *starts, *block_tables;
    bfloat16 *keys, *values;
};

struct store_kv {
    struct paging paging;
    const float *qkv;
    const float *rotation, *head_norms; /* or NULL */
    float epsilon;
    float *queries;
};

struct attention {
    struct paging paging;
    const float *queries;
    float *out;
};

typedef bool linear_kernel(struct threads *threads, const struct linear *linear);

/* The kernels that are compiled once for each instruction set. They return false when out of memory. */
struct version {
    const char *name;
    bool (*runs_here)(void);
    linear_kernel *linear;
    linear_kernel *tower_linear; /* for many rows, with no norm or gate; it need not round as `linear` does */
    bool (*attend)(struct threads *threads, const struct attention *attention);
};

extern const struct version avx512_bf16, avx512, avx2, plain, plain_bf16;
linear_kernel avx512_tower_linear, avx2_tower_linear;

/* These wait for memory, not for arithmetic, so they have one version. */
void store_kv(struct threads *threads, const struct store_kv *store);
void layer_norm(struct threads *threads, const struct layer_norm *norm);
void embed(const struct embedding *embedding);

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int whole_panels(int count) { return ceil_div(count, PANEL) * PANEL; }

/* Where part `index` starts when `total` things are divided into `parts` that differ by at most one. */
static inline int part_start(int total, int parts, int index) { return (int64_t)total * index / parts; }

static inline size_t packed_offset(int output, int input, int inputs) {
    return ((size_t)(output / PANEL) * ceil_div(inputs, 2) + input / 2) * LINE + output % PANEL * 2 + input % 2;
}

/* The offset, in `keys` or `values`, of the tile that holds a position. */
static inline size_t tile_offset(const struct paging *paging, int sequence, int kv_head, int position) {
    size_t block = paging->block_tables[(size_t)sequence * paging->table_width + position / paging->block_size];
    return (block * paging->kv_heads + kv_head) * paging->block_size * whole_panels(paging->head_dim);
}

static inline float widen(bfloat16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

/* To nearest, ties to even. */
static inline bfloat16 narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
