/* Linear layers with weights of 8 or 4 bits, in the order of ../quantized.py.
 *
 * Each row of x is rounded to 8 bits in blocks of 64 columns, or of 32 if the groups are that small. A block's products
 * are summed exactly, as integers, and then scaled. So a row's result depends on nothing but the row.
 *
 * A quantized_*.c file includes vector.h, and defines multiply_add, HAS_VNNI and
 *
 *     vector add_bytes(vector sums, vector codes, vector x)
 *
 * which multiplies unsigned bytes of `codes` by signed bytes of `x`. With VNNI it adds four products to each 32-bit
 * lane. Without, it adds two to each 16-bit lane, and bytes_x86.h has what else that takes.
 */
#pragma once

#include "linears.h"

enum {
    BLOCK = 64,
    STEP_COLUMNS = 8,
    TURN_STEPS = 2, /* in one turn of the inner loop */
    TILE_VECTORS = TILE_COLUMNS / LANES,
};

/* A tile's operands are `[block][row]` of this. */
struct rounded_block {
    float unit; /* what a count of 1 stands for */
    float count_sum;
    /* Where the integer sums start, so that they end as if the codes were centred on zero. With 4-bit codes and no
     * VNNI, they are of 16 bits. Those wrap on the way, and their end, at most 32 * 8 * 127, fits. */
    int32_t start;
    int32_t padding;
    int8_t counts[BLOCK];
};

INLINE bool sums_are_words(int bits) { return !HAS_VNNI && bits == 4; }
INLINE int centre(int bits) { return 1 << (bits - 1); }
INLINE int block_columns(const struct quantization *quantization) { return min(quantization->group, BLOCK); }

INLINE size_t operand_row_bytes(const struct linear *linear) {
    return linear->quantization.columns / block_columns(&linear->quantization) * sizeof(struct rounded_block);
}

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE vector sum_fours(vector values) {
    vector pairs, fours;
    UNROLL for (int lane = 0; lane < LANES; lane++) pairs[lane] = values[lane ^ 1];
    pairs += values;
    UNROLL for (int lane = 0; lane < LANES; lane++) fours[lane] = pairs[(lane ^ 4) % LANES];
    return fours + pairs;
}

/* Without VNNI, four products of 8-bit codes share 16 bits: those of the columns 0, 1, 4 and 5 of every eight, or of
 * the others. So four such counts of one sign may add up to 128 at most, of which their rounding may take 2. */
INLINE vector magnitudes(vector values, int bits) {
    vector each = -minus_magnitude(values);
    if (HAS_VNNI || bits == 4) return each;
    vector twice = -minus_magnitude(sum_fours(values)) + sum_fours(each);
    return twice * (127.0f / 125.9f / 2);
}

/* The compiler makes vector code of these loops. */
INLINE void round_block(const float *values, int bits, struct rounded_block *block) {
    _Alignas(64) float sizes[BLOCK];
    for (int i = 0; i < BLOCK; i += LANES) store(sizes + i, magnitudes(load(values + i), bits));
    int32_t largest = 0; /* As an integer, a NaN is larger than any number, so it reaches the result. */
    for (int i = 0; i < BLOCK; i++) largest = max(largest, bits_of(sizes[i]) & INT32_MAX);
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
    memcpy(block->counts, counts, BLOCK);
}

INLINE void prepare_row(const struct linear *linear, const float *x, float scale, char *operands, int rows, int row) {
    const struct quantization *quantization = &linear->quantization;
    const float *norm = linear->norm;
    int width = block_columns(quantization), bits = quantization->bits;
    _Alignas(64) float values[BLOCK] = {0};
    struct rounded_block *block = (struct rounded_block *)operands + row;
    for (int first = 0; first < quantization->columns; first += width, block += rows) {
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
        round_block(values, bits, block);
    }
}

INLINE vector broadcast_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vector)(word + (integer_vector){0});
}

/* A step takes eight columns: one line of 4-bit codes, or two of 8-bit ones. */
INLINE void multiply_step(vector sums[][TILE_VECTORS], const char *lines, const ptrdiff_t *offsets,
                          const struct rounded_block *blocks, ptrdiff_t column, int bits, int rows, int width) {
    vector codes[2][TILE_VECTORS];
#if !HAS_VNNI
    if (bits == 8) {
        UNROLL for (int v = 0; v < width; v++)
            UNROLL for (int half = 0; half < 2; half++) codes[half][v] = load(lines + offsets[v] + half * LINE_BYTES);
        UNROLL for (int row = 0; row < rows; row++) {
            const int8_t *counts = blocks[row].counts + column;
            vector x[2] = {broadcast_word(counts), broadcast_word(counts + 4)};
            UNROLL for (int v = 0; v < width; v++) sums[row][v] = add_eights(sums[row][v], codes[0][v], codes[1][v], x);
        }
        return;
    }
#endif
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int v = 0; v < width; v++) {
            bit_vector line = (bit_vector)load(lines + offsets[v] + (bits == 8 ? half * LINE_BYTES : 0));
            codes[half][v] = (vector)(bits == 8 ? line : line >> 4 * half & 0x0F0F0F0F);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            vector x = broadcast_word(blocks[row].counts + column + 4 * half);
            UNROLL for (int v = 0; v < width; v++) sums[row][v] = add_bytes(sums[row][v], codes[half][v], x);
        }
    }
}

