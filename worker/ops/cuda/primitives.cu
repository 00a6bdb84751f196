// The instructions that the kernels need beyond plain CUDA C++. Compute capability 8.0 has them all.

// Two floats as bfloat16, `low` at the lower address.
__device__ inline unsigned pack(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// `a - b`, for two pairs of bfloat16. Before compute capability 9.0, only the fused multiply-add takes those.
__device__ inline unsigned subtract_pairs(unsigned a, unsigned b) {
    unsigned difference;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(0xbf80bf80u), "r"(a));
    return difference;
}

// Sixteen bytes that are read only once, and so should push nothing out of the L1 cache.
__device__ inline uint4 load_once(const void *address) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address));
    return words;
}

// Likewise eight.
__device__ inline uint2 load_two_once(const void *address) {
    uint2 words;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "l"(address));
    return words;
}

// The whole warp adds A [16, 16] times B [16, 8] to C [16, 8]. With g = lane / 4 and t = lane % 4, a lane holds:
//   a[0] = A[g, 2t..2t+1]   a[1] = A[g + 8, 2t..2t+1]   a[2] = A[g, 2t+8..2t+9]   a[3] = A[g + 8, 2t+8..2t+9]
//   b0 = B[2t..2t+1, g]     b1 = B[2t+8..2t+9, g]
//   c[0], c[1] = C[g, 2t..2t+1]     c[2], c[3] = C[g + 8, 2t..2t+1]
__device__ inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
