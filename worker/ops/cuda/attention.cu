// Causal attention, straight from the pool, on the tensor cores. Prefill and decode are one kernel.
//
// A query is one head of one row. The queries of a sequence that share a KV head are taken 16 at a time: a bundle.
// One warp attends one bundle to one part of the context, with a running softmax, and `merge_parts` joins the parts.
// Small steps are cut into many parts so that they still fill the card. Nothing in a launch depends on the lengths,
// so a captured graph stays right as they grow.
//
// The pool's layout keeps neighbouring inputs in one 32-bit word, which is what `multiply_add` takes as B. A lane
// loads two words at once, for the outputs 2g and 2g + 1 of a panel, and gives one to each of two products. So it ends
// up with the outputs 4t to 4t + 3, in the order [0][0], [1][0], [0][1], [1][1].

constexpr int GROUP = QUERY_HEADS / KV_HEADS;
constexpr int BUNDLE = 16;
constexpr int HEAD_PANELS = HEAD_DIM / PANEL;
constexpr int PART_FLOATS = HEAD_DIM + 2;  // a part's weighted sum of values, its highest score, its sum of weights
constexpr bool ROOMY = HEAD_DIM <= 128;    // whether the registers hold queries, keys and values all at once

// The bits to keep of a word that holds two slots, of which `written` are. The others may hold NaN, and 0 * NaN is NaN.
__device__ inline unsigned written_bits(int written) { return written > 1 ? 0xffffffffu : written > 0 ? 0xffffu : 0u; }

// The grid is bundles by KV heads by parts. `parts` is [rows, QUERY_HEADS, gridDim.z, PART_FLOATS]. With only one part
// there is nothing to join, and the result goes straight to `out`. A row sees `window` positions, its own included.
extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_parts(
    const int *__restrict__ positions, const int *__restrict__ starts, const int *__restrict__ tables, int64 rows,
    int64 sequences, int64 table_width, const uint2 *__restrict__ keys, const uint2 *__restrict__ values,
    const unsigned *__restrict__ queries, float *__restrict__ parts, unsigned *__restrict__ out, int64 window
) {
    const int g = lane_index() / 4, t = lane_index() % 4, kv_head = blockIdx.y;
    const int bundle = gridDim.x * WARPS - 1 - warp_index();  // A prompt's last rows take longest, so they start first.

    // Numbering bundles so leaves a spare one after some sequences, and needs no table from the host.
    auto first_bundle = [=](int sequence) { return starts[sequence] * GROUP / BUNDLE + sequence; };
    const int sequence = last_at_most(bundle, sequences, first_bundle);
    const int first_query = starts[sequence] * GROUP + (bundle - first_bundle(sequence)) * BUNDLE;
    const int last_query = min(first_query + BUNDLE, starts[sequence + 1] * GROUP) - 1;
    if (last_query < first_query) return;

    // A lane has the queries g and g + 8. Past the bundle's end it repeats the last one, and stores nothing.
    int position[2];
    int64 row_head[2];
    unsigned q[HEAD_PANELS][4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = min(first_query + g + 8 * half, last_query);
        position[half] = positions[query / GROUP];
        row_head[half] = (int64)(query / GROUP) * QUERY_HEADS + kv_head * GROUP + query % GROUP;
#pragma unroll
        for (int p = 0; p < HEAD_PANELS; p++) {
            q[p][half] = queries[row_head[half] * (HEAD_DIM / 2) + 8 * p + t];
            q[p][2 + half] = queries[row_head[half] * (HEAD_DIM / 2) + 8 * p + 4 + t];
        }
    }

    const int length = positions[last_query / GROUP] + 1;
    const int skipped = max(positions[first_query / GROUP] + 1 - (int)window, 0) / PANEL * PANEL;
    const int part_slots = ((length - skipped - 1) / (PANEL * (int)gridDim.z) + 1) * PANEL;
    const int begin = skipped + blockIdx.z * part_slots, end = min(begin + part_slots, length);
    const float scale = 1.44269504f * rsqrtf((float)HEAD_DIM);  // Scores are in powers of two.
    float highest[2] = {LOWEST, LOWEST}, total[2] = {}, mixed[HEAD_PANELS][2][4] = {};

    for (int first = begin; first < end; first += PANEL) {
        // A uint2 is 4 elements, and a line of a panel is 8 of them.
        const int64 block = tables[sequence * table_width + first / BLOCK_SIZE];
        const int64 tile = (block * KV_HEADS + kv_head) * (TILE_ELEMENTS / 4);
        const uint2 *key = keys + tile + stored_at(first % BLOCK_SIZE, 0, HEAD_DIM) / 4 + 8 * t + g;
        const uint2 *value = values + tile + stored_at(0, first % BLOCK_SIZE, BLOCK_SIZE) / 4 + 16 * t + g;
        uint2 k[HEAD_PANELS][2], v[HEAD_PANELS][2];
        auto load_values = [&](int p) {
            v[p][0] = value[4 * BLOCK_SIZE * p], v[p][1] = value[4 * BLOCK_SIZE * p + 8];
        };
#pragma unroll
        for (int p = 0; p < HEAD_PANELS; p++) {  // All the loads are in flight together.
            k[p][0] = key[64 * p], k[p][1] = key[64 * p + 32];
            if (ROOMY) load_values(p);
        }

        float scores[2][4] = {};
#pragma unroll
        for (int p = 0; p < HEAD_PANELS; p++) {
            multiply_add(scores[0], q[p], k[p][0].x, k[p][1].x);
            multiply_add(scores[1], q[p], k[p][0].y, k[p][1].y);
        }

        const int slot = first + 4 * t;  // the first of this lane's four
        unsigned weights[4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float s[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const unsigned age = position[half] - (slot + i);  // A later slot's wraps around, past any window.
                s[i] = age < (unsigned)window ? scores[i % 2][2 * half + i / 2] * scale : 2 * LOWEST;
            }
            const float higher = fmaxf(highest[half], quad_max(fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3]))));
            const float fade = exp2f(highest[half] - higher);
            highest[half] = higher;
