/* Checking that the pieces of a tensor cover it exactly once. */
#ifndef ENGINE_TENSOR_TILING_H
#define ENGINE_TENSOR_TILING_H

#include "engine/tensor/region.h"

/* A region, and the rank whose part of the manifest holds it. */
struct tile {
    uint32_t rank;
    struct region region;
};

/* The tiles are not empty, and are sorted by where they start. A gap or an overlap gives
 * CKPT_EINVAL. */
int tiling_check(const ckpt_entry *entry, const struct tile *tiles, size_t count);

/* How many of those sorted tiles start before a position. */
size_t tiling_count_before(const struct tile *tiles, size_t count, uint64_t position);

#endif
