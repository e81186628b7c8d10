#include "engine/pipeline/encoder.h"

#include "base/pool.h"
#include "engine/pipeline/reader.h"

static int raw_bytes(const uint8_t **raw, const struct planned_chunk *each, struct scratch *own)
{
    *raw = each->staged ? each->staged : view_direct(&each->from->memory, each->local);
    if (*raw)
        return CKPT_OK;
    TRY(pages_reserve(&own->raw, CHUNK_BYTES));
    *raw = own->raw.data;
    return view_read(&each->from->memory, each->local, own->raw.data, each->row->raw_size);
}

static int pack_chunk(struct encoder *job, const struct planned_chunk *each, const uint8_t *raw,
                      struct scratch *own)
{
    size_t size = each->row->raw_size;
    const ckpt_entry *entry = &each->from->entry;
    struct encoded form = {
        .codec = CODEC_RAW, .size = size, .part_count = 1, .parts = {{raw, size}}};
    if (job->compress) {
        struct coder *codec;
        TRY(scratch_coder(&codec, own));
        TRY(coder_encode(codec, &form, entry->kind == CKPT_TENSOR ? entry->dtype : CKPT_DTYPE_NONE,
                         raw, size));
    }
    enum pack_class lane =
        each->from->flags & CKPT_PIECE_FROZEN ? PACK_CLASS_STEADY : PACK_CLASS_CHANGING;
    return packer_add(job->packs, each->row, &form,
                      reuse_suits(entry, each->row) ? lane : PACK_CLASS_SINGLE_USE);
}

static int encode_chunk(struct encoder *job, struct planned_chunk *each, struct scratch *own)
{
    struct chunk *row = each->row;
    if (each->placed || (each->hashed && !each->own))
        return CKPT_OK;
    const uint8_t *raw;
    TRY(raw_bytes(&raw, each, own));
    if (!each->hashed)
        row->check = checksum_of(raw, row->raw_size);
    const ckpt_entry *entry = &each->from->entry;
    each->placed = each->own && reuse_suits(entry, row) && dedup_recall(job->finder, row);
    if (each->placed || !each->own)
        return CKPT_OK;
    TRY(chunk_address_of(&row->address, raw, row->raw_size));
    TRY(dedup_find(&each->twin, job->finder, entry, row, raw, own));
    return each->twin ? CKPT_OK : pack_chunk(job, each, raw, own);
}

static int encode_batch(void *arg, unsigned worker, size_t index)
{
    struct encoder *job = arg;
    const struct batch *group = &job->work->batches.items[index];
    TRY(cancel_check(&job->progress->cancel));
    if (job->ring)
        TRY(stage_await(job->ring, index));
    for (size_t i = 0; i < group->count; i++) {
        struct planned_chunk *each = &job->work->cuts.items[group->first + i];
        TRY(encode_chunk(job, each, &job->space->scratches[worker]));
        uint32_t size = each->own ? each->row->raw_size : 0;
        job->progress->done_bytes += size;
        job->progress->reused_bytes += each->placed || each->twin ? size : 0;
    }
    if (job->ring)
        stage_release(job->ring, index);
    return CKPT_OK;
}

struct guarded_encoder {
    struct encoder *job;
    atomic_bool failed;
};

/* Other encoders may be waiting for a batch that has no room until this one is released. Stopping
 * the stage wakes them with a cancellation, which must not hide the failure that caused it. */
static int encode_or_stop(void *arg, unsigned worker, size_t index)
{
    struct guarded_encoder *all = arg;
    int rc = encode_batch(all->job, worker, index);
    if (rc == CKPT_OK || atomic_exchange(&all->failed, true))
        return CKPT_OK;
    if (all->job->ring)
        stage_stop(all->job->ring);
    return rc;
}

/* ---- Leaving old packs ---- */

static bool lies_in_old_pack(const struct planned_chunk *each)
{
    return each->placed || each->twin == each->row;
}

static int list_reused(struct chunk_list *rows, const struct plan *work)
{
    rows->count = 0;
    VEC_EACH (each, &work->cuts)
        if (lies_in_old_pack(each))
            TRY(VEC_PUSH(rows, each->row));
    return CKPT_OK;
}

static int take_moved(void *arg, const struct fetch *wanted, const uint8_t *stored,
                      const uint8_t *raw)
{
    (void)raw;
    const struct planned_chunk *each = wanted->context;
    return packer_add_stored(((struct encoder *)arg)->packs, each->row, wanted->row, stored,
                             PACK_CLASS_STEADY);
}

/* Without a ring the caller is still waiting, so its memory has the good bytes. */
static int replace_damaged(void *arg, const struct fetch *wanted, struct location place)
{
    struct encoder *job = arg;
    const struct planned_chunk *each = wanted->context;
    TRY(reuse_note_damage(&job->finder->rule, place));
    if (job->ring)
        return fail_within(CKPT_ECORRUPT, "%s: %s", entry_label(&each->from->entry).text,
                           key_of_pack(place.pack).text);
    struct scratch own = {0};
    const uint8_t *raw;
    int rc = raw_bytes(&raw, each, &own);
    if (rc == CKPT_OK)
        rc = pack_chunk(job, each, raw, &own);
    scratch_free(&own);
    return rc;
}

static int plan_moves(struct fetch_list *wanted, struct encoder *job)
{
    VEC_EACH (each, &job->work->cuts) {
        if (!lies_in_old_pack(each) || reuse_allows(&job->finder->rule, each->row))
            continue;
        each->placed = false;
        TRY(dedup_find_twin(&each->twin, job->finder, each->row));
        if (each->twin)
            continue;
        job->progress->reused_bytes -= each->row->raw_size;
        const struct chunk *old = arena_copy(&job->work->memory, each->row, sizeof *old);
        TRY(old ? VEC_PUSH(wanted, (struct fetch){.row = old, .context = each}) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

/* That a pack is sparse shows only after the capture has skipped its chunks, so they are
 * copied from it, and checked on the way. */
static int leave_refused_packs(struct encoder *job, struct chunk_list *reused)
{
    TRY(list_reused(reused, job->work));
    TRY(reuse_drop_sparse_packs(&job->finder->rule, reused, job->run));
    struct fetch_list wanted = {0};
    struct read_request moving = {.io = job->finder->rule.log->io,
                                  .progress = job->progress,
                                  .threads = job->space->threads,
                                  .take = take_moved,
                                  .damaged = replace_damaged,
                                  .arg = job};
    int rc = plan_moves(&wanted, job);
    if (rc == CKPT_OK && wanted.count > 0)
        rc = reader_run(&moving, &wanted);
    VEC_FREE(&wanted);
    return rc == CKPT_OK ? list_reused(reused, job->work) : rc;
}

int encoder_run(struct encoder *job)
{
    struct chunk_list reused = {0};
    struct guarded_encoder all = {.job = job};
    int rc = parallel_for(job->work->batches.count, job->space->threads, encode_or_stop, &all);
    if (rc == CKPT_OK)
        rc = leave_refused_packs(job, &reused);
    rc = packer_finish(job->packs, rc);
    if (rc == CKPT_OK)
        rc = reuse_confirm(&job->finder->rule, &reused);
    VEC_FREE(&reused);
    return rc == CKPT_ECORRUPT ? fail_within(rc, "stored bytes that it would have reused are lost, "
                                                 "and the next save writes them afresh")
                               : rc;
}