#pragma unroll
            for (int i = 0; i < 4; i++) s[i] = exp2f(s[i] - higher);
            total[half] = total[half] * fade + s[0] + s[1] + s[2] + s[3];
            weights[half] = pack(s[0], s[1]), weights[2 + half] = pack(s[2], s[3]);
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 4; i++) mixed[i / 4][i % 2][2 * half + i / 2 % 2] *= fade;
        }

        const unsigned kept0 = written_bits(length - slot), kept1 = written_bits(length - slot - 2);
#pragma unroll
        for (int p = 0; p < HEAD_PANELS; p++) {
            if (!ROOMY) load_values(p);
            multiply_add(mixed[p][0], weights, v[p][0].x & kept0, v[p][1].x & kept1);
            multiply_add(mixed[p][1], weights, v[p][0].y & kept0, v[p][1].y & kept1);
        }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float sum = quad_sum(total[half]);
        if (first_query + g + 8 * half > last_query) continue;
        if (gridDim.z == 1) {
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 8; i++) {
                const float low = mixed[i / 2][0][2 * half + i % 2], high = mixed[i / 2][1][2 * half + i % 2];
                out[row_head[half] * (HEAD_DIM / 2) + i / 2 * (PANEL / 2) + 2 * t + i % 2] = pack(low / sum, high / sum);
            }
            continue;
        }
        float *part = parts + (row_head[half] * gridDim.z + blockIdx.z) * PART_FLOATS;
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 4; i++)
            part[i / 4 * PANEL + 4 * t + i % 4] = mixed[i / 4][i % 2][2 * half + i / 2 % 2];
        if (t == 0) part[HEAD_DIM] = highest[half], part[HEAD_DIM + 1] = sum;
    }
}

// One thread for each element of the result.
extern "C" __global__ void merge_parts(
    const float *__restrict__ parts, int64 count, bfloat16 *__restrict__ out, int64 elements
) {
    const int64 element = thread_index();
    if (element >= elements) return;
    parts += element / HEAD_DIM * count * PART_FLOATS;
    float highest = LOWEST, mixed = 0.0f, total = 0.0f;
#pragma unroll 32
    for (int i = 0; i < count; i++) highest = fmaxf(highest, parts[i * PART_FLOATS + HEAD_DIM]);
#pragma unroll 32
    for (int i = 0; i < count; i++) {
        const float *part = parts + i * PART_FLOATS;
        const float weight = exp2f(part[HEAD_DIM] - highest);
        mixed += weight * part[element % HEAD_DIM];
        total += weight * part[HEAD_DIM + 1];
    }
    out[element] = narrow(mixed / total);
}
