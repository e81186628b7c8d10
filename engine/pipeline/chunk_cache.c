#include "engine/pipeline/chunk_cache.h"

#include <stdio.h>
#include <string.h>

void chunk_cache_init(struct chunk_cache *seen)
{
    *seen = (struct chunk_cache){0};
    pthread_mutex_init(&seen->lock, NULL);
}

static void clear(struct chunk_cache *seen)
{
    map_free(&seen->chunks);
    VEC_FREE(&seen->all);
    seen->witness_count = 0;
}

void chunk_cache_clear(struct chunk_cache *seen)
{
    pthread_mutex_lock(&seen->lock);
    clear(seen);
    pthread_mutex_unlock(&seen->lock);
}

void chunk_cache_free(struct chunk_cache *seen)
{
    clear(seen);
    pthread_mutex_destroy(&seen->lock);
}

void chunk_cache_add_source(struct chunk_cache *seen, const char *run, struct uid id,
                            struct uid save)
{
    pthread_mutex_lock(&seen->lock);
    bool known = false;
    for (size_t i = 0; i < seen->witness_count; i++)
        known |= uid_equal(seen->witnesses[i].save, save);
    if (!known && seen->witness_count == MAX_CACHE_SOURCES)
        clear(seen);
    if (!known) {
        struct cache_source *added = &seen->witnesses[seen->witness_count++];
        *added = (struct cache_source){.id = id, .save = save};
        snprintf(added->run, sizeof added->run, "%s", run);
    }
    pthread_mutex_unlock(&seen->lock);
}

void chunk_cache_add_chunk(struct chunk_cache *seen, struct uid save, const struct chunk *row)
{
    pthread_mutex_lock(&seen->lock);
    struct cached_chunk *known = map_get(&seen->chunks, &row->check, sizeof row->check);
    struct cached_chunk *entry =
        known ? known : arena_alloc(&seen->chunks.memory, 1, sizeof *entry);
    if (entry)
        *entry = (struct cached_chunk){*row, save};
    if (entry && !known && VEC_PUSH(&seen->all, entry) == CKPT_OK)
        map_put(&seen->chunks, &row->check, sizeof row->check, entry);
    pthread_mutex_unlock(&seen->lock);
}

size_t chunk_cache_sources(struct chunk_cache *seen, struct cache_source out[MAX_CACHE_SOURCES])
{
    pthread_mutex_lock(&seen->lock);
    size_t count = seen->witness_count;
    memcpy(out, seen->witnesses, count * sizeof *out);
    pthread_mutex_unlock(&seen->lock);
    return count;
}

int chunk_cache_copy_chunks(struct chunk_cache *seen, struct cached_chunk_list *out)
{
    pthread_mutex_lock(&seen->lock);
    int rc = VEC_RESERVE(out, seen->all.count);
    for (size_t i = 0; rc == CKPT_OK && i < seen->all.count; i++)
        out->items[out->count++] = *seen->all.items[i];
    pthread_mutex_unlock(&seen->lock);
    return rc;
}

bool chunk_cache_find(struct chunk_cache *seen, const struct chunk *wanted,
                      struct cached_chunk *found)
{
    pthread_mutex_lock(&seen->lock);
    const struct cached_chunk *entry = map_get(&seen->chunks, &wanted->check, sizeof wanted->check);
    bool has = entry && entry->row.raw_size == wanted->raw_size;
    if (has)
        *found = *entry;
    pthread_mutex_unlock(&seen->lock);
    return has;
}
