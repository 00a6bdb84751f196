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

INLINE vector add_words(vector sums, vector a, vector b) {
    vector products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
    return sums;
}

INLINE vector sum_word_pairs(vector words) {
    __asm__("vpmaddwd %1, %0, %0" : "+v"(words) : "vm"(0x10001 + (integer_vector){0}));
    return words;
}
