/* The chunk cache: two maps under one lock. */
#include "engine/pipeline/chunk_cache.h"

#include <stdio.h>
#include <string.h>

void chunk_cache_init(struct chunk_cache *cache)
{
    *cache = (struct chunk_cache){0};
    pthread_mutex_init(&cache->lock, NULL);
}

static void clear(struct chunk_cache *cache)
{
    map_free(&cache->by_key);
    map_free(&cache->by_checksum);
    VEC_FREE(&cache->all);
    cache->source_count = 0;
}

void chunk_cache_clear(struct chunk_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    clear(cache);
    pthread_mutex_unlock(&cache->lock);
}

void chunk_cache_free(struct chunk_cache *cache)
{
    clear(cache);
    pthread_mutex_destroy(&cache->lock);
}

void chunk_cache_drop_sources(struct chunk_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    cache->source_count = 0;
    VEC_EACH (cached, &cache->all)
        (*cached)->save = (struct uid){0};
    pthread_mutex_unlock(&cache->lock);
}

void chunk_cache_add_source(struct chunk_cache *cache, const char *run, struct uid id,
                            struct uid save)
{
    pthread_mutex_lock(&cache->lock);
    bool known = false;
    for (size_t i = 0; i < cache->source_count; i++)
        known |= uid_equal(cache->sources[i].save, save);
    if (!known && cache->source_count == MAX_CACHE_SOURCES)
        clear(cache);
    if (!known) {
        struct cache_source *added = &cache->sources[cache->source_count++];
        *added = (struct cache_source){.id = id, .save = save};
        snprintf(added->run, sizeof added->run, "%s", run);
    }
    pthread_mutex_unlock(&cache->lock);
}

void chunk_cache_add_chunk(struct chunk_cache *cache, struct uid save, const struct chunk *chunk,
                           struct checksum key)
{
    if (chunk->raw_size < SMALLEST_REUSED_BYTES)
        return;
    struct checksum both[] = {key, chunk->check};
    pthread_mutex_lock(&cache->lock);
    struct cached_chunk *cached = map_get(&cache->by_key, both, sizeof both);
    struct cached_chunk *entry =
        cached ? cached : arena_alloc(&cache->by_key.arena, 1, sizeof *entry);
    if (entry)
        *entry = (struct cached_chunk){*chunk, save};
    if (entry && !cached && VEC_PUSH(&cache->all, entry) == CKPT_OK &&
        map_put(&cache->by_key, both, sizeof both, entry) == CKPT_OK)
        map_put(&cache->by_checksum, &chunk->check, sizeof chunk->check, entry);
    pthread_mutex_unlock(&cache->lock);
}

size_t chunk_cache_sources(struct chunk_cache *cache, struct cache_source out[MAX_CACHE_SOURCES])
{
    pthread_mutex_lock(&cache->lock);
    size_t count = cache->source_count;
    memcpy(out, cache->sources, count * sizeof *out);
    pthread_mutex_unlock(&cache->lock);
    return count;
}

int chunk_cache_copy_chunks(struct chunk_cache *cache, struct cached_chunk_list *out)
{
    pthread_mutex_lock(&cache->lock);
    int rc = VEC_RESERVE(out, cache->all.count);
    for (size_t i = 0; rc == CKPT_OK && i < cache->all.count; i++)
        out->items[out->count++] = *cache->all.items[i];
    pthread_mutex_unlock(&cache->lock);
    return rc;
}

bool chunk_cache_find(struct chunk_cache *cache, const struct chunk *wanted,
                      const struct checksum *key, struct cached_chunk *cached)
{
    pthread_mutex_lock(&cache->lock);
    const struct cached_chunk *entry =
        key ? map_get(&cache->by_key, (struct checksum[]){*key, wanted->check}, 2 * sizeof *key)
            : map_get(&cache->by_checksum, &wanted->check, sizeof wanted->check);
    bool has = entry && chunk_compare(&entry->chunk, wanted) != CHUNKS_DIFFER;
    if (has)
        *cached = *entry;
    pthread_mutex_unlock(&cache->lock);
    return has;
}
