/* The primitives of quantized_linear.h for AVX2, and for AVX-512 without VNNI. Given intrinsics, GCC would multiply
 * early and spill the sums. */
#pragma once

#include "vector.h"

#define HAS_VNNI 0

INLINE vector add_bytes(vector sums, vector codes, vector x) {
    vector products;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(codes), "v"(x));
    return sums;
}

/* In memory, as a full tile leaves no register for it. */
static const union {
    int16_t words[2 * LANES];
    vector whole;
} word_ones = {{[0 ... 2 * LANES - 1] = 1}};

/* Each 32-bit lane becomes the sum of its halves. */
INLINE vector sum_word_pairs(vector words) {
    __asm__("vpmaddwd %1, %0, %0" : "+v"(words) : "m"(word_ones.whole));
    return words;
}

/* Add eight products to each 32-bit lane. On the way, four of them share 16 bits. */
INLINE vector add_eights(vector sums, vector first_codes, vector second_codes, const vector x[2]) {
    vector words;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(words) : "v"(first_codes), "v"(x[0]));
    words = sum_word_pairs(add_bytes(words, second_codes, x[1]));
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(words));
    return sums;
}
