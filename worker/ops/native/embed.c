/* Rows of a packed matrix, so that tied embeddings need no second copy. */
#include "kernels.h"

static void read_quantized_row(const struct embedding *embedding, int id, float *out) {
    const struct quantization *quantization = &embedding->quantization;
    int bits = quantization->bits, group = quantization->group, line_inputs = 32 / bits;
    const uint8_t *header = embedding->table;
    header += id / PANEL * panel_bytes(quantization, embedding->inputs) + id % PANEL * 4;
    for (int first = 0; first < embedding->inputs; first += group, header += group_bytes(quantization)) {
        float scale, zero = header[0] * (bits == 4 ? 1.0f / 16 : 1);
        memcpy(&scale, (uint8_t[]){0, header[1], header[2], header[3]}, sizeof scale);
        for (int i = 0; i < min(group, embedding->inputs - first); i++) {
            int byte = header[(1 + i / line_inputs) * LINE_BYTES + i % 4];
            out[first + i] = ((bits == 8 ? byte : byte >> (i & 4) & 15) - zero) * scale;
        }
    }
}

void embed(const struct embedding *embedding) {
    int inputs = embedding->inputs;
    const bfloat16 *table = embedding->table;
    for (int row = 0; row < embedding->rows; row++) {
        int id = embedding->ids[row];
        float *out = embedding->out + (size_t)row * inputs;
        if (id < 0 || id >= embedding->outputs)
            memset(out, 0, inputs * sizeof *out);
        else if (embedding->quantization.bits)
            read_quantized_row(embedding, id, out);
        else
            for (int i = 0; i < inputs; i++) out[i] = widen(table[packed_offset(id, i, inputs)]);
        for (int i = 0; i < inputs; i++) out[i] *= embedding->scale;
    }
}
