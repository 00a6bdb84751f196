// How a lane reads a matrix of BITS bits a weight: bfloat16 rows, or the layout of worker/ops/quantized.py.
//
// A step is 32 columns. Of each step of a group, a lane takes the 8 columns from 8t on, for two neighbouring outputs.
// `load` only starts the reads, so that several groups can be in flight.

constexpr int STEP = 32;
constexpr int STEPS = GROUP_COLUMNS / STEP;

struct Shape {
    int outputs, inputs, columns;
    __device__ int groups() const { return columns / GROUP_COLUMNS; }
};

#if BITS == 16

struct Group {
    uint4 words[2];

    // `output` is even. One past the matrix's end repeats the last.
    __device__ void load(const char *matrix, Shape shape, int output, int group, int t) {
        const int input = group * STEP + 8 * t;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto row = (const bfloat16 *)matrix + (int64)min(output + half, shape.outputs - 1) * shape.inputs;
            auto one = [=](int i) { return input + i < shape.inputs ? (unsigned)row[input + i] : 0u; };
            auto two = [=](int i) { return one(i) | one(i + 1) << 16; };
            words[half] = RAGGED ? uint4{two(0), two(2), two(4), two(6)} : load_once(row + input);
        }
    }
    __device__ uint4 unscaled(int half, int) const { return words[half]; }
    __device__ float scale(int) const { return 1.0f; }
};

#else

struct Group {
    static constexpr int LANE_LINES = BITS / 4, LINES = STEPS * 4 * LANE_LINES;
    uint2 header, words[STEPS][LANE_LINES];

    // `output` is even.
    __device__ void load(const char *matrix, Shape shape, int output, int group, int t) {
        const int64 first_line = ((int64)(output / PANEL) * shape.groups() + group) * (1 + LINES);
        const unsigned *own = (const unsigned *)matrix + first_line * PANEL + output % PANEL;
        header = load_two_once(own);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int i = 0; i < LANE_LINES; i++)
                words[step][i] = load_two_once(own + (1 + (4 * step + t) * LANE_LINES + i) * PANEL);
    }

    // The codes less their zero, as bfloat16. They are exact, as the differences have at most 8 significant bits.
    __device__ uint4 unscaled(int half, int step) const {
        const unsigned zero = pick(header, half) & 0xffu;
        unsigned pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
#if BITS == 8
            // A byte put into the lowest bits of the float 2^23 adds itself to it.
            constexpr unsigned BASE = 0x4b000000u;
            auto difference = [=](int byte) {
                const unsigned code = __byte_perm(pick(words[step][i / 2], half), BASE, 0x7440 + byte);
                return __float_as_uint(__uint_as_float(code) - __uint_as_float(BASE | zero));
            };
            pairs[i] = __byte_perm(difference(2 * (i % 2)), difference(2 * (i % 2) + 1), 0x7632);
#else
            // Likewise four bits put into the bfloat16 128. The swap of bytes puts neighbours 16 bits apart.
            constexpr unsigned BASES = 0x43004300u;
            const unsigned codes = __byte_perm(pick(words[step][0], half), 0, 0x3120) >> (8 * (i % 2) + 4 * (i / 2));
            const unsigned zeros = pack(zero * 0.0625f, zero * 0.0625f);
            pairs[i] = subtract_pairs(subtract_pairs((codes & 0x000f000fu) | BASES, BASES), zeros);
#endif
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }

    __device__ float scale(int half) const { return __uint_as_float(pick(header, half) & ~0xffu); }
    __device__ static unsigned pick(uint2 both, int half) { return half ? both.y : both.x; }
};

#endif

// The 8 weights of one output and step.
__device__ inline void scaled(const Group &group, int half, int step, float (&weights)[8]) {
    const uint4 words = group.unscaled(half, step);
    const unsigned pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 8; i++) weights[i] = widen(pairs[i / 2] >> 16 * (i % 2)) * group.scale(half);
}
