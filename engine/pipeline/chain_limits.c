/* Adding up the chains of a job's last save, by the packs of their bases. */
#include "engine/pipeline/chain_limits.h"

enum {
    LEAST_AGE = 24,
    SPREAD = 32
};

_Static_assert(LEAST_AGE + SPREAD < CHAIN_MOST_LINKS, "a chain gains one link in a save at most");

struct pack_chains {
    uint64_t base_bytes, delta_bytes, age;
};

static int count_chunk(void *arg, const struct cached_chunk *cached)
{
    struct map *by_pack = arg;
    const struct chunk *chunk = &cached->chunk, *base = chunk_link(chunk, 0);
    if (!chunk->chain)
        return CKPT_OK;
    struct pack_chains *chains = map_get(by_pack, &base->pack.id, sizeof base->pack.id);
    if (!chains) {
        chains = arena_alloc(&by_pack->arena, 1, sizeof *chains);
        TRY(chains ? map_put(by_pack, &base->pack.id, sizeof base->pack.id, chains) : CKPT_ENOMEM);
    }
    chains->base_bytes += base->stored_size;
    chains->age = max_u64(chains->age, chunk->chain->age);
    for (size_t link = 1; link < chunk->chain->count; link++)
        chains->delta_bytes += chunk_link(chunk, link)->stored_size;
    return CKPT_OK;
}

int chain_limits_read(struct chain_limits *limits, struct chunk_cache *cache)
{
    return chunk_cache_each(cache, count_chunk, &limits->by_pack);
}

void chain_limits_free(struct chain_limits *limits)
{
    map_free(&limits->by_pack);
}

/* The deltas may come to between three and five quarters of the size of their bases. */
bool chain_limits_allow(const struct chain_limits *limits, const struct chunk *chunk)
{
    const struct pack_id *pack = &chunk_link(chunk, 0)->pack.id;
    const struct pack_chains *chains = map_get(&limits->by_pack, pack, sizeof *pack);
    if (!chains)
        return chunk_link_count(chunk) == 1;
    /* One save's packs take turns that lie far apart. */
    uint64_t turn =
        (pack->save.bytes[4] + 5 * (uint64_t)pack->rank + 13 * (uint64_t)pack->number) % SPREAD;
    return chains->age < LEAST_AGE + turn && chunk_link_count(chunk) < CHAIN_MOST_LINKS &&
           chains->delta_bytes * 4 * SPREAD <
               chains->base_bytes * (3 * (uint64_t)SPREAD + 2 * turn);
}
