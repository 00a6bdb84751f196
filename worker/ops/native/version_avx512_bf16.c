/* AVX-512 BF16: Zen 4 and later, Cooper Lake, Sapphire Rapids and later. Keep version_plain_bf16.c its twin. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx512f,avx512dq,avx512vl,avx512bw,avx512bf16,fma")
#define LANES 16
#define TILE_ROWS 12
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vector maximum(vector a, vector b) { return _mm512_max_ps(a, b); }

typedef bfloat16 operand;
enum { STEP_INPUTS = 2 };

INLINE void store_operands(operand *to, vector values) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(values));
}

INLINE vector step_weights(vector pairs, int input) { return pairs; }

INLINE vector step(vector sums, vector weights, const operand *x) {
    int32_t pair;
    memcpy(&pair, x, sizeof pair);
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(pair));
}

#include "attention.h"
#include "linear.h"
#include "router.h"
#include "sample.h"

static bool runs_here(void) { return avx512_vnni.runs_here() && __builtin_cpu_supports("avx512bf16"); }

const struct version avx512_bf16 = {
    "avx512_bf16", runs_here, run_linears, vnni_quantized, run_linear, run_routing, run_attention, run_sampling,
};
#endif
