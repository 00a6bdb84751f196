/* The AVX-512 BF16 version with plain C for its instructions, so that any machine can test its logic. It is slow. */
#define TARGET
#define LANES 16
#define TILE_ROWS 12
#define UNROLL /* Sixteen lanes in plain C take minutes to compile when unrolled. */
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return a * b + c; }
INLINE vector maximum(vector a, vector b) { return choose((bit_vector)(a > b), a, b); }

typedef bfloat16 operand;
enum { STEP_INPUTS = 2 };

INLINE void store_operands(operand *to, vector values) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = narrow(values[lane]);
}

INLINE vector step_weights(vector pairs, int input) { return pairs; }

INLINE vector step(vector sums, vector weights, const operand *x) {
    sums += (vector)((bit_vector)weights & 0xFFFF0000) * widen(x[1]);
    return sums + (vector)((bit_vector)weights << 16) * widen(x[0]);
}

#include "attention.h"
#include "linear.h"
#include "router.h"
#include "sample.h"

static bool runs_here(void) { return true; }

const struct version plain_bf16 = {
    "plain_bf16", runs_here, run_linears, plain_vnni_quantized, run_linear, run_routing, run_attention, run_sampling,
};
