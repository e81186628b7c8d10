/* Weights that drift: each step changes about one element in a hundred, by a unit or two. */
#ifndef TESTS_SUPPORT_DRIFT_H
#define TESTS_SUPPORT_DRIFT_H

#include "tests/support/fixture.h"

/* A one-dimensional U16 tensor "w" of `size` bytes, which do not compress, as it is at `step`. */
ckpt_piece drift_tensor(size_t size, int64_t step);

/* Takes one from the step before to `step`. */
void drift_on(const ckpt_piece *piece, int64_t step);

#endif
