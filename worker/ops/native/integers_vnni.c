/* The towers' matmul for the avx512_vnni version. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx512f,avx512dq,avx512vl,avx512bw,avx512vnni,fma")
#define LANES 16
#define TILE_ROWS 12
#include "vector.h"

/* Given the intrinsic, GCC copies each sum to another register and back. */
INLINE vector add_products(vector sums, vector a, vector b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm512_fmadd_ps(a, b, c); }
#include "integer_linear.h"

bool vnni_tower_linear(struct threads *threads, const struct linear *linear) {
    return run_integer_linear(threads, linear);
}
#endif
