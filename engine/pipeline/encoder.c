#include "engine/pipeline/encoder.h"

static int raw_bytes(const uint8_t **raw, const cut *each, scratch *own)
{
    *raw = each->staged ? each->staged : view_direct(&each->from->memory, each->local);
    if (*raw)
        return CKPT_OK;
    TRY(pages_reserve(&own->raw, CHUNK_BYTES));
    *raw = own->raw.data;
    return view_read(&each->from->memory, each->local, own->raw.data, each->row->raw_size);
}

static int pack_cut(encoding *job, const cut *each, const uint8_t *raw, scratch *own)
{
    size_t size = each->row->raw_size;
    const ckpt_entry *entry = &each->from->entry;
    encoded form = {.codec = CODEC_RAW, .size = size, .part_count = 1, .parts = {{raw, size}}};
    if (job->compress) {
        coder *codec;
        TRY(scratch_coder(&codec, own));
        TRY(coder_encode(codec, &form, entry->kind == CKPT_TENSOR ? entry->dtype : CKPT_DTYPE_NONE,
                         raw, size));
    }
    return packer_add(job->packs, each->row, &form, each->from->flags & CKPT_PIECE_FROZEN);
}

static int encode_cut(encoding *job, cut *each, scratch *own)
{
    chunk *row = each->row;
    if (each->placed || (each->hashed && !each->own))
        return CKPT_OK;
    const uint8_t *raw;
    TRY(raw_bytes(&raw, each, own));
    if (!each->hashed)
        row->check = checksum_of(raw, row->raw_size);
    each->placed = each->own && dedup_recall(job->finder, row);
    if (each->placed || !each->own)
        return CKPT_OK;
    TRY(chunk_address_of(&row->address, raw, row->raw_size));
    TRY(dedup_find(&each->twin, job->finder, row, raw, own));
    return each->twin ? CKPT_OK : pack_cut(job, each, raw, own);
}

static int encode_batch(void *arg, unsigned worker, size_t index)
{
    encoding *job = arg;
    const batch *group = &job->work->batches.items[index];
    TRY(cancel_check(&job->progress->cancel));
    if (job->ring)
        TRY(stage_await(job->ring, index));
    for (size_t i = 0; i < group->count; i++) {
        cut *each = &job->work->cuts.items[group->first + i];
        TRY(encode_cut(job, each, &job->space->scratches[worker]));
        uint32_t size = each->own ? each->row->raw_size : 0;
        job->progress->done_bytes += size;
        job->progress->reused_bytes += each->placed || each->twin ? size : 0;
    }
    if (job->ring)
        stage_release(job->ring, index);
    return CKPT_OK;
}

typedef struct guarded {
    encoding *job;
    atomic_bool failed;
} guarded;

/* Other encoders may be waiting for a batch that has no room until this one is released. Stopping
 * the stage wakes them with a cancellation, which must not hide the failure that caused it. */
static int encode_or_stop(void *arg, unsigned worker, size_t index)
{
    guarded *all = arg;
    int rc = encode_batch(all->job, worker, index);
    if (rc == CKPT_OK || atomic_exchange(&all->failed, true))
        return CKPT_OK;
    if (all->job->ring)
        stage_stop(all->job->ring);
    return rc;
}

int encoder_run(encoding *job)
{
    guarded all = {.job = job};
    return parallel_for(job->work->batches.count, job->space->threads, encode_or_stop, &all);
}
