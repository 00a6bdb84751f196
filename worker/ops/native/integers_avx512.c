/* The towers' matmul for the avx512 version, on CPUs that also have VNNI: Cascade Lake and later. */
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

bool avx512_tower_linear(struct threads *threads, const struct linear *linear) {
    return __builtin_cpu_supports("avx512vnni") ? run_integer_linear(threads, linear) : avx512.linear(threads, linear);
}
#endif
