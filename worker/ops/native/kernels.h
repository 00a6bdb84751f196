/* The kernels' arguments. Tensors are contiguous, and matrices are in the order of ../layout.py or ../quantized.py.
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

enum {
    PANEL = 16,
    LINE = 2 * PANEL, /* a panel's elements for one pair of inputs */
    LINE_BYTES = 64,
    TILE_COLUMNS = 2 * PANEL,
};

typedef uint16_t bfloat16;

struct matrix {
    const void *weight; /* Outputs are padded with zeros to whole pairs of panels, and inputs to whole pairs. */
    const float *bias;  /* or NULL */
};

struct quantization {
    int bits; /* 0 if the matrix is bfloat16 */
    int group, columns;
    const int32_t *order; /* Each column's input, or -1 for none. If it is NULL, the columns begin with the inputs. */
};

enum gelu { NO_GELU, GELU_ERF, GELU_TANH };

struct linear {
    int rows, inputs, outputs;
    const float *x;
    const int32_t *picked; /* which rows of x, or NULL for the first ones */
    const float *norm;     /* the weights of an RMS norm to apply to x, or NULL */
    float epsilon;
    struct matrix matrix;
    struct matrix gate; /* If it has a weight, multiply by its activated product. */
    struct quantization quantization; /* of both */
    enum gelu gelu; /* With a gate, it takes the place of the gate's SiLU. */
    bool add;       /* to what `out` holds */
    float *out;
};

/* A slot is one row with one of its experts. */
struct slot {
    int32_t expert, place; /* Places number the slots expert by expert. */
    float weight;
};

struct routing {
    int rows, width, experts, chosen;
    const float *x, *norm;
    float epsilon;
    const float *router;      /* [experts, width] */
    const float *choice_bias; /* or NULL */
    float least_sum;          /* If it is negative, the chosen weights are not divided by their sum. */
    float *logits;            /* [rows, experts] */
    struct slot *slots;       /* [rows, chosen]: the result, each row's by ascending expert, without places */
};

struct mixture {
    struct routing routing;
    struct linear inner, outer; /* the first expert's gated and plain layers, without rows or their memory */
    size_t inner_bytes, outer_bytes; /* from one expert's matrix to the next's */
    void *workspace;                 /* of `mixture_bytes` */
    bool add;
    float *out; /* It may be routing.x. */
};

struct normed_sum {
    int rows, width;
    const float *x, *norm;
    float epsilon;
    float *target;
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
    const void *table;
    struct quantization quantization; /* without an order */
    float scale;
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
    int window; /* A row sees only so many positions, its own included. With 0 it sees all. */
    const float *queries;
    float *out;
};

/* These two are DRAW and EDIT of ../../draws.py. */
struct draw {
    uint64_t seed;
    uint32_t choice, position;
    double top_p, repetition_penalty, presence_penalty, frequency_penalty;
    float coldness, min_p;
    int32_t top_k, alternatives, given, mask, first_edit, edits;
};

struct edit {
    int32_t token;
    float bias;
    int32_t is_repeat, count;
};

enum { NONE = -1, FAILED = -1 };

struct sampling {
    int rows, vocabulary;
    float *logits;
    const struct draw *draws;
    const struct edit *edits;
    const uint8_t *masks;
    size_t edit_count, mask_bytes, top_width;
    int32_t *ids, *top_ids;
    float *logprobs, *top_logprobs;
};

typedef bool linear_kernel(struct threads *threads, const struct linear *linear);
typedef bool linears_kernel(struct threads *threads, const struct linear *linears, int count);

/* The kernels that are compiled once for each instruction set. They return false when out of memory. */
struct version {
    const char *name;
    bool (*runs_here)(void);
    linears_kernel *linears, *quantized_linears;
    linear_kernel *tower_linear; /* for many rows, with no norm or gate; it need not round as `linears` does */
    void (*route)(struct threads *threads, const struct routing *routing);
    bool (*attend)(struct threads *threads, const struct attention *attention);
    bool (*sample)(struct threads *threads, const struct sampling *sampling);
};

extern const struct version avx512_bf16, avx512_vnni, avx512, avx2, plain, plain_bf16;
linear_kernel vnni_tower_linear, avx2_tower_linear;
linears_kernel vnni_quantized, avx512_quantized, avx2_quantized, plain_quantized, plain_vnni_quantized;

size_t mixture_bytes(int rows, int width, int inner_width, int experts, int chosen);
bool mix_experts(const struct version *version, struct threads *threads, const struct mixture *mixture);

/* These wait for memory, not for arithmetic, so they have one version. */
void store_kv(struct threads *threads, const struct store_kv *store);
void layer_norm(struct threads *threads, const struct layer_norm *norm);
void add_normed(struct threads *threads, const struct normed_sum *sum);
void embed(const struct embedding *embedding);

/* In [0, 1), and a function of the draw's seed, choice and position, and of the attempt. */
double uniform(const struct draw *draw, uint32_t attempt);
/* The `wanted` largest values and their indices, largest first. Of equal ones the first wins. */
void find_largest(const float *values, int count, int wanted, int32_t *indices, float *largest);

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int whole_panels(int count) { return ceil_div(count, PANEL) * PANEL; }

/* Where part `index` starts when `total` things are divided into `parts` that differ by at most one. */
static inline int part_start(int total, int parts, int index) { return (int64_t)total * index / parts; }

static inline size_t packed_offset(int output, int input, int inputs) {
    return ((size_t)(output / PANEL) * ceil_div(inputs, 2) + input / 2) * LINE + output % PANEL * 2 + input % 2;
}

/* Of one group of a quantized panel: a line of scales and zeros, then the lines of codes. */
static inline size_t group_bytes(const struct quantization *quantization) {
    return LINE_BYTES + PANEL * quantization->group * quantization->bits / 8;
}

static inline size_t panel_bytes(const struct quantization *quantization, int inputs) {
    if (!quantization->bits) return (size_t)ceil_div(inputs, 2) * LINE_BYTES;
    return quantization->columns / quantization->group * group_bytes(quantization);
}

static inline linears_kernel *kernel_for(const struct version *version, const struct linear *linear) {
    return linear->quantization.bits ? version->quantized_linears : version->linears;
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
