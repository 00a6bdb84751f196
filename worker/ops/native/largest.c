/* The largest of many values, through a heap that has the least of those so far on top. */
#include "kernels.h"

struct heap {
    int32_t *indices;
    float *values;
};

static bool is_less(struct heap heap, int a, int b) {
    return heap.values[a] < heap.values[b] || (heap.values[a] == heap.values[b] && heap.indices[a] > heap.indices[b]);
}

static void swap(struct heap heap, int a, int b) {
    int32_t index = heap.indices[a];
    float value = heap.values[a];
    heap.indices[a] = heap.indices[b], heap.values[a] = heap.values[b];
    heap.indices[b] = index, heap.values[b] = value;
}

static void sink(struct heap heap, int size, int at) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && is_less(heap, child + 1, child);
        if (!is_less(heap, child, at)) return;
        swap(heap, child, at);
    }
}

void find_largest(const float *values, int count, int wanted, int32_t *indices, float *largest) {
    if (!wanted) return;
    struct heap heap = {indices, largest};
    for (int i = 0; i < wanted; i++) indices[i] = i, largest[i] = values[i];
    for (int at = wanted / 2 - 1; at >= 0; at--) sink(heap, wanted, at);
    float least = largest[0];
    for (int i = wanted; i < count; i++) {
        if (values[i] <= least) continue;
        indices[0] = i, largest[0] = values[i];
        sink(heap, wanted, 0);
        least = largest[0];
    }
    for (int size = wanted - 1; size > 0; size--) {
        swap(heap, 0, size);
        sink(heap, size, 0);
    }
}
