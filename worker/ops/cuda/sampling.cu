// Chooses a token for each row of logits, as worker/draws.py describes. worker/sampler.py is the oracle.
// One thread block takes a whole row, so every branch on a draw is the same for all its threads.

constexpr int NONE = -1, FAILED = -1;
constexpr float LARGEST = 3.402823466e38f;

// Where a step's draws are. This has a fixed address, so a graph's launch serves any draws. See sampling.py.
struct Request {
    int64 rows, top_width, mask_bytes;
    const Draw *draws;
    const Edit *edits;
    const unsigned char *masks;
};

// The weights of a draw, of which the highest is 1. Those below `least` count as 0.
struct Lottery {
    float highest, coldness, least;

    __device__ float weight(float score) const {
        const float weight = expf((score - highest) * coldness);
        return weight >= least ? weight : 0.0f;
    }
};

// Draws with the weights in the order of their tokens.
struct TokenOrder {
    const float *scores;
    int vocabulary;
    double *bounds;  // shared: the running sum at the end of each warp's part

    __device__ double sum_parts(Lottery lottery, int first, int count) const {
        const int size = (count + WARPS - 1) / WARPS, start = first + threadIdx.x / 32 * size;
        float own = 0.0f;
        for_each(
            start + lane_index(), min(start + size, first + count), 32, [&](int i) { return scores[i]; },
            [&](int, float score) { own += lottery.weight(score); }
        );
        const double sum = over_warp((double)own, [](double a, double b) { return a + b; });
        __syncthreads();
        if (lane_index() == 0) bounds[threadIdx.x / 32] = sum;
        __syncthreads();
        if (threadIdx.x == 0)
            for (int part = 1; part < WARPS; part++) bounds[part] += bounds[part - 1];
        __syncthreads();
        return bounds[WARPS - 1];
    }

    __device__ double total(Lottery lottery) const { return sum_parts(lottery, 0, vocabulary); }

    // It follows `total`, and divides the part that holds the target until one token is left. Rounding never picks a
    // part whose weight is 0.
    __device__ int invert(Lottery lottery, double total, double quantile) const {
        double target = quantile * total;
        for (int first = 0, count = vocabulary;; total = sum_parts(lottery, first, count)) {
            const int size = (count + WARPS - 1) / WARPS;
            auto is_beyond = [&](int part) { return bounds[part - 1] > target || bounds[part - 1] >= total; };
            const int part = last_at_most(0, WARPS, is_beyond);
            if (part) target -= bounds[part - 1];
            first += part * size, count = min(size, count - part * size);
            if (count <= 1) return first;
        }
    }
};

// Draws from the keys down to `last_kept`, with the heaviest first. Weights are integers, so their sums are exact.
struct RankOrder {
    Shortlist keys;
    uint64 last_kept;

    __device__ uint64 measure(Lottery lottery, uint64 key) const {
        return key >= last_kept ? (uint64)(lottery.weight(score_of(key)) * (float)(1ull << (63 - TOKEN_BITS))) : 0;
    }

    __device__ double total(Lottery lottery) const {
        uint64 own = 0;
#pragma unroll 1
        for (int i = threadIdx.x; i < keys.count; i += THREADS) own += measure(lottery, keys(i));
        return (double)block_sum(own);
    }

    __device__ int invert(Lottery lottery, double total, double quantile) const {
        const uint64 target = (uint64)(fmin(quantile, 1 - 1e-15) * total);  // The total may have been rounded up.
        return token_of(descend(keys.count, target, keys, [&](uint64 key) { return measure(lottery, key); }));
    }
};

__device__ __noinline__ double shared_uniform(const Draw &draw, unsigned attempt) {
    __shared__ double value;
    __syncthreads();
    if (threadIdx.x == 0) value = uniform(draw, attempt);
    __syncthreads();
    return value;
}

// As `_draw` in the oracle, which explains the attempts.
template <typename Order>
__device__ inline int draw_token(const Draw &draw, const float *scores, float highest, Order order) {
    Lottery lottery = {highest, draw.coldness, draw.min_p};
    double enough = 0;
    for (int attempt = 0, token = FAILED;; attempt++) {
        const double total = order.total(lottery);
        if (total < enough || total == 0) return token;
        if (attempt == 0) enough = draw.top_p * total;
        token = order.invert(lottery, total, shared_uniform(draw, attempt));
        const float weight = lottery.weight(scores[token]);
        if (draw.top_p == 1 || weight == 1) return token;
        lottery.least = __uint_as_float(__float_as_uint(weight) + 1);
    }
}

// Sets this thread's scores, and returns the largest of their keys.
template <typename Score> __device__ inline uint64 set_scores(float *scores, int vocabulary, Score score) {
    uint64 best = 0;
    for_each(threadIdx.x, vocabulary, THREADS, score, [&](int token, float value) {
        const uint64 key = key_of(scores[token] = value, token);
        best = key > best ? key : best;
    });
    return best;
}

