/* Sums and extremes of a tensor's values, in double precision. */
#ifndef ENGINE_INSPECT_MOMENTS_H
#define ENGINE_INSPECT_MOMENTS_H

#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

/* Zero is empty. All but the last two are of the finite values. */
struct moments {
    uint64_t count;
    long double sum, squares;
    double least, most;
    uint64_t nans, infinities;
};

/* The dtypes that are narrower than a byte are not. */
bool dtype_is_numeric(ckpt_dtype dtype);

bool dtype_is_complex(ckpt_dtype dtype);

/* A complex number counts as its two parts. */
size_t dtype_part_bytes(ckpt_dtype dtype);

struct elements {
    ckpt_dtype dtype;
    const uint8_t *bytes; /* at any alignment */
};

void moments_add(struct moments *moments, struct elements elements, size_t parts);
void moments_merge(struct moments *into, const struct moments *more);

/* Zero is empty. */
struct distance {
    struct moments before, differences; /* a difference is 0 between two NaN */
    uint64_t changed;
};

/* Complex numbers must be whole. Their difference is its modulus. */
void distance_add(struct distance *distance, struct elements before, struct elements after,
                  size_t parts);
void distance_merge(struct distance *into, const struct distance *more);

#endif
