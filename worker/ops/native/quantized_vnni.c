/* The quantized matmul for the versions with VNNI. Keep quantized_plain_vnni.c its twin. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET target("avx512f,avx512dq,avx512vl,avx512bw,avx512vnni,fma")
#define LANES 16
#define TILE_ROWS 12
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return _mm512_fmadd_ps(a, b, c); }

#define HAS_VNNI 1

/* Given the intrinsic, GCC copies each sum to another register and back. */
INLINE vector add_bytes(vector sums, vector codes, vector x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
    return sums;
}

#include "quantized_linear.h"

bool vnni_quantized(struct threads *threads, const struct linear *linears, int count) {
    return run_linears(threads, linears, count);
}
#endif
