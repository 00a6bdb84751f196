// Bfloat16 matmuls for steps of at most FEW_ROWS rows, whose time is that of reading the weights once.
//
// Such a step cannot afford a launch for each norm, gate and residual sum, so these kernels do them on the way. A
// thread block computes TILE outputs for all the rows. Its warps divide the inputs, and add up through shared memory.
//
// A product does not care about the order of its inputs, if both sides have the same. So a lane takes 16 bytes of its
// output's weights as they lie, and the same 8 inputs of its row, whichever inputs `multiply_add` takes them for.

constexpr int TILE = 8;
constexpr int LANE_INPUTS = 8, WARP_INPUTS = 4 * LANE_INPUTS;  // of one load

// A row that is bfloat16 already.
struct PlainRow {
    const bfloat16 *x;
    float squares = 0.0f;  // not needed
    __device__ uint4 load(int input) { return *(const uint4 *)(x + input); }
    __device__ static float scale(float, int) { return 1.0f; }
};

// A row under the RMS norm. Its scale is known only at the end, and multiplies the product instead.
struct NormedRow {
    const float *x, *weight;
    float squares = 0.0f;
    __device__ uint4 load(int input) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float4 v = *(const float4 *)(x + input + 4 * i), w = *(const float4 *)(weight + input + 4 * i);
            squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            words[2 * i] = pack(v.x * w.x, v.y * w.y), words[2 * i + 1] = pack(v.z * w.z, v.w * w.w);
        }
        return {words[0], words[1], words[2], words[3]};
    }
    __device__ static float scale(float squares, int inputs) { return rsqrtf(squares / inputs + NORM_EPSILON); }
};

struct Matrix {
    const bfloat16 *weights;  // [outputs, inputs]
    const float *bias;        // may be null
};

// The row that this lane loads. Lanes past the last row repeat it.
__device__ inline int64 lanes_row(int rows) { return min(lane_index() / 4, rows - 1); }

// Calls `store(index, values)` for each element of this block's tile of [rows, outputs], with each matrix's product.
template <int COUNT, typename Row, typename Store>
__device__ inline void multiply_tile(
    Row row, const Matrix (&matrices)[COUNT], int rows, int inputs, int outputs, Store store
) {
    constexpr int LOADS = 8 / COUNT;  // of each matrix, all in flight together
    const int g = lane_index() / 4, t = lane_index() % 4, warp = threadIdx.x / 32;
    const int64 start = (int64)min((int)blockIdx.x * TILE + g, outputs - 1) * inputs;
    float sums[COUNT][4] = {};
    for (int first = warp * LOADS * WARP_INPUTS; first < inputs; first += WARPS * LOADS * WARP_INPUTS) {
        uint4 w[COUNT][LOADS], x[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int input = first + i * WARP_INPUTS + t * LANE_INPUTS;
#pragma unroll
            for (int m = 0; m < COUNT; m++)
                w[m][i] = load_once(matrices[m].weights + start + min(input, inputs - LANE_INPUTS));
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int input = first + i * WARP_INPUTS + t * LANE_INPUTS;
            x[i] = input < inputs ? row.load(input) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const unsigned low[4] = {x[i].x, 0, x[i].y, 0}, high[4] = {x[i].z, 0, x[i].w, 0};
#pragma unroll
            for (int m = 0; m < COUNT; m++) {
                multiply_add(sums[m], low, w[m][i].x, w[m][i].y);
                multiply_add(sums[m], high, w[m][i].z, w[m][i].w);
            }
        }
    }

    __shared__ float shares[WARPS][COUNT][FEW_ROWS][TILE], squares[WARPS][FEW_ROWS];
    const float rows_squares = quad_sum(row.squares);
    if (t == 0) squares[warp][g] = rows_squares;
#pragma unroll
    for (int m = 0; m < COUNT; m++) shares[warp][m][g][2 * t] = sums[m][0], shares[warp][m][g][2 * t + 1] = sums[m][1];
    __syncthreads();

    const int r = threadIdx.x / TILE, column = threadIdx.x % TILE, output = blockIdx.x * TILE + column;
    if (r >= rows || output >= outputs) return;
    float values[COUNT] = {}, all_squares = 0.0f;
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        all_squares += squares[i][r];
#pragma unroll
        for (int m = 0; m < COUNT; m++) values[m] += shares[i][m][r][column];
    }
#pragma unroll
    for (int m = 0; m < COUNT; m++)
        values[m] = values[m] * Row::scale(all_squares, inputs) + (matrices[m].bias ? matrices[m].bias[output] : 0.0f);
    store((int64)r * outputs + output, values);
}

// `linear(rms_norm(x))`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 4) project_few(
    int64 rows, int64 inputs, int64 outputs, const float *__restrict__ x, const float *__restrict__ norm,
    const bfloat16 *weights, const float *bias, bfloat16 *__restrict__ out
) {
    const Matrix matrices[] = {{weights, bias}};
    const NormedRow row{x + lanes_row(rows) * inputs, norm};
    multiply_tile(row, matrices, rows, inputs, outputs, [=](int64 i, const float *v) { out[i] = narrow(v[0]); });
}

// `activate(gate(rms_norm(x))) * up(rms_norm(x))`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 4) project_few_gated(
    int64 rows, int64 inputs, int64 outputs, const float *__restrict__ x, const float *__restrict__ norm,
    const bfloat16 *gate_weights, const float *gate_bias, const bfloat16 *up_weights, const float *up_bias,
    bfloat16 *__restrict__ out
) {
    const Matrix matrices[] = {{gate_weights, gate_bias}, {up_weights, up_bias}};
    const NormedRow row{x + lanes_row(rows) * inputs, norm};
    multiply_tile(row, matrices, rows, inputs, outputs, [=](int64 i, const float *v) {
        out[i] = narrow(activate(v[0]) * v[1]);
    });
}

// `target` becomes `linear(x)`, plus itself if `add`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 4) project_few_into(
    int64 rows, int64 inputs, int64 outputs, const bfloat16 *__restrict__ x, const bfloat16 *weights, const float *bias,
    float *__restrict__ target, int64 add
) {
    const Matrix matrices[] = {{weights, bias}};
    const PlainRow row{x + lanes_row(rows) * inputs};
    multiply_tile(row, matrices, rows, inputs, outputs, [=](int64 i, const float *v) {
        target[i] = add ? target[i] + v[0] : v[0];
    });
}
