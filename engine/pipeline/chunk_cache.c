/* The chunk cache: three maps under one lock. */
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
    map_free(&cache->bases);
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

static const struct cache_source *find_source(const struct chunk_cache *cache, struct uid save)
{
    for (size_t i = 0; i < cache->source_count; i++)
        if (uid_equal(cache->sources[i].save, save))
            return &cache->sources[i];
    return NULL;
}

void chunk_cache_add_source(struct chunk_cache *cache, const char *run,
                            const struct summary *summary, struct uid save)
{
    pthread_mutex_lock(&cache->lock);
    bool known = find_source(cache, save);
    if (!known && cache->source_count == MAX_CACHE_SOURCES)
        clear(cache);
    if (!known) {
        struct cache_source *added = &cache->sources[cache->source_count++];
        *added = (struct cache_source){.id = summary->id, .save = save, .step = summary->step};
        snprintf(added->run, sizeof added->run, "%s", run);
    }
    pthread_mutex_unlock(&cache->lock);
}

/* With the lock held. It replaces `entry` unless that is NULL, and gives NULL without memory. */
static struct cached_chunk *keep(struct chunk_cache *cache, struct cached_chunk *entry,
                                 struct uid save, const struct chunk *chunk)
{
    struct arena *arena = &cache->by_key.arena;
    const struct cache_source *source = find_source(cache, save);
    struct cached_chunk kept = {*chunk, save, source ? source->step : 0};
    if (chunk->chain && !(kept.chunk.chain = chain_copy(chunk, 0, arena)))
        return NULL;
    if (!entry && (!(entry = arena_alloc(arena, 1, sizeof *entry)) ||
                   VEC_PUSH(&cache->all, entry) != CKPT_OK))
        return NULL;
    *entry = kept;
    return entry;
}

void chunk_cache_add_chunk(struct chunk_cache *cache, struct uid save, const struct chunk *chunk,
                           struct checksum key)
{
    if (chunk->raw_size < SMALLEST_REUSED_BYTES && !chunk->is_delta)
        return;
    struct checksum both[] = {key, chunk->check};
    pthread_mutex_lock(&cache->lock);
    struct cached_chunk *entry =
        keep(cache, map_get(&cache->by_key, both, sizeof both), save, chunk);
    if (entry)
        map_put(&cache->by_key, both, sizeof both, entry);
    if (entry && cache->keeps_bases)
        map_put(&cache->bases, &key, sizeof key, entry);
    if (entry && !chunk->chain)
        map_put(&cache->by_checksum, &chunk->check, sizeof chunk->check, entry);
    pthread_mutex_unlock(&cache->lock);
}

void chunk_cache_add_base(struct chunk_cache *cache, const struct chunk *chunk, struct checksum key)
{
    pthread_mutex_lock(&cache->lock);
    struct cached_chunk *entry =
        chunk->raw_size >= SMALLEST_REUSED_BYTES && cache->source_count > 0
            ? keep(cache, NULL, cache->sources[cache->source_count - 1].save, chunk)
            : NULL;
    if (entry)
        map_put(&cache->bases, &key, sizeof key, entry);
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

int chunk_cache_each(struct chunk_cache *cache,
                     int (*visit)(void *arg, const struct cached_chunk *cached), void *arg)
{
    pthread_mutex_lock(&cache->lock);
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < cache->all.count; i++)
        rc = visit(arg, cache->all.items[i]);
    pthread_mutex_unlock(&cache->lock);
    return rc;
}

static int copy_links(void *out, const struct cached_chunk *cached)
{
    for (size_t link = 0; link < chunk_link_count(&cached->chunk); link++)
        TRY(VEC_PUSH(
            (struct cached_chunk_list *)out,
            (struct cached_chunk){*chunk_link(&cached->chunk, link), cached->save, cached->step}));
    return CKPT_OK;
}

int chunk_cache_copy_chunks(struct chunk_cache *cache, struct cached_chunk_list *out)
{
    return chunk_cache_each(cache, copy_links, out);
}

/* Releases the lock. */
static bool give(struct chunk_cache *cache, struct cached_chunk *out,
                 const struct cached_chunk *entry, size_t more_links, struct arena *arena)
{
    bool has = entry != NULL;
    if (has)
        *out = *entry;
    if (has && (entry->chunk.chain || more_links > 0))
        has = (out->chunk.chain = chain_copy(&entry->chunk, more_links, arena)) != NULL;
    pthread_mutex_unlock(&cache->lock);
    return has;
}

bool chunk_cache_find(struct chunk_cache *cache, const struct chunk *wanted,
                      const struct checksum *key, struct cached_chunk *cached, struct arena *arena)
{
    pthread_mutex_lock(&cache->lock);
    const struct cached_chunk *entry =
        key ? map_get(&cache->by_key, (struct checksum[]){*key, wanted->check}, 2 * sizeof *key)
            : map_get(&cache->by_checksum, &wanted->check, sizeof wanted->check);
    bool suits = entry && (key || !entry->chunk.chain) &&
                 chunk_compare(&entry->chunk, wanted) != CHUNKS_DIFFER;
    return give(cache, cached, suits ? entry : NULL, 0, arena);
}

bool chunk_cache_find_base(struct chunk_cache *cache, struct checksum key,
                           struct cached_chunk *cached, struct arena *arena)
{
    pthread_mutex_lock(&cache->lock);
    return give(cache, cached, map_get(&cache->bases, &key, sizeof key), 1, arena);
}
