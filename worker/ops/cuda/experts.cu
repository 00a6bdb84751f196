// All of a mixture of experts but its matmuls: the routing, in float32, and the final sum. See `Experts` in
// worker/ops/interface.py. A row's slots are neighbours, in the order of their experts.

// The grid is tiles of rows by tiles of experts. The norm's scale is known only at the end, and multiplies the logits.
extern "C" __global__ void router_logits(
    int64 rows, int64 count, int64 width, const float *__restrict__ x, const float *__restrict__ norm,
    const float *__restrict__ router, float *__restrict__ logits
) {
    constexpr int SIDE = ROUTER_TILE;
    const int first_row = blockIdx.x * SIDE, first_expert = blockIdx.y * SIDE;
    float sums[SIDE][SIDE + 1] = {};  // A row's last is its sum of squares.
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += 32 * WARPS) {
        float weights[SIDE];
#pragma unroll
        for (int e = 0; e < SIDE; e++) weights[e] = norm[i] * router[min(first_expert + e, (int)count - 1) * width + i];
#pragma unroll
        for (int r = 0; r < SIDE; r++) {
            const float value = x[min(first_row + r, (int)rows - 1) * width + i];
#pragma unroll
            for (int e = 0; e < SIDE; e++) sums[r][e] += value * weights[e];
            sums[r][SIDE] += value * value;
        }
    }

    __shared__ float shares[WARPS][SIDE][SIDE + 1];
#pragma unroll
    for (int r = 0; r < SIDE; r++)
#pragma unroll
        for (int e = 0; e <= SIDE; e++) {
            const float sum = warp_sum(sums[r][e]);
            if (lane_index() == 0) shares[threadIdx.x / 32][r][e] = sum;
        }
    __syncthreads();

    const int r = threadIdx.x / SIDE, e = threadIdx.x % SIDE;
    if (r >= SIDE || first_row + r >= rows || first_expert + e >= count) return;
    float logit = 0.0f, squares = 0.0f;
    for (int warp = 0; warp < WARPS; warp++) logit += shares[warp][r][e], squares += shares[warp][r][SIDE];
    logits[(first_row + r) * count + first_expert + e] = logit * rsqrtf(squares / width + NORM_EPSILON);
}

// The first expert that is wanted. Each lane asks about its own: every 32nd.
template <typename Wanted> __device__ inline int first_expert(int count, Wanted wanted) {
    int own = lane_index();
    while (own < count && !wanted(own)) own += 32;
    return (int)-warp_max(-(float)own);
}

// One warp for each row. It gives each slot its expert, and its share of the sum. `choice_bias` may be null.
extern "C" __global__ void choose_experts(
    int64 rows, int64 count, int64 chosen, const float *__restrict__ logits, const float *__restrict__ choice_bias,
    int64 divides, int64 least_sum, int *__restrict__ experts, float *__restrict__ shares
) {
    constexpr float TAKEN = 2 * LOWEST;
    const int row = warp_index(), lane = lane_index();
    if (row >= rows) return;
    logits += row * count;
    float highest = LOWEST, total = 0.0f;
    for (int e = lane; e < count; e += 32) highest = fmaxf(highest, logits[e]);
    highest = warp_max(highest);
    for (int e = lane; e < count; e += 32) total += expf(logits[e] - highest);
    total = warp_sum(total);
    auto weight = [=](int e) { return expf(logits[e] - highest) / total; };

    // No lane reads another's scores. `fmaxf` turns NaN into a number, so any row takes `chosen` different experts.
    __shared__ float all_scores[WARPS][MOST_EXPERTS];
    float *scores = all_scores[threadIdx.x / 32], sum = 0.0f;
    for (int e = lane; e < count; e += 32) scores[e] = fmaxf(weight(e) + (choice_bias ? choice_bias[e] : 0.0f), LOWEST);
    for (int turn = 0; turn < chosen; turn++) {
        float best = LOWEST;
        for (int e = lane; e < count; e += 32) best = fmaxf(best, scores[e]);
        best = warp_max(best);
        const int expert = first_expert(count, [=](int e) { return scores[e] == best; });
        if (expert % 32 == lane) scores[expert] = TAKEN;
        sum += weight(expert);
    }

    const float divisor = divides ? fmaxf(sum, float_argument(least_sum)) : 1.0f;
    for (int turn = 0, expert = -1; turn < chosen; turn++) {
        expert = first_expert(count, [=](int e) { return e > expert && scores[e] == TAKEN; });
        if (lane == 0) experts[row * chosen + turn] = expert, shares[row * chosen + turn] = weight(expert) / divisor;
    }
}

// A counting sort by one thread block. It fills all the tiles, of which the last may be empty. The order of one
// expert's slots is left to chance, and no slot's product depends on it.
extern "C" __global__ void sort_slots(
    int64 slots, int64 count, int64 height, int64 tile_count, const int *__restrict__ experts,
    int *__restrict__ sorted_slots, Tile *tiles
) {
    constexpr int THREADS = 32 * WARPS;
    __shared__ int sizes[MOST_EXPERTS], tile_counts[MOST_EXPERTS], next[MOST_EXPERTS];
    for (int e = threadIdx.x; e < count; e += THREADS) sizes[e] = 0;
    for (int i = threadIdx.x; i < tile_count; i += THREADS) tiles[i] = {};
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) atomicAdd(&sizes[experts[slot]], 1);
    __syncthreads();
    for (int e = threadIdx.x; e < count; e += THREADS) tile_counts[e] = (sizes[e] + (int)height - 1) / (int)height;
    __syncthreads();
    for (int e = threadIdx.x; e < count; e += THREADS) {
        int first = 0, tile = 0;
        for (int earlier = 0; earlier < e; earlier++) first += sizes[earlier], tile += tile_counts[earlier];
        next[e] = first;
        for (int done = 0; done < sizes[e]; done += height)
            tiles[tile++] = {e, first + done, min(sizes[e] - done, (int)height)};
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) sorted_slots[atomicAdd(&next[experts[slot]], 1)] = slot;
}

// `target` becomes the weighted sum of its rows' products, plus itself if `add`.
extern "C" __global__ void sum_experts(
    int64 width, int64 chosen, const bfloat16 *__restrict__ products, const float *__restrict__ shares, float *target,
    int64 add
) {
    fill_rows(target, width, [=](int row, int column) {
        float sum = 0.0f;
        for (int64 slot = row * chosen; slot < (row + 1) * chosen; slot++)
            sum += shares[slot] * widen(products[slot * width + column]);
        return add ? target[row * width + column] + sum : sum;
    });
}
