// Stands in for worker/ops/cuda/primitives.cu and for CUDA itself, so that g++ can run the kernels' own source.
//
// The 32 lanes of a warp are fibers that take turns. Lanes meet at each shuffle and matrix product, and if they do not
// all come to the same kind of meeting, which on a card is undefined, the process aborts. A block's warps run one after
// another, each up to its next barrier.

#include <setjmp.h>
#include <stdio.h>
#include <ucontext.h>
#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __noinline__

// The builtins spare <cmath>, which would double the time to compile.
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define fmaxf __builtin_fmaxf
#define fmax __builtin_fmax
#define fmin __builtin_fmin
#define logf __builtin_logf

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct dim3 { unsigned x, y, z; };
static dim3 threadIdx, blockIdx, gridDim;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int atomicAdd(int *total, int value) { return (*total += value) - value; }  // Only one lane runs at a time.
inline unsigned atomicAdd(unsigned *total, unsigned value) { return (*total += value) - value; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float rsqrtf(float value) { return 1 / __builtin_sqrtf(value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}

namespace warp {
enum Kind { START, BARRIER, SHUFFLE, PRODUCT };
struct Offer { Kind kind; unsigned words[6]; };

constexpr int THREADS = 32 * WARPS;
static jmp_buf threads[THREADS], host;
static Offer offers[2][THREADS];  // A lane is at most one meeting ahead of another.
static int meetings[THREADS], lane;
static unsigned first_thread;
static Kind stopped_at;  // why the last warp came back to the host
static void (*kernel)();

inline void pass_to(jmp_buf from, jmp_buf to) {
    threadIdx.x = first_thread + lane;
    if (!_setjmp(from)) _longjmp(to, 1);
}

inline const Offer *meet(Offer offer) {
    const int self = lane;
    Offer *all = offers[meetings[first_thread + self]++ % 2] + first_thread;
    all[self] = offer;
    if (all[0].kind != offer.kind) fputs("the lanes of a warp diverged\n", stderr), __builtin_abort();
    lane = (self + 1) % 32;
    stopped_at = offer.kind;
    pass_to(threads[first_thread + self], offer.kind <= BARRIER && self == 31 ? host : threads[first_thread + lane]);
    return all;
}

static void run_lane() {
    if (!_setjmp(threads[lane])) _longjmp(host, 1);
    for (;;) kernel(), meet({START});
}

// Only a lane's first entry uses ucontext, whose switches are system calls.
static const bool started = [] {
    static char stacks[THREADS][1 << 16];
    for (lane = 0; lane < THREADS; lane++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
        makecontext(&context, run_lane, 0);
        if (!_setjmp(host)) setcontext(&context);
    }
    lane = 0;
    return true;
}();

inline void run_block() {
    int waiting;
    do {
        waiting = 0;
        for (first_thread = 0; first_thread < THREADS; first_thread += 32)
            pass_to(host, threads[first_thread]), waiting += stopped_at == BARRIER;
        if (waiting % WARPS) fputs("only some warps came to a barrier\n", stderr), __builtin_abort();
    } while (waiting);
}

template <typename... Parameters, size_t... I>
void launch(void (*function)(Parameters...), dim3 grid, const long long *arguments, std::index_sequence<I...>) {
    static_assert(((sizeof(Parameters) == 8) && ...), "the host passes every argument as 64 bits");
    static void (*current)(Parameters...);
    static const long long *values;
    current = function, values = arguments;
    kernel = [] { current((Parameters)values[I]...); };
    gridDim = grid;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
}

template <typename... Parameters>
bool launch(void (*function)(Parameters...), dim3 grid, const long long *arguments, size_t count) {
    if (count == sizeof...(Parameters)) launch(function, grid, arguments, std::index_sequence_for<Parameters...>());
    return count == sizeof...(Parameters);
}
}  // namespace warp

#define EXPORT(name)                                                                                               \
    extern "C" bool launch_##name(unsigned x, unsigned y, unsigned z, const long long *arguments, unsigned count) { \
        return warp::launch(name, {x, y, z}, arguments, (size_t)count);                                            \
    }

template <typename Value> inline Value __shfl_xor_sync(unsigned, Value value, int distance) {
    warp::Offer offer = {warp::SHUFFLE};
    __builtin_memcpy(offer.words, &value, sizeof value);
    const warp::Offer *all = warp::meet(offer);
    __builtin_memcpy(&value, all[warp::lane ^ distance].words, sizeof value);
    return value;
}

inline void __syncthreads() { warp::meet({warp::BARRIER}); }

inline uint4 load_once(const void *address) {
    if ((size_t)address % 16) fputs("a load is not aligned\n", stderr), __builtin_abort();
    return *(const uint4 *)address;
}

inline uint2 load_two_once(const void *address) {
    if ((size_t)address % 8) fputs("a load is not aligned\n", stderr), __builtin_abort();
    return *(const uint2 *)address;
}

inline unsigned pack(float low, float high) {
    auto to_nearest_even = [](float value) {
        const unsigned bits = __builtin_bit_cast(unsigned, value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return to_nearest_even(low) | to_nearest_even(high) << 16;
}

inline unsigned subtract_pairs(unsigned a, unsigned b) {
    const float low = __uint_as_float(a << 16) - __uint_as_float(b << 16);
    return pack(low, __uint_as_float(a & 0xffff0000u) - __uint_as_float(b & 0xffff0000u));
}

// mma.m16n8k16 for bfloat16, with the fragments that the PTX manual gives for it.
__attribute__((noinline)) void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const warp::Offer *all = warp::meet({warp::PRODUCT, {a[0], a[1], a[2], a[3], b0, b1}});
    auto element = [](unsigned word, int k) { return __uint_as_float(k % 2 ? word & 0xffff0000u : word << 16); };
    for (unsigned i = 0; i < 4; i++) {
        const unsigned row = warp::lane / 4 + 8 * (i / 2), column = 2 * (warp::lane % 4) + i % 2;
        float sum = c[i];
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++)
            sum += element(all[4 * (row % 8) + k % 8 / 2].words[row / 8 + 2 * (k / 8)], k) *
                   element(all[4 * column + k % 8 / 2].words[4 + k / 8], k);
        c[i] = sum;
    }
}
