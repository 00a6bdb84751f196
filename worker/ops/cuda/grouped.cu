// The matmul for quantized matrices and for experts, on the tensor cores. grouped.py defines slots and tiles.
//
// A warp multiplies one panel of outputs with one tile of slots. The weights are the A of `multiply_add`, whose rows g
// and g + 8 are the outputs 2g and 2g + 1, and each 8 slots are a B. A group's products are summed apart, and then
// scaled in float32. If a launch would leave the card idle, `split` warps share each panel's groups.

enum Result { BFLOAT16, FLOAT32, ADDED };

struct Matrix {
    const char *weights;  // of the first expert
    const float *bias;    // may be null
};

// Adds one group's products with the first `slots` slots. `x` has this lane's columns of each 8 slots' row g.
template <int EIGHTS>
__device__ inline void multiply_group(
    const Group &group, const bfloat16 *const (&x)[EIGHTS], int column, int slots, float (&sums)[EIGHTS][4]
) {
    float unscaled[EIGHTS][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const uint4 even = group.unscaled(0, step), odd = group.unscaled(1, step);
        const unsigned low[4] = {even.x, odd.x, even.y, odd.y}, high[4] = {even.z, odd.z, even.w, odd.w};
#pragma unroll
        for (int e = 0; e < EIGHTS; e++) {
            if (e > 0 && 8 * e >= slots) continue;
            const uint4 inputs = *(const uint4 *)(x[e] + column + step * STEP);
            multiply_add(unscaled[e], low, inputs.x, inputs.y);
            multiply_add(unscaled[e], high, inputs.z, inputs.w);
        }
    }
#pragma unroll
    for (int e = 0; e < EIGHTS; e++)
#pragma unroll
        for (int i = 0; i < 4; i++) sums[e][i] += unscaled[e][i] * group.scale(i / 2);
}

// With no `tiles` there is one expert, and the slots are in order.
template <int HEIGHT, int COUNT>
__device__ inline void multiply_tile(
    Shape shape, int64 expert_bytes, int split, const bfloat16 *__restrict__ x, int all_slots, int per_row,
    const int *__restrict__ sorted_slots, const Tile *__restrict__ tiles, const Matrix (&matrices)[2], void *out,
    int result
) {
    constexpr int EIGHTS = HEIGHT / 8, GROUP_WORDS = STEPS * BITS / 2;
    constexpr int FLIGHT_WORDS = (HEIGHT == SHORT ? 32 : 16) / COUNT;  // of each matrix, that a lane has in flight
    constexpr int FLIGHT = FLIGHT_WORDS > GROUP_WORDS ? FLIGHT_WORDS / GROUP_WORDS : 1;
    const int g = lane_index() / 4, t = lane_index() % 4, warp = threadIdx.x / 32;
    const int width = PANEL * WARPS / split, blocks = (shape.outputs + width - 1) / width;  // of one tile
    const int index = blockIdx.x / blocks, first_output = blockIdx.x % blocks * width;
    const Tile tile = tiles ? tiles[index] : Tile{0, index * HEIGHT, min(all_slots - index * HEIGHT, HEIGHT)};
    if (tile.slots == 0) return;
    auto slot_at = [=](int place) { return tiles ? sorted_slots[tile.first + place] : tile.first + place; };

    const bfloat16 *rows[EIGHTS];  // Lanes past the tile's last slot repeat it.
#pragma unroll
    for (int e = 0; e < EIGHTS; e++)
        rows[e] = x + (int64)(slot_at(min(8 * e + g, tile.slots - 1)) / per_row) * shape.columns + 8 * t;

    const int panel_output = first_output + warp / split * PANEL;
    const int groups = panel_output < shape.outputs ? shape.groups() : 0;
    float sums[COUNT][EIGHTS][4] = {};
    for (int first = warp % split; first < groups; first += FLIGHT * split) {
        Group loaded[FLIGHT][COUNT];
#pragma unroll
        for (int i = 0; i < FLIGHT; i++) {
            if (first + i * split >= groups) break;
#pragma unroll
            for (int m = 0; m < COUNT; m++) {
                const char *weights = matrices[m].weights + tile.expert * expert_bytes;
                loaded[i][m].load(weights, shape, panel_output + 2 * g, first + i * split, t);
            }
        }
#pragma unroll
        for (int i = 0; i < FLIGHT; i++) {
            if (first + i * split >= groups) break;
#pragma unroll
            for (int m = 0; m < COUNT; m++)
                multiply_group(loaded[i][m], rows, (first + i * split) * GROUP_COLUMNS, tile.slots, sums[m]);
        }
    }

    __shared__ float shares[WARPS][COUNT][HEIGHT][PANEL];
#pragma unroll
    for (int m = 0; m < COUNT; m++)
#pragma unroll
        for (int i = 0; i < 4 * EIGHTS; i++)
            shares[warp][m][i / 4 * 8 + 2 * t + i % 2][2 * g + i / 2 % 2] = sums[m][i / 4][i % 4];
    __syncthreads();

    const int column = threadIdx.x % width, output = first_output + column;
    if (output >= shape.outputs) return;
#pragma unroll 1
    for (int place = threadIdx.x / width; place < tile.slots; place += 32 * WARPS / width) {
        float values[COUNT];
#pragma unroll
        for (int m = 0; m < COUNT; m++) {
            values[m] = matrices[m].bias ? matrices[m].bias[output] : 0.0f;
#pragma unroll 1
            for (int i = 0; i < split; i++) values[m] += shares[column / PANEL * split + i][m][place][column % PANEL];
        }
        const float value = COUNT == 1 ? values[0] : activate(values[0]) * values[COUNT - 1];
        const int64 at = (int64)slot_at(place) * shape.outputs + output;
        if (result == BFLOAT16) ((bfloat16 *)out)[at] = narrow(value);
        else ((float *)out)[at] = result == ADDED ? ((float *)out)[at] + value : value;
    }
}

