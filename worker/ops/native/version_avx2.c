/* AVX2 with FMA: Haswell, Zen 1 and later. It has half as many registers as AVX-512, so half the rows in a tile. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx2,fma")
#define LANES 8
#define TILE_ROWS 6
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vector maximum(vector a, vector b) { return _mm256_max_ps(a, b); }

/* A full tile needs all sixteen registers. Given the intrinsic, GCC moves the sums among them and spills some. */
INLINE vector add_in_place(vector a, vector b, vector sums) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

#define ADD_PRODUCT add_in_place
#include "operands_float.h"

#include "attention.h"
#include "linear.h"
#include "router.h"
#include "sample.h"

static bool runs_here(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

const struct version avx2 = {
    "avx2", runs_here, run_linears, avx2_quantized, avx2_tower_linear, run_routing, run_attention, run_sampling,
};
#endif
