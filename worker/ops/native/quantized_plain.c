/* The quantized matmul for the plain version. */
#define TARGET
#define LANES 4
#define TILE_ROWS 4
#define UNROLL _Pragma("GCC unroll 1") /* Unrolled, it takes minutes to compile. */
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return a * b + c; }
#include "bytes_plain.h"
#include "quantized_linear.h"

bool plain_quantized(struct threads *threads, const struct linear *linears, int count) {
    return run_linears(threads, linears, count);
}
