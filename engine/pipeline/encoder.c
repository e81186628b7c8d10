/* Hashing, deduplicating and compressing a save's chunks, and moving reused ones out of packs that
 * may not be reused. */
#include "engine/pipeline/encoder.h"

#include "base/pool.h"
#include "engine/pipeline/deltas.h"
#include "engine/pipeline/reader.h"

static int raw_bytes(const uint8_t **raw, const struct planned_chunk *planned,
                     struct scratch *scratch)
{
    *raw = planned->staged ? planned->staged : view_direct(&planned->from->view, planned->local);
    if (*raw)
        return CKPT_OK;
    TRY(pages_reserve(&scratch->raw, CHUNK_BYTES));
    *raw = scratch->raw.data;
    return view_read(&planned->from->view, planned->local, scratch->raw.data,
                     planned->chunk->raw_size);
}

/* Deltas pay for weights in half precision or less, and seldom for what lies beside them. */
static bool is_likely_base(const struct encoder *encoder, const struct planned_chunk *planned)
{
    return encoder->makes_deltas && deltas_suit(planned) &&
           ckpt_dtype_bits(planned->from->entry.dtype) <= 16;
}

static int pack_chunk(struct encoder *encoder, struct planned_chunk *planned, const uint8_t *raw,
                      struct scratch *scratch)
{
    struct chunk *chunk = planned->chunk;
    const ckpt_entry *entry = &planned->from->entry;
    enum pack_class pack_class =
        !reuse_suits(entry, chunk) ? PACK_CLASS_SINGLE_USE
        : (planned->from->flags & CKPT_PIECE_FROZEN) || is_likely_base(encoder, planned)
            ? PACK_CLASS_STEADY
            : PACK_CLASS_CHANGING;
    if (!encoder->compress)
        return packer_add(
            encoder->packer, chunk,
            &(struct encoded){CODEC_RAW, chunk->raw_size, 1, {{raw, chunk->raw_size}}, false},
            pack_class);
    struct coder *coder;
    TRY(scratch_coder(&coder, scratch));
    return packer_encode(&planned->is_finite, encoder->packer, chunk, coder,
                         entry->kind == CKPT_TENSOR ? entry->dtype : CKPT_DTYPE_NONE, raw,
                         pack_class);
}

/* A SHA-256 costs more than all the rest, so what training changes at each step does without. For
 * small or frozen chunks it is cheap, and lets a repair use equal bytes from any source. */
static bool needs_sha256(const struct encoder *encoder, const struct planned_chunk *planned)
{
    return encoder->crosses_trust || (planned->from->flags & CKPT_PIECE_FROZEN) ||
           !reuse_suits(&planned->from->entry, planned->chunk);
}

static int store_once(struct encoder *encoder, struct planned_chunk *planned, const uint8_t *raw,
                      struct scratch *scratch)
{
    TRY(twins_find(&encoder->twins, planned, raw, scratch));
    if (planned->twin)
        return CKPT_OK;
    enum chunk_likeness found;
    TRY(dedup_find(&found, encoder->dedup, &planned->from->entry, planned->chunk, raw, scratch));
    planned->twin = found == CHUNKS_ARE_SAME ? planned->chunk : NULL;
    return planned->twin ? CKPT_OK : pack_chunk(encoder, planned, raw, scratch);
}

static int place_chunk(struct encoder *encoder, struct planned_chunk *planned, const uint8_t *raw,
                       struct scratch *scratch)
{
    struct chunk *chunk = planned->chunk;
    planned->placed = reuse_suits(&planned->from->entry, chunk) &&
                      dedup_recall(encoder->dedup, chunk, planned_position(planned));
    if (planned->placed)
        return CKPT_OK;
    TRY(encoder->makes_deltas
            ? deltas_encode(encoder->dedup, encoder->packer, planned, raw, scratch)
            : CKPT_OK);
    if (planned->placed || planned->is_chained)
        return CKPT_OK;
    TRY(needs_sha256(encoder, planned) ? chunk_add_sha256(chunk, raw) : CKPT_OK);
    int rc = store_once(encoder, planned, raw, scratch);
    twins_settle(&encoder->twins, planned);
    return rc;
}

static int encode_chunk(struct encoder *encoder, struct planned_chunk *planned,
                        struct scratch *scratch)
{
    if (planned->placed || (planned->hashed && !planned->own))
        return CKPT_OK;
    const uint8_t *raw;
    TRY(raw_bytes(&raw, planned, scratch));
    if (!planned->hashed)
        planned->chunk->check = checksum_of(raw, planned->chunk->raw_size);
    if (!planned->own)
        return CKPT_OK;
    TRY(place_chunk(encoder, planned, raw, scratch));
    planned_note_nan(planned, raw);
    return CKPT_OK;
}

static int encode_batch(void *arg, unsigned worker, size_t index)
{
    struct encoder *encoder = arg;
    const struct batch *batch = &encoder->plan->batches.items[index];
    TRY(cancel_check(&encoder->meter->cancel));
    if (encoder->stage)
        TRY(stage_await(encoder->stage, index));
    for (size_t i = 0; i < batch->count; i++) {
        struct planned_chunk *planned = &encoder->plan->chunks.items[batch->first + i];
        TRY(encode_chunk(encoder, planned, &encoder->workspace->scratches[worker]));
        uint32_t size = planned->own ? planned->chunk->raw_size : 0;
        encoder->meter->done_bytes += size;
        encoder->meter->reused_bytes += planned->placed || planned->twin ? size : 0;
    }
    if (encoder->stage)
        stage_release(encoder->stage, index);
    return CKPT_OK;
}

