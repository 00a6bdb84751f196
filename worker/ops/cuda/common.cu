// What all the programs share. programs.py defines their constants, and every argument is passed as 64 bits.

typedef unsigned short bfloat16;
typedef long long int64;

constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr int PANEL = 16;
constexpr float LOWEST = -1e30f;  // finite, so that a softmax over nothing gives zeros and not NaN

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return blockIdx.x * WARPS + threadIdx.x / 32; }
__device__ inline int64 thread_index() { return (int64)blockIdx.x * 32 * WARPS + threadIdx.x; }
__device__ inline float widen(bfloat16 value) { return __uint_as_float((unsigned)value << 16); }
__device__ inline bfloat16 narrow(float value) { return (bfloat16)pack(value, 0.0f); }
__device__ inline float float_argument(int64 bits) { return __uint_as_float((unsigned)bits); }

// Of an MLP's gate. Both functions are the value times a sigmoid, as (1 + tanh(u)) / 2 is the sigmoid of 2u.
__device__ inline float activate(float value) {
    const float exponent = GELU_GATE ? 1.59576912f * (value + 0.044715f * value * value * value) : value;
    return value / (1.0f + expf(-exponent));
}

__device__ inline float warp_sum(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

__device__ inline float warp_max(float value) {
    for (int distance = 16; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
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

// `out[row, column] = value(row, column)`, one thread for each. The grid is `rows` by enough blocks for the columns.
template <typename Element, typename Value> __device__ inline void fill_rows(Element *out, int columns, Value value) {
    const int column = blockIdx.y * 32 * WARPS + threadIdx.x;
    if (column < columns) out[(int64)blockIdx.x * columns + column] = value(blockIdx.x, column);
}

// One expert's slots that a thread block multiplies together: those from `first` on, in the sorted slots.
struct Tile {
    int expert, first, slots;
};
