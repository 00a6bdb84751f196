// Finds tokens by their rank, with no sort. A whole thread block calls each function that has a barrier, and all its
// threads get the same result. Atomic sums are of integers, so no result depends on the order of the threads.

constexpr int THREADS = 32 * WARPS;
constexpr int BATCH = 8;
constexpr int TOKEN_BITS = 24, LAST_TOKEN = (1 << TOKEN_BITS) - 1;
constexpr unsigned SIGN = 0x80000000u, INFINITE_BITS = 0x7f800000u;

// A key is larger for a higher score, and among equal scores for a lower token. NaN counts as infinity.
__device__ inline uint64 key_of(float score, int token) {
    const unsigned bits = __float_as_uint(score), size = bits & ~SIGN;
    const unsigned order = size > INFINITE_BITS ? SIGN + INFINITE_BITS : bits & SIGN ? SIGN - size : SIGN + size;
    return (uint64)order << TOKEN_BITS | (LAST_TOKEN - token);
}

__device__ inline int token_of(uint64 key) { return LAST_TOKEN - (int)(key & LAST_TOKEN); }

__device__ inline float score_of(uint64 key) {
    const unsigned order = key >> TOKEN_BITS;
    return __uint_as_float(order < SIGN ? SIGN | (SIGN - order) : order - SIGN);
}

__device__ inline bool is_finite(float value) { return (__float_as_uint(value) & ~SIGN) < INFINITE_BITS; }

// `visit(i, load(i))` for `first`, `first + stride` and so on. It loads a batch at a time, so that the loads overlap.
template <typename Load, typename Visit>
__device__ inline void for_each(int first, int end, int stride, Load load, Visit visit) {
    for (; first < end; first += BATCH * stride) {
        float values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) values[i] = load(min(first + i * stride, end - 1));
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * stride < end) visit(first + i * stride, values[i]);
    }
}

template <typename Value, typename Join> __device__ inline Value over_warp(Value value, Join join) {
    for (int distance = 16; distance; distance /= 2) value = join(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
}

// Joining 0 must change nothing.
template <typename Join> __device__ inline uint64 over_block(uint64 value, Join join) {
    __shared__ uint64 of_warps[WARPS];
    value = over_warp(value, join);
    __syncthreads();
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return over_warp(lane_index() < WARPS ? of_warps[lane_index()] : 0, join);
}

__device__ inline uint64 block_sum(uint64 value) {
    return over_block(value, [](uint64 a, uint64 b) { return a + b; });
}

__device__ inline uint64 block_max(uint64 value) {
    return over_block(value, [](uint64 a, uint64 b) { return a > b ? a : b; });
}

// A card adds only 32 bits at once in shared memory. It would loop over a wider sum until no other thread cut in.
struct Tally {
    unsigned low, high;

    __device__ uint64 value() const { return (uint64)high << 32 | low; }

    __device__ void add(uint64 amount) {
        const uint64 carry = (atomicAdd(&low, (unsigned)amount) + amount) >> 32;
        if (carry) atomicAdd(&high, (unsigned)carry);
    }
};

// Of the keys `key(0)` to `key(count - 1)`, taken from the largest down, the one at which the running sum of
// `measure(key)` passes `target`. The whole sum must pass it. Each round finds one more byte of that key.
template <typename Key, typename Measure>
__device__ inline uint64 descend(int count, uint64 target, Key key, Measure measure) {
    constexpr int BYTES = 256, OWN = BYTES / 32;
    __shared__ Tally tallies[BYTES];
    __shared__ uint64 found_so_far, left;
    uint64 found = 0;
#pragma unroll 1
    for (int shift = 32 + TOKEN_BITS - 8; shift >= 0; shift -= 8) {
        for (int i = threadIdx.x; i < BYTES; i += THREADS) tallies[i] = {};
        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x; i < count; i += THREADS) {
            const uint64 own = key(i);
            if (own >> shift >> 8 == found) tallies[own >> shift & 255].add(measure(own));
        }
        __syncthreads();
        if (threadIdx.x < 32) {
            uint64 sum = 0, above = 0;
            for (int i = 0; i < OWN; i++) sum += tallies[OWN * threadIdx.x + i].value();
            for (int distance = 1; distance < 32; distance *= 2) {
                const uint64 other = __shfl_xor_sync(WHOLE_WARP, sum, distance);
                above += threadIdx.x & distance ? 0 : other;
                sum += other;
            }
            for (int i = OWN - 1; i >= 0; i--) {
                const int byte = OWN * threadIdx.x + i;
                const uint64 through = above + tallies[byte].value();
                if (above <= target && target < through) found_so_far = found << 8 | byte, left = target - above;
                above = through;
            }
        }
        __syncthreads();
        found = found_so_far, target = left;
    }
    return found;
}

// The largest has rank 0.
template <typename Key> __device__ inline uint64 key_at_rank(int count, int rank, Key key) {
    return descend(count, rank, key, [](uint64) { return 1; });
}

// Some tokens, in no fixed order.
struct Shortlist {
    const float *scores;
    const int *tokens;
    int count;

    __device__ uint64 operator()(int i) const { return key_of(scores[tokens[i]], tokens[i]); }
};

// It has at least the `wanted` tokens that rank highest, and if those are few, seldom many more: no key is wanted that
// so many threads can beat. `own_best` is the largest key of this thread's tokens, which are every THREADS-th.
__device__ inline Shortlist shortlist(const float *scores, int vocabulary, int wanted, uint64 own_best, int *tokens) {
    __shared__ int count;
    const uint64 least = wanted <= THREADS ? key_at_rank(THREADS, wanted - 1, [=](int) { return own_best; }) : 0;
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    if (own_best >= least)
        for_each(threadIdx.x, vocabulary, THREADS, [=](int i) { return scores[i]; }, [&](int token, float score) {
            if (key_of(score, token) >= least) tokens[atomicAdd(&count, 1)] = token;
        });
    __syncthreads();
    return {scores, tokens, count};
}
