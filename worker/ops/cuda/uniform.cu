// A draw's random numbers: eight bytes of BLAKE2b (RFC 7693) over its key, as in worker/sampler.py.

typedef unsigned long long uint64;

// As DRAW and EDIT in worker/draws.py.
struct Draw {
    uint64 seed;
    unsigned choice, position;
    double top_p, repetition_penalty, presence_penalty, frequency_penalty;
    float coldness, min_p;
    int top_k, alternatives, given, mask, first_edit, edits;
};
struct Edit {
    int token;
    float bias;
    int is_repeat, count;
};
static_assert(sizeof(Draw) == DRAW_BYTES && sizeof(Edit) == EDIT_BYTES, "these must match worker/draws.py");

__device__ inline uint64 rotate(uint64 word, int bits) { return word >> bits | word << (64 - bits); }

// In [0, 1). A round's steps are unrolled, so that the state stays in registers.
__device__ inline double uniform(const Draw &draw, unsigned attempt) {
    constexpr int DIGEST_BYTES = 8, MESSAGE_BYTES = 24;
    const uint64 initial[8] = {
        0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
        0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179,
    };
    // Which word of the message each of a round's sixteen additions takes, the first in the highest digit.
    static const uint64 schedules[10] = {
        0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8, 0x905724afe1bc683d,
        0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0,
    };
    const uint64 seed = draw.seed, choice = draw.choice, place = (uint64)attempt << 32 | draw.position;
    uint64 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = initial[i % 8];
    const uint64 first = v[0] ^= 0x01010000 | DIGEST_BYTES;
    v[12] ^= MESSAGE_BYTES;
    v[14] = ~v[14];  // This is the last block.
#pragma unroll 1
    for (int round = 0; round < 12; round++) {
        const uint64 schedule = schedules[round % 10];
#pragma unroll
        for (int step = 0; step < 16; step++) {
            // Two steps for each column of the four-by-four state, then two for each diagonal.
            const int column = step / 2 % 4, slant = step / 8, word = schedule >> (60 - 4 * step) & 15;
            uint64 &a = v[column], &b = v[4 + (column + slant) % 4];
            uint64 &c = v[8 + (column + 2 * slant) % 4], &d = v[12 + (column + 3 * slant) % 4];
            a += b + (word == 0 ? seed : word == 1 ? choice : word == 2 ? place : 0);
            d = rotate(d ^ a, step % 2 ? 16 : 32);
            c += d;
            b = rotate(b ^ c, step % 2 ? 63 : 24);
        }
    }
    return (double)((first ^ v[0] ^ v[8]) >> 11) / (double)(1ull << 53);
}
