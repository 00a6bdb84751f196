/* Rows of a packed matrix, so that tied embeddings need no second copy. */
#include "kernels.h"

void embed(const struct embedding *embedding) {
    int inputs = embedding->inputs;
    for (int row = 0; row < embedding->rows; row++) {
        int id = embedding->ids[row];
        float *out = embedding->out + (size_t)row * inputs;
        if (id < 0 || id >= embedding->outputs)
            memset(out, 0, inputs * sizeof *out);
        else
            for (int i = 0; i < inputs; i++) out[i] = widen(embedding->table[packed_offset(id, i, inputs)]);
    }
}
