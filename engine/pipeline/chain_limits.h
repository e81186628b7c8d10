/* When a chain must end, so that its chunk is written whole again.
 *
 * All the chains whose bases lie in one pack end together, so that the pack is freed. Each pack has
 * limits of its own, by age and by the size of its deltas, which spreads those writes over the
 * saves. */
#ifndef ENGINE_PIPELINE_CHAIN_LIMITS_H
#define ENGINE_PIPELINE_CHAIN_LIMITS_H

#include "engine/pipeline/chunk_cache.h"

/* Zero is empty. */
struct chain_limits {
    struct map by_pack;
};

int chain_limits_read(struct chain_limits *limits, struct chunk_cache *cache);
void chain_limits_free(struct chain_limits *limits);

/* Whether a chunk of the cache may be, or go on being, part of a chain. */
bool chain_limits_allow(const struct chain_limits *limits, const struct chunk *chunk);

#endif
