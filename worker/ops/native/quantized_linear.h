/* Linear layers with weights of 8 or 4 bits, in the order of ../quantized.py.
 *
 * Each row of x is rounded to 8 bits in blocks of 64 columns, or of 32 if the groups are that small. A block's products
 * are summed exactly, as integers, and then scaled. So a row's result depends on nothing but the row.
 *
 * A quantized_*.c file includes vector.h, defines multiply_add, HAS_VNNI and
 *
 *     vector add_bytes(vector sums, vector codes, vector x)
 *
 * which multiplies unsigned bytes of `codes` by signed bytes of `x`. With VNNI it adds four products to each 32-bit
 * lane. Without, it adds two to each 16-bit lane, which 8-bit codes would overflow. Those are multiplied as 16 bits, by
 *
 *     vector add_words(vector sums, vector a, vector b)    in 32-bit lanes: sums + a.low * b.low + a.high * b.high
 *
 * and `sum_word_pairs` adds the halves of each 32-bit lane.
 */
#pragma once

#include "linears.h"

enum {
    BLOCK = 64,
    CHUNK = 32, /* the columns of one turn of the inner loop */
    TILE_VECTORS = TILE_COLUMNS / LANES,
};

/* A tile's operands are `[block][row]` of this, each followed by room for BLOCK counts. */
struct rounded_block {
    float unit; /* what a count of 1 stands for */
    float count_sum;
    /* Where the integer sums start, so that they end as if the codes were centred on zero. Sums of 16 bits wrap on
     * the way, and their end, at most 32 * 8 * 127, fits. */
    int32_t start;
    int32_t padding;
};

INLINE bool counts_are_words(int bits) { return !HAS_VNNI && bits == 8; }
INLINE bool sums_are_words(int bits) { return !HAS_VNNI && bits == 4; }
INLINE int centre(int bits) { return 1 << (bits - 1); }
INLINE int count_bytes(int bits) { return counts_are_words(bits) ? 2 : 1; }
INLINE size_t block_bytes(int bits) { return sizeof(struct rounded_block) + BLOCK * count_bytes(bits); }
INLINE int block_columns(const struct quantization *quantization) { return min(quantization->group, BLOCK); }

INLINE size_t operand_row_bytes(const struct linear *linear) {
    const struct quantization *quantization = &linear->quantization;
    return quantization->columns / block_columns(quantization) * block_bytes(quantization->bits);
}

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The compiler makes vector code of these loops. */
INLINE void round_block(const float *values, int bits, struct rounded_block *block) {
    int32_t largest = 0; /* As an integer, a NaN is larger than any number, so it reaches the result. */
    for (int i = 0; i < BLOCK; i++) largest = max(largest, bits_of(values[i]) & INT32_MAX);
    memcpy(&block->unit, &largest, sizeof largest);
    block->unit = block->unit / 127 + 1e-30f;

    float per_unit = 1 / block->unit;
    int8_t counts[BLOCK];
    int32_t total = 0, high_total = 0; /* The high 16 bits of a lane take the last two of every four columns. */
    for (int i = 0; i < BLOCK; i++) {
        /* The addition leaves the nearest integer in the low bits. */
        int32_t count = (int32_t)((uint32_t)bits_of(values[i] * per_unit + 0x1.8p23f) << 24) >> 24;
        counts[i] = count;
        total += count;
        high_total += i & 2 ? count : 0;
    }
    block->count_sum = total;
    block->start = -centre(bits) * total;
    if (sums_are_words(bits))
        block->start = (uint32_t)(-centre(bits) * high_total) << 16 | (uint16_t)(-centre(bits) * (total - high_total));

    if (!counts_are_words(bits)) return (void)memcpy(block + 1, counts, BLOCK);
    int16_t words[BLOCK]; /* as `step_codes` gives them: a lane's even bytes, then its odd ones */
    for (int i = 0; i < BLOCK; i += 4)
        words[i] = counts[i], words[i + 1] = counts[i + 2], words[i + 2] = counts[i + 1], words[i + 3] = counts[i + 3];
    memcpy(block + 1, words, sizeof words);
}

INLINE void prepare_row(const struct linear *linear, const float *x, float scale, char *operands, int rows, int row) {
    const struct quantization *quantization = &linear->quantization;
    const float *norm = linear->norm;
    int width = block_columns(quantization), bits = quantization->bits;
    _Alignas(64) float values[BLOCK] = {0};
    operands += row * block_bytes(bits);
    for (int first = 0; first < quantization->columns; first += width, operands += rows * block_bytes(bits)) {
        if (quantization->order)
            for (int i = 0; i < width; i++) {
                int input = quantization->order[first + i];
                values[i] = input < 0 ? 0 : norm ? x[input] * scale * norm[input] : x[input];
            }
        else
            for (int i = first; i < first + width; i += LANES) {
                vector loaded = load_some(x + i, linear->inputs - i);
                store(values + i - first, norm ? loaded * scale * load_some(norm + i, linear->inputs - i) : loaded);
            }
        round_block(values, bits, (struct rounded_block *)operands);
    }
}

INLINE vector broadcast_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vector)(word + (integer_vector){0});
}

/* A line of codes takes one or two steps, each with the next 32 bits of a row's counts. */
INLINE int line_steps(int bits) { return HAS_VNNI && bits == 8 ? 1 : 2; }

