/* Rows of a packed matrix, so that tied embeddings need no second copy. */
#include "kernels.h"

void embed(const bfloat16 *table, int outputs, int inputs, const int32_t *ids, int rows, float *out) {
    for (int row = 0; row < rows; row++, out += inputs) {
        bool inside = 0 <= ids[row] && ids[row] < outputs;
        for (int i = 0; i < inputs; i++) out[i] = inside ? widen(table[packed_offset(ids[row], i, inputs)]) : 0;
    }
}