#define MULTIPLY(name, HEIGHT, COUNT)                                                                              \
    extern "C" __global__ void __launch_bounds__(32 * WARPS, HEIGHT == SHORT ? 4 : 3) name(                        \
        int64 outputs, int64 inputs, int64 columns, int64 expert_bytes, int64 split, const bfloat16 *x,            \
        int64 slots, int64 per_row, const int *sorted_slots, const Tile *tiles, const char *first,                 \
        const float *first_bias, const char *second, const float *second_bias, void *out, int64 result             \
    ) {                                                                                                            \
        const Shape shape{(int)outputs, (int)inputs, (int)columns};                                                \
        const Matrix matrices[] = {{first, first_bias}, {second, second_bias}};                                    \
        multiply_tile<HEIGHT, COUNT>(                                                                              \
            shape, expert_bytes, split, x, slots, per_row, sorted_slots, tiles, matrices, out, result              \
        );                                                                                                         \
    }

MULTIPLY(multiply_short, SHORT, 1)
MULTIPLY(multiply_short_gated, SHORT, 2)
MULTIPLY(multiply_tall, TALL, 1)
MULTIPLY(multiply_tall_gated, TALL, 2)

// Each slot's inputs as its expert's columns take them. `experts` and `orders` may be null.
extern "C" __global__ void arrange(
    int64 inputs, int64 columns, const bfloat16 *x, int64 per_row, const int *experts, const int *orders,
    bfloat16 *out
) {
    fill_rows(out, columns, [=](int slot, int column) {
        const int input = orders ? orders[(experts ? experts[slot] : 0) * columns + column] : column;
        return input >= 0 && input < inputs ? x[slot / (int)per_row * inputs + input] : (bfloat16)0;
    });
}

#if BITS < 16

// The outputs from `first` to `end`, with each weight in its input's place. One warp for each group of each panel.
extern "C" __global__ void widen_band(
    int64 first, int64 end, int64 inputs, int64 columns, const char *matrix, const int *__restrict__ order,
    bfloat16 *__restrict__ out
) {
    const Shape shape{(int)end, (int)inputs, (int)columns};
    const int t = lane_index() % 4, index = warp_index() % shape.groups();
    const int output = first + warp_index() / shape.groups() * PANEL + lane_index() / 4 * 2;
    if (output >= end) return;
    Group group;
    group.load(matrix, shape, output, index, t);
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
        const int half = i / STEPS, column = index * GROUP_COLUMNS + i % STEPS * STEP + 8 * t;
        if (output + half >= end) break;
        float w[8];
        scaled(group, half, i % STEPS, w);
        bfloat16 *row = out + (output + half - first) * inputs;
        if (!order && inputs % 8 == 0) {
            const uint4 words{pack(w[0], w[1]), pack(w[2], w[3]), pack(w[4], w[5]), pack(w[6], w[7])};
            if (column < inputs) *(uint4 *)(row + column) = words;
            continue;
        }
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const unsigned input = order ? order[column + j] : column + j;  // -1 wraps around
            if (input < (unsigned)inputs) row[input] = narrow(w[j]);
        }
    }
}

// One thread block for each id.
extern "C" __global__ void embed(
    int64 outputs, int64 inputs, int64 columns, const char *table, const int *ids, int64 scale, float *__restrict__ out
) {
    const Shape shape{(int)outputs, (int)inputs, (int)columns};
    const int id = ids[blockIdx.x], t = threadIdx.x % 4;
    const bool is_inside = id >= 0 && id < outputs;
    for (int index = threadIdx.x / 4; index < shape.groups(); index += 8 * WARPS) {
        Group group;
        group.load(table, shape, is_inside ? id / 2 * 2 : 0, index, t);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            float w[8];
            scaled(group, id & 1, step, w);
#pragma unroll
            for (int j = 0; j < 8; j++) {
                const int input = index * GROUP_COLUMNS + step * STEP + 8 * t + j;
                if (input < inputs) out[blockIdx.x * inputs + input] = is_inside ? w[j] * float_argument(scale) : 0.0f;
            }
        }
    }
}

#endif