INLINE vector step_codes(vector line, int bits, int step) {
    if (line_steps(bits) == 1) return line;
    return (vector)((bit_vector)line >> step * bits & (bits == 4 ? 0x0F0F0F0F : 0x00FF00FF));
}

INLINE vector add_step(vector sums, vector codes, vector x, int bits) {
#if !HAS_VNNI
    if (counts_are_words(bits)) return add_words(sums, codes, x);
#endif
    return add_bytes(sums, codes, x);
}

INLINE vector as_floats(vector sums, int bits) {
#if !HAS_VNNI
    if (sums_are_words(bits)) sums = sum_word_pairs(sums);
#endif
    return __builtin_convertvector((integer_vector)sums, vector);
}

/* The columns of `width` vectors, from vector `first`. Constant arguments make these loops straight code. */
INLINE void multiply_columns(const struct quantization *quantization, const struct tile *tile, float *sums, int bits,
                             int rows, int first, int width) {
    const int chunk_lines = CHUNK * bits / 32, chunks = block_columns(quantization) / CHUNK;
    const int group_blocks = quantization->group / block_columns(quantization);
    const ptrdiff_t panel_gap = tile->panels[1] - tile->panels[0];
    const size_t upcoming_step = ceil_div(group_bytes(quantization), group_blocks * chunks * tile->slower);
    const char *operands = tile->operands, *lines = tile->panels[0], *upcoming = lines + tile->ahead;
    ptrdiff_t offsets[TILE_VECTORS];
    UNROLL for (int v = 0; v < width; v++) {
        int column = (first + v) * LANES;
        offsets[v] = column / PANEL * panel_gap + column % PANEL * 4;
    }

    for (int groups = quantization->columns / quantization->group; groups; groups--) {
        const char *header = lines;
        lines += LINE_BYTES;
        for (int blocks = group_blocks; blocks; blocks--, operands += rows * block_bytes(bits)) {
            vector counts[TILE_ROWS][TILE_VECTORS];
            UNROLL for (int row = 0; row < rows; row++) {
                const struct rounded_block *block = (const void *)(operands + row * block_bytes(bits));
                UNROLL for (int v = 0; v < width; v++) counts[row][v] = broadcast_word(&block->start);
            }

            const char *x = operands + sizeof(struct rounded_block);
            for (int chunk = 0; chunk < chunks; chunk++, upcoming += upcoming_step) {
                UNROLL for (int line = 0; line < chunk_lines; line++, lines += LINE_BYTES) {
                    UNROLL for (int v = 0; v < width; v += PANEL / LANES) {
                        __builtin_prefetch(upcoming + offsets[v] + line * LINE_BYTES);
                        if (line == 0) __builtin_prefetch(upcoming + offsets[v] + chunk_lines * LINE_BYTES);
                    }
                    UNROLL for (int step = 0; step < line_steps(bits); step++, x += 4) {
                        vector codes[TILE_VECTORS];
                        UNROLL for (int v = 0; v < width; v++)
                            codes[v] = step_codes(load(lines + offsets[v]), bits, step);
                        UNROLL for (int row = 0; row < rows; row++) {
                            vector word = broadcast_word(x + row * block_bytes(bits));
                            UNROLL for (int v = 0; v < width; v++)
                                counts[row][v] = add_step(counts[row][v], codes[v], word, bits);
                        }
                    }
                }
            }

            UNROLL for (int v = 0; v < width; v++) {
                bit_vector words = (bit_vector)load(header + offsets[v]);
                vector scales = (vector)(words & ~0xFFu);
                vector zeros = __builtin_convertvector((integer_vector)(words & 0xFF), vector);
                vector shifts = multiply_add(zeros, broadcast(-centre(bits) / 128.0f), broadcast(centre(bits)));
                UNROLL for (int row = 0; row < rows; row++) {
                    const struct rounded_block *block = (const void *)(operands + row * block_bytes(bits));
                    vector product = multiply_add(shifts, broadcast(block->count_sum), as_floats(counts[row][v], bits));
                    float *sum = sums + row * TILE_COLUMNS + (first + v) * LANES;
                    store(sum, multiply_add(product, scales * block->unit, load(sum)));
                }
            }
        }
    }
}

INLINE void multiply_rows(const struct quantization *quantization, const struct tile *tile, float *sums, int rows) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    int width = min(rows <= 2 ? 4 : 2, TILE_VECTORS); /* Few rows wait for memory, and read both panels at once. */
    memset(sums, 0, rows * TILE_COLUMNS * sizeof *sums);
    UNROLL for (int first = 0; first < TILE_VECTORS; first += width) {
        if (quantization->bits == 4)
            multiply_columns(quantization, tile, sums, 4, rows, first, width);
        else
            multiply_columns(quantization, tile, sums, 8, rows, first, width);
    }
}

KERNEL __attribute__((noinline)) void multiply(struct quantization quantization, const struct tile *tile, float *sums) {
    _Static_assert(TILE_ROWS <= 12, "add cases");
#define CASE(rows) case rows: multiply_rows(&quantization, tile, sums, rows); break;
    switch (tile->rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}

INLINE void multiply_tile(const struct linear_job *job, const struct tile *tile, float *sums) {
    multiply(job->linear.quantization, tile, sums);
}
