#include "engine/pipeline/chunk_cache.h"

#include <stdio.h>
#include <string.h>

void memo_init(struct memo *seen)
{
    *seen = (struct memo){0};
    pthread_mutex_init(&seen->lock, NULL);
}

static void clear(struct memo *seen)
{
    map_free(&seen->chunks);
    VEC_FREE(&seen->all);
    seen->witness_count = 0;
}

void memo_clear(struct memo *seen)
{
    pthread_mutex_lock(&seen->lock);
    clear(seen);
    pthread_mutex_unlock(&seen->lock);
}

void memo_free(struct memo *seen)
{
    clear(seen);
    pthread_mutex_destroy(&seen->lock);
}

void memo_add_witness(struct memo *seen, const char *run, struct uid id, struct uid save)
{
    pthread_mutex_lock(&seen->lock);
    bool known = false;
    for (size_t i = 0; i < seen->witness_count; i++)
        known |= uid_equal(seen->witnesses[i].save, save);
    if (!known && seen->witness_count == MAX_WITNESSES)
        clear(seen);
    if (!known) {
        struct witness *added = &seen->witnesses[seen->witness_count++];
        *added = (struct witness){.id = id, .save = save};
        snprintf(added->run, sizeof added->run, "%s", run);
    }
    pthread_mutex_unlock(&seen->lock);
}

void memo_add_chunk(struct memo *seen, struct uid save, const struct chunk *row)
{
    pthread_mutex_lock(&seen->lock);
    struct remembered *known = map_get(&seen->chunks, &row->check, sizeof row->check);
    struct remembered *entry = known ? known : arena_alloc(&seen->chunks.memory, 1, sizeof *entry);
    if (entry)
        *entry = (struct remembered){*row, save};
    if (entry && !known && VEC_PUSH(&seen->all, entry) == CKPT_OK)
        map_put(&seen->chunks, &row->check, sizeof row->check, entry);
    pthread_mutex_unlock(&seen->lock);
}

size_t memo_witnesses(struct memo *seen, struct witness out[MAX_WITNESSES])
{
    pthread_mutex_lock(&seen->lock);
    size_t count = seen->witness_count;
    memcpy(out, seen->witnesses, count * sizeof *out);
    pthread_mutex_unlock(&seen->lock);
    return count;
}

int memo_copy_chunks(struct memo *seen, struct remembered_list *out)
{
    pthread_mutex_lock(&seen->lock);
    int rc = VEC_RESERVE(out, seen->all.count);
    for (size_t i = 0; rc == CKPT_OK && i < seen->all.count; i++)
        out->items[out->count++] = *seen->all.items[i];
    pthread_mutex_unlock(&seen->lock);
    return rc;
}

bool memo_find(struct memo *seen, const struct chunk *wanted, struct remembered *found)
{
    pthread_mutex_lock(&seen->lock);
    const struct remembered *entry = map_get(&seen->chunks, &wanted->check, sizeof wanted->check);
    bool has = entry && entry->row.raw_size == wanted->raw_size;
    if (has)
        *found = *entry;
    pthread_mutex_unlock(&seen->lock);
    return has;
}
