/* AVX-512 without the bfloat16 instructions: Skylake-SP, and with VNNI, Cascade Lake and Ice Lake. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx512f,avx512dq,avx512vl,avx512bw,fma")
#define LANES 16
#define TILE_ROWS 12
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vector maximum(vector a, vector b) { return _mm512_max_ps(a, b); }
#include "operands_float.h"

#include "attention.h"
#include "linear.h"
#include "router.h"
#include "sample.h"

static bool runs_here(void) {
    return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw");
}

static bool has_vnni(void) { return runs_here() && __builtin_cpu_supports("avx512vnni"); }

const struct version avx512 = {
    "avx512", runs_here, run_linears, avx512_quantized, run_linear, run_routing, run_attention, run_sampling,
};
const struct version avx512_vnni = {
    "avx512_vnni", has_vnni, run_linears, vnni_quantized, vnni_tower_linear, run_routing, run_attention, run_sampling,
};
#endif
