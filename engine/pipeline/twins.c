/* Finding an earlier chunk of the save by its checksum, and confirming it. */
#include "engine/pipeline/twins.h"

#include "engine/pipeline/reader.h"

#include <string.h>

void twins_init(struct twins *twins, struct storage *storage, struct packer *packer,
                struct meter *meter)
{
    *twins = (struct twins){.storage = storage, .packer = packer, .meter = meter};
    pthread_mutex_init(&twins->lock, NULL);
    cond_init(&twins->changed);
}

void twins_free(struct twins *twins)
{
    map_free(&twins->firsts);
    pthread_cond_destroy(&twins->changed);
    pthread_mutex_destroy(&twins->lock);
}

static int await_first(const struct planned_chunk **first, struct twins *twins,
                       const struct planned_chunk *planned)
{
    const struct checksum *check = &planned->chunk->check;
    pthread_mutex_lock(&twins->lock);
    *first = map_get(&twins->firsts, check, sizeof *check);
    int rc = *first ? CKPT_OK : map_put(&twins->firsts, check, sizeof *check, planned);
    while (*first && !(*first)->is_settled)
        pthread_cond_wait(&twins->changed, &twins->lock);
    pthread_mutex_unlock(&twins->lock);
    return rc;
}

static int read_first(const uint8_t **raw, struct twins *twins, const struct chunk *first,
                      struct scratch *scratch)
{
    TRY(pages_reserve(&scratch->stored, CHUNK_BYTES));
    if (packer_recall(twins->packer, first, scratch->stored.data))
        return reader_unpack(raw, first, scratch->stored.data, scratch);
    TRY(reader_fetch_one(twins->storage, first, false, scratch, twins->meter));
    *raw = scratch->decoded.data;
    return CKPT_OK;
}

int twins_find(struct twins *twins, struct planned_chunk *planned, const uint8_t *raw,
               struct scratch *scratch)
{
    const struct planned_chunk *first;
    TRY(await_first(&first, twins, planned));
    if (!first || first->chunk->stored_size == 0)
        return CKPT_OK;
    enum chunk_likeness likeness = chunk_compare(first->chunk, planned->chunk);
    if (likeness == CHUNKS_MAY_BE_SAME) {
        const uint8_t *earlier;
        int rc = read_first(&earlier, twins, first->chunk, scratch);
        if (rc != CKPT_OK) /* whatever else went wrong, writing the chunk is safe */
            return rc == CKPT_ENOMEM || rc == CKPT_ECANCELED ? rc : CKPT_OK;
        if (memcmp(earlier, raw, planned->chunk->raw_size) == 0)
            likeness = CHUNKS_ARE_SAME;
    }
    planned->twin = likeness == CHUNKS_ARE_SAME ? first->chunk : NULL;
    return CKPT_OK;
}

void twins_settle(struct twins *twins, struct planned_chunk *planned)
{
    pthread_mutex_lock(&twins->lock);
    planned->is_settled = true;
    pthread_cond_broadcast(&twins->changed);
    pthread_mutex_unlock(&twins->lock);
}
