/* Adding the product of two thin matrices to a range of a large one. No I/O. */
#ifndef ENGINE_WEIGHTS_LOW_RANK_H
#define ENGINE_WEIGHTS_LOW_RANK_H

#include <stddef.h>
#include <stdint.h>

/* It has a line of `rank` values for each row of the product, or for each column. */
struct factor {
    const double *values;
    size_t lines, line_stride, rank_stride;
};

struct low_rank_product {
    struct factor rows, columns;
    size_t rank;
    double scale;
};

/* Adds to `sums` the product's row-major elements from `first` on. */
int low_rank_add(double *sums, uint64_t first, uint64_t count,
                 const struct low_rank_product *product, unsigned threads);

#endif
