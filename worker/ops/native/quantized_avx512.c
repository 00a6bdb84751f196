/* The quantized matmul for the avx512 version. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx512f,avx512dq,avx512vl,avx512bw,fma")
#define LANES 16
#define TILE_ROWS 12
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm512_fmadd_ps(a, b, c); }
#include "bytes_x86.h"
#include "quantized_linear.h"

bool avx512_quantized(struct threads *threads, const struct linear *linears, int count) {
    return run_linears(threads, linears, count);
}
#endif
