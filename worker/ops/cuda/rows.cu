// The kernels that work row by row: the norms, the MLP's gate, the residual sum, and the KV write.

constexpr int TILE_ELEMENTS = BLOCK_SIZE * HEAD_DIM;

// Where an element of a matrix [outputs, inputs] is stored: see worker/ops/layout.py.
__device__ inline int stored_at(int output, int input, int inputs) {
    return (output / PANEL * (inputs / 2) + input / 2) * 2 * PANEL + output % PANEL * 2 + input % 2;
}

// What the RMS norm multiplies a row by. The whole thread block works it out.
__device__ inline float norm_scale(const float *__restrict__ x, int width) {
    float squares = 0.0f;
#pragma unroll 16
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) squares += x[i] * x[i];
    __shared__ float shares[WARPS];
    squares = warp_sum(squares);
    if (lane_index() == 0) shares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0.0f;
    for (int warp = 0; warp < WARPS; warp++) squares += shares[warp];
    return rsqrtf(squares / width + NORM_EPSILON);
}

// One thread block for each row, here and in the next.
extern "C" __global__ void rms_norm(
    const float *__restrict__ x, const float *__restrict__ weight, bfloat16 *__restrict__ out, int64 width
) {
    x += blockIdx.x * width;
    out += blockIdx.x * width;
    const float scale = norm_scale(x, width);
#pragma unroll 16
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) out[i] = narrow(x[i] * scale * weight[i]);
}

extern "C" __global__ void add_normed(
    const float *__restrict__ x, const float *__restrict__ weight, float *__restrict__ target, int64 width
) {
    x += blockIdx.x * width;
    target += blockIdx.x * width;
    const float scale = norm_scale(x, width);
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) target[i] += x[i] * scale * weight[i];
}

extern "C" __global__ void gate(const bfloat16 *gates, const bfloat16 *up, bfloat16 *out, int64 elements) {
    fill(out, elements, [=](int64 i) { return narrow(activate(widen(gates[i])) * widen(up[i])); });
}

extern "C" __global__ void add_residual(const bfloat16 *product, float *target, int64 elements) {
    fill(target, elements, [=](int64 i) { return target[i] + widen(product[i]); });
}

// One warp for each head of each row of `qkv`. `head_norms` may be null.
extern "C" __global__ void store_kv(
    const int *positions, const int *starts, const int *tables, int64 rows, int64 sequences, int64 table_width,
    bfloat16 *keys, bfloat16 *values, const bfloat16 *qkv, const float *head_norms, const float *rotation,
    bfloat16 *queries
) {
    constexpr int HEADS = QUERY_HEADS + 2 * KV_HEADS, HALF = HEAD_DIM / 2;
    const int row = warp_index() / HEADS, head = warp_index() % HEADS;
    if (row >= rows) return;
    const bool is_query = head < QUERY_HEADS, is_value = head >= QUERY_HEADS + KV_HEADS;
    const bfloat16 *source = qkv + (int64)warp_index() * HEAD_DIM;

    const int slot = positions[row] % BLOCK_SIZE;
    bfloat16 *target = queries + ((int64)row * QUERY_HEADS + head) * HEAD_DIM;
    if (!is_query) {
        const int sequence = last_at_most(row, sequences, [=](int index) { return starts[index]; });
        const int64 block = tables[sequence * table_width + positions[row] / BLOCK_SIZE];
        target = (is_value ? values : keys) + (block * KV_HEADS + (head - QUERY_HEADS) % KV_HEADS) * TILE_ELEMENTS;
    }
    if (is_value) {
        for (int i = lane_index(); i < HEAD_DIM; i += 32) target[stored_at(i, slot, BLOCK_SIZE)] = source[i];
        return;
    }

    float scale = 1.0f;
    if (head_norms) {
        float squares = 0.0f;
        for (int i = lane_index(); i < HEAD_DIM; i += 32) squares += widen(source[i]) * widen(source[i]);
        scale = rsqrtf(warp_sum(squares) / HEAD_DIM + NORM_EPSILON);
    }
    auto normed = [=](int i) {
        return widen(source[i]) * (head_norms ? scale * head_norms[is_query ? i : HEAD_DIM + i] : 1.0f);
    };
    auto place = [=](int i) { return is_query ? i : stored_at(slot, i, HEAD_DIM); };
    for (int i = lane_index(); i < HALF; i += 32) {
        const float cosine = rotation[row * HEAD_DIM + i], sine = rotation[row * HEAD_DIM + HALF + i];
        const float first = normed(i), second = normed(HALF + i);
        target[place(i)] = narrow(first * cosine - second * sine);
        target[place(HALF + i)] = narrow(second * cosine + first * sine);
    }
}
