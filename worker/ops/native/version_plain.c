/* No intrinsics, for any CPU. Four lanes is the width of SSE2 and of NEON. */
#define TARGET
#define LANES 4
#define TILE_ROWS 4
#include "vector.h"

INLINE vector multiply_add(vector a, vector b, vector c) { return a * b + c; }
INLINE vector maximum(vector a, vector b) { return choose((bit_vector)(a > b), a, b); }
#include "operands_float.h"

#include "attention.h"
#include "linear.h"
#include "router.h"
#include "sample.h"

static bool runs_here(void) { return true; }

const struct version plain = {
    "plain", runs_here, run_linears, plain_quantized, run_linear, run_routing, run_attention, run_sampling,
};
