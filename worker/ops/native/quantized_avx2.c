/* The quantized matmul for the avx2 version. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx2,fma")
#define LANES 8
#define TILE_ROWS 5
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm256_fmadd_ps(a, b, c); }
#include "bytes_x86.h"
#include "quantized_linear.h"

bool avx2_quantized(struct threads *threads, const struct linear *linears, int count) {
    return run_linears(threads, linears, count);
}
#endif
