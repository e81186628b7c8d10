#include "tests/support/drift.h"

void drift_on(const ckpt_piece *piece, int64_t step)
{
    uint16_t *elements = piece->data;
    uint64_t seed = (uint64_t)step;
    for (size_t i = 0; (i += 1 + fixture_random(&seed) % 200) < piece->size / sizeof *elements;)
        elements[i] += (uint16_t)(i % 4 < 2 ? i % 4 + 1 : 1 - i % 4);
}

ckpt_piece drift_tensor(size_t size, int64_t step)
{
    ckpt_piece piece = fixture_tensor("w", size, 1);
    int64_t *shape = fixture_alloc(sizeof *shape);
    *shape = (int64_t)(size / sizeof(uint16_t));
    piece.dtype = CKPT_U16;
    piece.shape = shape;
    for (int64_t taken = 1; taken <= step; taken++)
        drift_on(&piece, taken);
    return piece;
}
