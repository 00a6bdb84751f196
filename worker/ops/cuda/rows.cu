// The kernels that work row by row: the norm before a matmul, the MLP's gate, and the KV write.
//
// kernels.py defines QUERY_HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE, NORM_EPSILON and WARPS, and passes every argument
// as 64 bits. In all the kernels a warp works alone, so there is no shared memory and no barrier.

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

__device__ inline float warp_sum(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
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

// One warp for each row.
extern "C" __global__ void rms_norm(
    const float *__restrict__ x, const float *__restrict__ weight, bfloat16 *__restrict__ out, int64 rows, int64 width
) {
    const int row = warp_index();
    if (row >= rows) return;
    x += row * width;
    out += row * width;
    float squares = 0.0f;
#pragma unroll 16
    for (int i = lane_index(); i < width; i += 32) squares += x[i] * x[i];
    const float scale = rsqrtf(warp_sum(squares) / width + NORM_EPSILON);
#pragma unroll 16
    for (int i = lane_index(); i < width; i += 32) out[i] = narrow(x[i] * scale * weight[i]);
}

// One thread for each element.
extern "C" __global__ void gate(
    const bfloat16 *__restrict__ gates, const bfloat16 *__restrict__ up, bfloat16 *__restrict__ out, int64 elements
) {
    const int64 i = thread_index();
    if (i < elements) out[i] = narrow(widen(gates[i]) / (1.0f + expf(-widen(gates[i]))) * widen(up[i]));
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
