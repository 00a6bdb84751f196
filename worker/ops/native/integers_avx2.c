/* The towers' matmul for the avx2 version. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx2,fma")
#define LANES 8
#define TILE_ROWS 6
#include "vector.h"

/* A full tile needs all sixteen registers, and GCC would spill some to multiply early. */
INLINE vector add_products(vector sums, vector a, vector b) {
    vector products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
    return sums;
}

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm256_fmadd_ps(a, b, c); }
#include "integer_linear.h"

bool avx2_tower_linear(struct threads *threads, const struct linear *linear) {
    return run_integer_linear(threads, linear);
}
#endif
