/* The quantized matmul for plain_bf16: that of quantized_vnni.c, with plain C for its instructions. */
#define TARGET
#define LANES 16
#define TILE_ROWS 12
#define UNROLL
#pragma GCC optimize("O1") /* Sixteen lanes in plain C would take longer to compile than all else. */
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return a * b + c; }
#include "bytes_plain.h"
#include "quantized_linear.h"

bool plain_vnni_quantized(struct threads *threads, const struct linear *linears, int count) {
    return run_linears(threads, linears, count);
}