__device__ inline void apply_edits(float *scores, const Draw &draw, const Edit *edits) {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < draw.edits; i += THREADS) {
        const Edit edit = edits[i];
        float score = scores[edit.token] + edit.bias;
        if (edit.is_repeat && draw.repetition_penalty != 1) {
            const double moved = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
            score = fmin(fmax(moved, -(double)LARGEST), (double)LARGEST);
        }
        if (edit.count) score -= draw.presence_penalty + draw.frequency_penalty * edit.count;
        scores[edit.token] = score;
    }
    __syncthreads();
}

// One row's work. `scores` and `tokens` are the block's own, with room for the vocabulary.
struct Row {
    const Request &request;
    const Draw &draw;
    int vocabulary;
    float *scores;
    int *tokens;
    double *bounds;

    __device__ int choose(uint64 own_best, uint64 best) const {
        if (draw.edits || draw.mask != NONE) {
            apply_edits(scores, draw, request.edits + draw.first_edit);
            const unsigned char *mask = draw.mask == NONE ? nullptr : request.masks + draw.mask * request.mask_bytes;
            own_best = set_scores(scores, vocabulary, [&](int i) {
                return !mask || mask[i / 8] >> i % 8 & 1 ? scores[i] : __uint_as_float(SIGN | INFINITE_BITS);
            });
            best = block_max(own_best);
        }
        const float highest = score_of(best);
        if (!is_finite(highest)) return FAILED;
        if (draw.coldness == 0) return token_of(best);
        if (draw.top_k <= 0 || draw.top_k >= vocabulary)
            return draw_token(draw, scores, highest, TokenOrder{scores, vocabulary, bounds});
        const Shortlist keys = shortlist(scores, vocabulary, draw.top_k, own_best, tokens);
        const uint64 last_kept = key_at_rank(keys.count, draw.top_k - 1, keys);
        return draw_token(draw, scores, highest, RankOrder{keys, last_kept});
    }

    __device__ int sample(const bfloat16 *logits, float *logprob, int *top_ids, float *top_logprobs) const {
        const uint64 own_best = set_scores(scores, vocabulary, [=](int i) { return widen(logits[i]); });
        const uint64 best = block_max(own_best);
        const float highest = score_of(best);
        if (!is_finite(highest)) return FAILED;

        float log_total = 0.0f;
        auto log_probability = [&](int token) { return fmaxf(widen(logits[token]) - highest - log_total, -LARGEST); };
        if (draw.alternatives != NONE)
            log_total = logf((float)TokenOrder{scores, vocabulary, bounds}.total({highest, 1.0f, 0.0f}));
        if (draw.alternatives > 0) {
            const int wanted = min(draw.alternatives, vocabulary);
            const Shortlist keys = shortlist(scores, vocabulary, wanted, own_best, tokens);
#pragma unroll 1
            for (int i = threadIdx.x; i < keys.count; i += THREADS) {
                const uint64 key = keys(i);
                int rank = 0;
                for (int other = 0; other < keys.count && rank < wanted; other++) rank += keys(other) > key;
                if (rank < wanted) top_ids[rank] = token_of(key), top_logprobs[rank] = log_probability(token_of(key));
            }
        }
        const int token = draw.given == NONE ? choose(own_best, best) : draw.given;
        if (threadIdx.x == 0 && token != FAILED && draw.alternatives != NONE) *logprob = log_probability(token);
        return token;
    }
};

// The blocks take the request's rows in turn. The rest of the `most_rows` ids become 0, for the sum over the ranks.
// `report` takes the log-probabilities, then the alternatives' ids, then their log-probabilities.
extern "C" __global__ void __launch_bounds__(THREADS) sample(
    const Request *request, const bfloat16 *logits, int64 vocabulary, float *workspace, int64 most_rows, int *ids,
    float *report
) {
    __shared__ double bounds[WARPS];
    const int rows = request->rows, width = request->top_width;
    for (int row = rows + thread_index(); row < most_rows; row += gridDim.x * THREADS) ids[row] = 0;
    float *scores = workspace + 2 * vocabulary * blockIdx.x;
#pragma unroll 1
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        const Row work = {*request, request->draws[row], (int)vocabulary, scores, (int *)(scores + vocabulary), bounds};
        float *top = report + rows + row * width;
        const int token = work.sample(logits + row * vocabulary, report + row, (int *)top, top + rows * width);
        if (threadIdx.x == 0) ids[row] = token;
        __syncthreads();
    }
}

// `tokens` count from `first_token`. Before that, `-1 - row` stood for what the last step drew for that row.
extern "C" __global__ void fill_in(int *tokens, int64 count, int64 first_token, const int *ids) {
    const int64 i = thread_index();
    if (i < count && tokens[i] + first_token < 0) tokens[i] = max(ids[-1 - tokens[i] - first_token], 0) - first_token;
}
