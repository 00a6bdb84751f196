// The kernels that work row by row: the norm before a matmul, the MLP's gate, the residual sum, and the KV write.
//
// kernels.py defines the model's sizes and the launches' as constants, and passes every argument as 64 bits.

typedef unsigned short bfloat16;
typedef long long int64;

constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr int PANEL = 16;
constexpr int TILE_ELEMENTS = BLOCK_SIZE * HEAD_DIM;

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return blockIdx.x * WARPS + threadIdx.x / 32; }
__device__ inline int64 thread_index() { return (int64)blockIdx.x * 32 * WARPS + threadIdx.x; }
__device__ inline float widen(bfloat16 value) { return __uint_as_float((unsigned)value << 16); }
__device__ inline bfloat16 narrow(float value) { return (bfloat16)pack(value, 0.0f); }
__device__ inline float silu(float value) { return value / (1.0f + expf(-value)); }

__device__ inline float warp_sum(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

// Over the four lanes that hold one row of a product.
__device__ inline float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
    return fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}

__device__ inline float quad_sum(float value) {
    value += __shfl_xor_sync(WHOLE_WARP, value, 1);
    return value + __shfl_xor_sync(WHOLE_WARP, value, 2);
}

// The last index in [0, count) whose `first(index)` is at most `wanted`. `first` must not descend.
template <typename First> __device__ inline int last_at_most(int wanted, int count, First first) {
    int low = 0, high = count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (first(middle) <= wanted) low = middle;
        else high = middle;
    }
    return low;
}

// Where an element of a matrix [outputs, inputs] is stored: see worker/ops/layout.py.
__device__ inline int stored_at(int output, int input, int inputs) {
    return (output / PANEL * (inputs / 2) + input / 2) * 2 * PANEL + output % PANEL * 2 + input % 2;
}

// One thread block for each row.
extern "C" __global__ void rms_norm(
    const float *__restrict__ x, const float *__restrict__ weight, bfloat16 *__restrict__ out, int64 width
) {
    x += blockIdx.x * width;
    out += blockIdx.x * width;
    float squares = 0.0f;
#pragma unroll 16
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) squares += x[i] * x[i];
    __shared__ float shares[WARPS];
    squares = warp_sum(squares);
    if (lane_index() == 0) shares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0.0f;
    for (int warp = 0; warp < WARPS; warp++) squares += shares[warp];
    const float scale = rsqrtf(squares / width + NORM_EPSILON);
#pragma unroll 16
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) out[i] = narrow(x[i] * scale * weight[i]);
}

// `out[i] = value(i)` for this thread's THREAD_ELEMENTS. It stores only after all its loads, so that they overlap.
template <typename Element, typename Value> __device__ inline void fill(Element *out, int64 elements, Value value) {
    const int64 first = (int64)warp_index() * 32 * THREAD_ELEMENTS + lane_index();
    Element values[THREAD_ELEMENTS];
#pragma unroll
    for (int i = 0; i < THREAD_ELEMENTS; i++) values[i] = value(first + 32 * i < elements ? first + 32 * i : 0);
#pragma unroll
    for (int i = 0; i < THREAD_ELEMENTS; i++)
        if (first + 32 * i < elements) out[first + 32 * i] = values[i];
}

extern "C" __global__ void gate(const bfloat16 *gates, const bfloat16 *up, bfloat16 *out, int64 elements) {
    fill(out, elements, [=](int64 i) { return narrow(silu(widen(gates[i])) * widen(up[i])); });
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