INLINE vector as_floats(vector sums, int bits) {
#if !HAS_VNNI
    if (sums_are_words(bits)) sums = sum_word_pairs(sums);
#endif
    return __builtin_convertvector((integer_vector)sums, vector);
}

INLINE void prefetch_lines(const char *first, const ptrdiff_t *offsets, int lines, int width) {
    UNROLL for (int v = 0; v < width; v += PANEL / LANES)
        UNROLL for (int line = 0; line < lines; line++) __builtin_prefetch(first + offsets[v] + line * LINE_BYTES);
}

/* Add a block's integer sums to the tile's, scaled by its group's header. */
INLINE void add_block(vector counts[][TILE_VECTORS], const char *header, const ptrdiff_t *offsets,
                      const struct rounded_block *blocks, float *sums, int bits, int rows, int width) {
    UNROLL for (int v = 0; v < width; v++) {
        bit_vector words = (bit_vector)load(header + offsets[v]);
        vector scales = (vector)(words & ~0xFFu);
        vector zeros = __builtin_convertvector((integer_vector)(words & 0xFF), vector);
        vector shifts = multiply_add(zeros, broadcast(-centre(bits) / 128.0f), broadcast(centre(bits)));
        UNROLL for (int row = 0; row < rows; row++) {
            vector product = multiply_add(shifts, broadcast(blocks[row].count_sum), as_floats(counts[row][v], bits));
            float *sum = sums + row * TILE_COLUMNS + v * LANES;
            store(sum, multiply_add(product, scales * blocks[row].unit, load(sum)));
        }
    }
}

/* The columns of `width` vectors, from vector `first`. Constant arguments make these loops straight code. */
INLINE void multiply_columns(const struct quantization *quantization, const struct tile *tile, float *sums, int bits,
                             int rows, int first, int width) {
    const int step_bytes = bits / 4 * LINE_BYTES, columns = block_columns(quantization);
    const size_t header_step = ceil_div(LINE_BYTES, tile->slower);
    const size_t upcoming_step = ceil_div(TURN_STEPS * step_bytes, tile->slower);
    const struct rounded_block *blocks = (const struct rounded_block *)tile->operands;
    const char *lines = tile->panels[first * LANES / PANEL], *upcoming = lines + tile->ahead;
    ptrdiff_t offsets[TILE_VECTORS];
    UNROLL for (int v = 0; v < width; v++)
        offsets[v] = v * LANES / PANEL * (tile->panels[1] - tile->panels[0]) + (first + v) * LANES % PANEL * 4;

    for (int groups = quantization->columns / quantization->group; groups; groups--) {
        const char *header = lines;
        prefetch_lines(upcoming, offsets, 1, width);
        lines += LINE_BYTES, upcoming += header_step;
        for (int left = quantization->group; left; left -= columns, blocks += rows) {
            vector counts[TILE_ROWS][TILE_VECTORS];
            UNROLL for (int row = 0; row < rows; row++)
                UNROLL for (int v = 0; v < width; v++) counts[row][v] = broadcast_word(&blocks[row].start);
            ptrdiff_t column = 0;
            _Pragma("GCC unroll 1") do {
                prefetch_lines(upcoming, offsets, TURN_STEPS * bits / 4, width);
                UNROLL for (int step = 0; step < TURN_STEPS; step++, lines += step_bytes, column += STEP_COLUMNS)
                    multiply_step(counts, lines, offsets, blocks, column, bits, rows, width);
                upcoming += upcoming_step;
            } while (column < columns);
            __asm__ volatile("" ::: "memory"); /* Or GCC keeps the tile's sums in the registers that `counts` need. */
            add_block(counts, header, offsets, blocks, sums + first * LANES, bits, rows, width);
        }
    }
}

INLINE void multiply_rows(const struct quantization *quantization, const struct tile *tile, float *sums, int rows) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    int width = min(rows <= 2 ? 4 : 2, TILE_VECTORS); /* Few rows wait for memory, and read both panels at once. */
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(sums + row * TILE_COLUMNS + v * LANES, broadcast(0));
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
