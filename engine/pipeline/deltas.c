/* Finding a chunk's last version, and adding a link to its chain where that pays. */
#include "engine/pipeline/deltas.h"

#include "engine/chunk/delta.h"
#include "engine/pipeline/chains.h"

#include <string.h>

enum {
    SAMPLE_BYTES = 2 << 10,
    PROBE_INTERVAL = 16, /* in chunks, within a tensor whose last delta did not pay */
    /* Each link is a request, and an encoder waits for one after the other. */
    MOST_REMOTE_LINKS = 8
};

bool deltas_suit(const struct planned_chunk *planned)
{
    const ckpt_entry *entry = &planned->from->entry;
    return planned->own && entry->kind == CKPT_TENSOR && reuse_suits(entry, planned->chunk);
}

static struct delta_versions versions_of(const struct planned_chunk *planned, const uint8_t *before,
                                         const uint8_t *after)
{
    size_t width = min_u64(max_u64(ckpt_dtype_bits(planned->from->entry.dtype) / 8, 1), 8);
    return (struct delta_versions){before, after, planned->chunk->raw_size, width};
}

/* A larger one would not shrink to half of the plain form. */
static size_t useful_size(size_t raw_size)
{
    return raw_size / 4 * 3;
}

static bool looks_dense(struct delta_versions versions, uint8_t *spare)
{
    size_t middle = versions.size / 2 / SAMPLE_BYTES * SAMPLE_BYTES;
    return delta_make(spare, useful_size(SAMPLE_BYTES),
                      (struct delta_versions){versions.before + middle, versions.after + middle,
                                              SAMPLE_BYTES, versions.width}) == 0;
}

bool deltas_capture(struct delta_capture *capture, struct planned_chunk *planned, uint8_t *room,
                    const uint8_t *raw, struct pages *spare)
{
    struct pages *pool = &capture->workspace->deltas;
    struct delta_versions versions = versions_of(planned, room, raw);
    if (pages_reserve(spare, CHUNK_BYTES) != CKPT_OK)
        return false;
    planned->is_dense = looks_dense(versions, spare->data);
    if (planned->is_dense || capture->used >= pool->size)
        return false;
    size_t size = delta_make(
        spare->data, capture->holds_training ? versions.size / 16 : useful_size(versions.size),
        versions);
    size_t at = atomic_fetch_add(&capture->used, size);
    if (size == 0 || at + size > pool->size)
        return false;
    planned->delta = (ckpt_bytes){memcpy(pool->data + at, spare->data, size), size};
    return delta_apply(room, versions.size, planned->delta);
}

/* The ring may have held something else, as after a save that failed. */
static bool leads_from(const struct chunk *base, ckpt_bytes delta, const uint8_t *raw,
                       uint8_t *room)
{
    memcpy(room, raw, base->raw_size);
    return delta_revert(room, base->raw_size, delta) &&
           checksum_equal(checksum_of(room, base->raw_size), base->check);
}

static bool is_worth_reading(const struct dedup *dedup, const struct planned_chunk *planned,
                             const struct chunk *base)
{
    bool is_remote = !(storage_traits(dedup->reuse.log->storage)->caps & CKPT_CAP_FILESYSTEM);
    return !(is_remote && chunk_link_count(base) >= MOST_REMOTE_LINKS) &&
           (!planned->from->lacks_deltas || planned->local / CHUNK_BYTES % PROBE_INTERVAL == 0);
}

static int read_link(const struct link_source *source, const struct chunk *stored)
{
    int rc = link_from_storage(source, stored);
    TRY(rc == CKPT_ECORRUPT ? reuse_note_damage(source->arg, chunk_location(stored)) : CKPT_OK);
    return rc;
}

/* Leaves `delta` empty if there is none to be had. */
static int find_delta(ckpt_bytes *delta, struct dedup *dedup, const struct planned_chunk *planned,
                      const struct chunk *base, const uint8_t *raw, struct scratch *scratch)
{
    TRY(pages_reserve(&scratch->base, CHUNK_BYTES));
    if (planned->delta.size > 0 && leads_from(base, planned->delta, raw, scratch->base.data)) {
        *delta = planned->delta;
        return CKPT_OK;
    }
    if (!is_worth_reading(dedup, planned, base))
        return CKPT_OK;
    struct reuse *reuse = &dedup->reuse;
    int rc = chain_read_one(
        scratch->base.data, base,
        &(struct link_source){read_link, reuse->log->storage, scratch, reuse->meter, reuse});
    if (rc != CKPT_OK) /* whatever else went wrong, writing the chunk whole is safe */
        return rc == CKPT_ENOMEM || rc == CKPT_ECANCELED ? rc : CKPT_OK;
    delta->data = scratch->stored.data;
    delta->size = delta_make(scratch->stored.data, useful_size(base->raw_size),
                             versions_of(planned, scratch->base.data, raw));
    planned->from->lacks_deltas = delta->size == 0;
    return CKPT_OK;
}

static int add_link(struct dedup *dedup, struct packer *packer, struct planned_chunk *planned,
                    struct chain *chain, ckpt_bytes delta, struct scratch *scratch)
{
    struct coder *coder;
    struct encoded encoded;
    TRY(scratch_coder(&coder, scratch));
    TRY(coder_encode(coder, &encoded, CKPT_U16, delta.data, delta.size, NULL));
    if (encoded.size * 2 >= chain->links[0].stored.stored_size) {
        planned->from->lacks_deltas = true;
        return CKPT_OK;
    }
    struct link *link = &chain->links[chain->count++];
    *link = (struct link){.stored = {.check = checksum_of(delta.data, delta.size),
                                     .raw_size = (uint32_t)delta.size,
                                     .is_delta = true},
                          .result = planned->chunk->check};
    TRY(chunk_add_sha256(&link->stored, delta.data));
    *planned->chunk = chunk_of_chain(chain);
    planned->is_chained = true;
    TRY(dedup_find_twin(&planned->link_twin, dedup, &link->stored));
    return planned->link_twin ? CKPT_OK
                              : packer_add(packer, &link->stored, &encoded, PACK_CLASS_DELTA);
}

int deltas_encode(struct dedup *dedup, struct packer *packer, struct planned_chunk *planned,
                  const uint8_t *raw, struct scratch *scratch)
{
    struct chain *chain;
    if (planned->is_dense || !deltas_suit(planned) ||
        !(chain = dedup_find_base(dedup, planned->chunk, planned_position(planned))))
        return CKPT_OK;
    struct chunk base = chunk_of_chain(chain);
    ckpt_bytes delta = {0};
    TRY(find_delta(&delta, dedup, planned, &base, raw, scratch));
    if (delta.size > DELTA_EMPTY_BYTES)
        return add_link(dedup, packer, planned, chain, delta, scratch);
    if (delta.size > 0) {
        *planned->chunk = base;
        planned->placed = true;
    }
    return CKPT_OK;
}
