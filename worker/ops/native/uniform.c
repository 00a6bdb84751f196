/* A draw's random numbers: eight bytes of BLAKE2b (RFC 7693) over its key, as in ../../sampler.py. */
#include "kernels.h"

static const uint64_t initial[8] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179,
};

/* Which word of the message each of a round's sixteen additions takes, the first in the highest digit. */
static const uint64_t schedules[10] = {
    0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8, 0x905724afe1bc683d,
    0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0,
};

static uint64_t rotate(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }

double uniform(const struct draw *draw, uint32_t attempt) {
    enum { DIGEST_BYTES = 8, MESSAGE_BYTES = 24 };
    const uint64_t message[16] = {draw->seed, draw->choice, (uint64_t)attempt << 32 | draw->position};
    uint64_t v[16];
    for (int i = 0; i < 16; i++) v[i] = initial[i % 8];
    uint64_t first = v[0] ^= 0x01010000 | DIGEST_BYTES;
    v[12] ^= MESSAGE_BYTES;
    v[14] = ~v[14]; /* This is the last block. */
    for (int round = 0; round < 12; round++)
        for (int step = 0; step < 16; step++) {
            /* Two steps for each column of the four-by-four state, then two for each diagonal. */
            int column = step / 2 % 4, slant = step / 8, is_second = step % 2;
            uint64_t *a = v + column, *b = v + 4 + (column + slant) % 4;
            uint64_t *c = v + 8 + (column + 2 * slant) % 4, *d = v + 12 + (column + 3 * slant) % 4;
            *a += *b + message[schedules[round % 10] >> (60 - 4 * step) & 15];
            *d = rotate(*d ^ *a, is_second ? 16 : 32);
            *c += *d;
            *b = rotate(*b ^ *c, is_second ? 63 : 24);
        }
    return ((first ^ v[0] ^ v[8]) >> 11) * 0x1p-53;
}