struct guarded_encoder {
    struct encoder *encoder;
    atomic_bool failed;
};

/* Other encoders may be waiting for a batch that has no room until this one is released. Stopping
 * the stage wakes them with a cancellation, which must not hide the failure that caused it. */
static int encode_or_stop(void *arg, unsigned worker, size_t index)
{
    struct guarded_encoder *guarded = arg;
    int rc = encode_batch(guarded->encoder, worker, index);
    if (rc == CKPT_OK || atomic_exchange(&guarded->failed, true))
        return CKPT_OK;
    if (guarded->encoder->stage)
        stage_stop(guarded->encoder->stage);
    return rc;
}

/* ---- Leaving old packs ---- */

/* How many of its first links lie in the packs of earlier saves. */
static size_t old_links(const struct planned_chunk *planned)
{
    if (planned->is_chained)
        return chunk_link_count(planned->chunk) - 1;
    return planned->placed || planned->twin == planned->chunk ? chunk_link_count(planned->chunk)
                                                              : 0;
}

static int list_reused(struct chunk_list *chunks, const struct encoder *encoder)
{
    chunks->count = 0;
    VEC_EACH (planned, &encoder->plan->chunks)
        for (size_t link = planned->has_moved; link < old_links(planned); link++)
            TRY(VEC_PUSH(chunks, chunk_link(planned->chunk, link)));
    return CKPT_OK;
}

static int take_moved(void *arg, const struct fetch *fetch, const uint8_t *stored,
                      const uint8_t *raw)
{
    (void)raw;
    const struct planned_chunk *planned = fetch->context;
    return packer_add_stored(((struct encoder *)arg)->packer, chunk_link(planned->chunk, 0),
                             fetch->chunk, stored, PACK_CLASS_STEADY);
}

/* Without a ring the caller is still waiting, so its memory has the good bytes. */
static int replace_damaged(void *arg, const struct fetch *fetch, struct location location)
{
    struct encoder *encoder = arg;
    struct planned_chunk *planned = fetch->context;
    TRY(reuse_note_damage(&encoder->dedup->reuse, location));
    if (encoder->stage || planned->chunk->chain)
        return fail_within(CKPT_ECORRUPT, "%s: %s", entry_label(&planned->from->entry).text,
                           key_of_pack(location.pack).text);
    struct scratch scratch = {0};
    const uint8_t *raw;
    int rc = raw_bytes(&raw, planned, &scratch);
    if (rc == CKPT_OK)
        rc = pack_chunk(encoder, planned, raw, &scratch);
    scratch_free(&scratch);
    return rc;
}

static int plan_moves(struct fetch_list *wanted, struct encoder *encoder)
{
    VEC_EACH (planned, &encoder->plan->chunks) {
        struct chunk *whole = chunk_link(planned->chunk, 0);
        if (old_links(planned) == 0 || reuse_allows(&encoder->dedup->reuse, whole))
            continue;
        planned->has_moved = true;
        if (!planned->chunk->chain)
            TRY(dedup_find_twin(&planned->twin, encoder->dedup, whole));
        if (planned->twin)
            continue;
        encoder->meter->reused_bytes -= planned->is_chained ? 0 : whole->raw_size;
        const struct chunk *old = arena_copy(&encoder->plan->arena, whole, sizeof *old);
        TRY(old ? VEC_PUSH(wanted, (struct fetch){.chunk = old, .context = planned}) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

/* That a pack is sparse shows only after the capture has skipped its chunks, so they are
 * copied from it, and checked on the way. */
static int leave_refused_packs(struct encoder *encoder, struct chunk_list *reused)
{
    TRY(list_reused(reused, encoder));
    TRY(reuse_drop_sparse_packs(&encoder->dedup->reuse, reused, encoder->run));
    struct fetch_list wanted = {0};
    struct read_request moving = {.storage = encoder->dedup->reuse.log->storage,
                                  .meter = encoder->meter,
                                  .threads = encoder->workspace->threads,
                                  .take = take_moved,
                                  .damaged = replace_damaged,
                                  .arg = encoder};
    int rc = plan_moves(&wanted, encoder);
    if (rc == CKPT_OK && wanted.count > 0)
        rc = reader_run(&moving, &wanted);
    VEC_FREE(&wanted);
    return rc == CKPT_OK ? list_reused(reused, encoder) : rc;
}

int encoder_run(struct encoder *encoder)
{
    struct chunk_list reused = {0};
    struct guarded_encoder guarded = {.encoder = encoder};
    twins_init(&encoder->twins, encoder->dedup->reuse.log->storage, encoder->packer,
               encoder->meter);
    int rc = parallel_for(encoder->plan->batches.count, encoder->workspace->threads, encode_or_stop,
                          &guarded);
    twins_free(&encoder->twins);
    if (rc == CKPT_OK)
        rc = leave_refused_packs(encoder, &reused);
    rc = packer_finish(encoder->packer, rc);
    if (rc == CKPT_OK)
        rc = reuse_confirm(&encoder->dedup->reuse, &reused);
    VEC_FREE(&reused);
    return rc == CKPT_ECORRUPT ? fail_within(rc, "stored bytes that it would have reused are lost, "
                                                 "and the next save writes them afresh")
                               : rc;
}
