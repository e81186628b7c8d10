/* The chunk cache: where the chunks that a job has itself written or loaded are stored. It holds
 * none of their bytes. A chunk that is found here under its key needs no copy, and is read only
 * when its turn comes to be read back (store/read_back.h). All functions are thread-safe.
 *
 * A key says what makes an equal checksum enough: for a job the chunk's position in its tensor, and
 * for a copy the chunk's id. */
#ifndef ENGINE_PIPELINE_CHUNK_CACHE_H
#define ENGINE_PIPELINE_CHUNK_CACHE_H

#include "base/map.h"
#include "base/system.h"
#include "engine/manifest/manifest.h"

enum {
    MAX_CACHE_SOURCES = 8,
    SMALLEST_REUSED_BYTES = 64 << 10
};

/* The manifest that a chunk was seen in. While that is live, so is the chunk. */
struct cache_source {
    struct uid id, save;
    int64_t step;
    char run[CKPT_MAX_LABEL_BYTES + 1];
};

struct cached_chunk {
    struct chunk chunk;
    struct uid save; /* of its cache source, or zero */
    int64_t step;    /* likewise */
};

struct cached_chunk_list {
    VEC_MEMBERS(struct cached_chunk);
};

struct chunk_cache {
    uint64_t turn;    /* counts the owner's commits, and is its own */
    bool keeps_bases; /* set by the owner at the start */
    pthread_mutex_t lock;
    struct map by_key, by_checksum;
    struct map bases; /* the last under each key, whatever its checksum */
    VEC(struct cached_chunk *) all;
    struct cache_source sources[MAX_CACHE_SOURCES];
    size_t source_count;
};

void chunk_cache_init(struct chunk_cache *cache);
void chunk_cache_clear(struct chunk_cache *cache);
void chunk_cache_free(struct chunk_cache *cache);

/* Keeps only the chunks' ids, by which bytes that are written afresh can mend older checkpoints. */
void chunk_cache_drop_sources(struct chunk_cache *cache);

/* These only save work later, so they cannot fail. One source too many clears the cache first. */
void chunk_cache_add_source(struct chunk_cache *cache, const char *run,
                            const struct summary *summary, struct uid save);
void chunk_cache_add_chunk(struct chunk_cache *cache, struct uid save, const struct chunk *chunk,
                           struct checksum key);

/* Adds a chunk of the last source that is only for chunk_cache_find_base to find. */
void chunk_cache_add_base(struct chunk_cache *cache, const struct chunk *chunk,
                          struct checksum key);

size_t chunk_cache_sources(struct chunk_cache *cache, struct cache_source out[MAX_CACHE_SOURCES]);

int chunk_cache_each(struct chunk_cache *cache,
                     int (*visit)(void *arg, const struct cached_chunk *cached), void *arg);

/* Adds a copy of everything that it has, with the links of each chain in its place. */
int chunk_cache_copy_chunks(struct chunk_cache *cache, struct cached_chunk_list *out);

/* Finds a chunk that may be the same as `wanted`, under that key unless it is NULL. A chain
 * is copied into `arena`, under the cache's lock. */
bool chunk_cache_find(struct chunk_cache *cache, const struct chunk *wanted,
                      const struct checksum *key, struct cached_chunk *cached, struct arena *arena);

/* Gives the last chunk under `key`, always as a chain and with room for one more link. */
bool chunk_cache_find_base(struct chunk_cache *cache, struct checksum key,
                           struct cached_chunk *cached, struct arena *arena);

#endif
