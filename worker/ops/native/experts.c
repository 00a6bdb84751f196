/* A mixture of experts. Each expert takes all its rows as one matmul, so its weights are read once in a step. */
#include "kernels.h"

/* Where the arrays are in a mixture's workspace. */
struct workspace {
    size_t outputs, activated, linears, logits, slots, picked, end;
};

static size_t whole_lines(size_t bytes) { return (bytes + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES; }

static struct workspace lay_out(size_t rows, int width, int inner_width, int experts, int chosen) {
    size_t slots = rows * chosen;
    struct workspace at = {0};
    at.activated = at.outputs + whole_lines(slots * width * sizeof(float));
    at.linears = at.activated + whole_lines(slots * inner_width * sizeof(float));
    at.logits = at.linears + whole_lines(2 * experts * sizeof(struct linear));
    at.slots = at.logits + whole_lines(rows * experts * sizeof(float));
    at.picked = at.slots + whole_lines(slots * sizeof(struct slot));
    at.end = at.picked + whole_lines(slots * sizeof(int32_t));
    return at;
}

size_t mixture_bytes(int rows, int width, int inner_width, int experts, int chosen) {
    return lay_out(rows, width, inner_width, experts, chosen).end;
}

/* Give each slot its place, and note each place's row. `firsts` gets each expert's first place, then their total. */
static void sort_slots(const struct routing *routing, int *firsts, int32_t *picked) {
    int count = routing->rows * routing->chosen, next[routing->experts];
    memset(next, 0, sizeof next);
    for (int i = 0; i < count; i++) next[routing->slots[i].expert]++;
    firsts[0] = 0;
    for (int e = 0; e < routing->experts; e++) {
        firsts[e + 1] = firsts[e] + next[e];
        next[e] = firsts[e];
    }
    for (int i = 0; i < count; i++) {
        struct slot *slot = &routing->slots[i];
        slot->place = next[slot->expert]++;
        picked[slot->place] = i / routing->chosen;
    }
}

static struct linear of_expert(struct linear linear, size_t bytes, size_t expert, int rows, const float *x,
                               float *out) {
    linear.matrix.weight = (const char *)linear.matrix.weight + expert * bytes;
    if (linear.gate.weight) linear.gate.weight = (const char *)linear.gate.weight + expert * bytes;
    if (linear.quantization.order) linear.quantization.order += expert * linear.quantization.columns;
    linear.rows = rows;
    linear.x = x;
    linear.out = out;
    return linear;
}

/* A row's experts are summed in their order, and only then added to the row. */
static void combine_row(const void *argument, int row) {
    const struct mixture *mixture = argument;
    size_t width = mixture->routing.width, chosen = mixture->routing.chosen;
    const struct slot *slots = mixture->routing.slots + row * chosen;
    float *outputs = mixture->workspace, *restrict total = outputs + slots[0].place * width;
    float *restrict out = mixture->out + row * width, first_weight = slots[0].weight;
    for (size_t i = 0; i < width; i++) total[i] *= first_weight;
    for (const struct slot *slot = slots + 1; slot < slots + chosen; slot++) {
        const float *restrict output = outputs + slot->place * width, weight = slot->weight;
        for (size_t i = 0; i < width; i++) total[i] += weight * output[i];
    }
    if (!mixture->add) return (void)memcpy(out, total, width * sizeof *out);
    for (size_t i = 0; i < width; i++) out[i] += total[i];
}

bool mix_experts(const struct version *version, struct threads *threads, const struct mixture *argument) {
    struct mixture mixture = *argument;
    struct routing *routing = &mixture.routing;
    size_t width = routing->width, inner_width = mixture.inner.outputs;
    struct workspace at = lay_out(routing->rows, width, inner_width, routing->experts, routing->chosen);
    char *memory = mixture.workspace;
    routing->logits = (float *)(memory + at.logits);
    routing->slots = (struct slot *)(memory + at.slots);
    version->route(threads, routing);

    int firsts[routing->experts + 1], busy = 0;
    int32_t *picked = (int32_t *)(memory + at.picked);
    sort_slots(routing, firsts, picked);
    struct linear *inner = (struct linear *)(memory + at.linears), *outer = inner + routing->experts;
    for (int e = 0; e < routing->experts; e++) {
        int rows = firsts[e + 1] - firsts[e];
        if (!rows) continue;
        float *activated = (float *)(memory + at.activated) + firsts[e] * inner_width;
        float *outputs = (float *)(memory + at.outputs) + firsts[e] * width;
        inner[busy] = of_expert(mixture.inner, mixture.inner_bytes, e, rows, routing->x, activated);
        inner[busy].picked = picked + firsts[e];
        outer[busy++] = of_expert(mixture.outer, mixture.outer_bytes, e, rows, activated, outputs);
    }
    if (!kernel_for(version, inner)(threads, inner, busy)) return false;
    if (!kernel_for(version, outer)(threads, outer, busy)) return false;
    threads_run(threads, combine_row, &mixture, routing->rows);
    return true;
}
