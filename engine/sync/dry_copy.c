/* Estimating what a copy would send, and taking it through admission. */
#include "engine/sync/dry_copy.h"

#include "engine/pipeline/manifest_reader.h"
#include "engine/pipeline/reuse.h"

struct estimate {
    struct map *sent;
    struct meter *meter;
    const struct save_request *request;
    ckpt_list *latest;
};

static int count_chunk(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    const struct estimate *estimate = arg;
    bool is_there = map_get(estimate->sent, &chunk->check, sizeof chunk->check);
    estimate->meter->total_bytes += chunk->raw_size;
    estimate->meter->done_bytes += chunk->raw_size;
    estimate->meter->written_bytes += is_there ? 0 : chunk->stored_size;
    return reuse_suits(&piece->entry, chunk)
               ? map_mark(estimate->sent, &chunk->check, sizeof chunk->check)
               : CKPT_OK;
}

static int count_chunks(struct estimate estimate, ckpt_store *store, const struct list_item *item)
{
    struct manifest_reader manifest;
    int rc = manifest_reader_open_whole(&manifest, store->storage, item->save, &item->root,
                                        &estimate.meter->cancel);
    if (rc == CKPT_OK)
        rc = manifest_reader_each_chunk(&manifest, count_chunk, &estimate);
    manifest_reader_close(&manifest);
    return rc;
}

static int look_for_latest(void *arg, struct state *state)
{
    const struct estimate *estimate = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, estimate->request->description.run));
    const struct checkpoint_state *latest = run_last(run, true);
    return latest && latest->root.size > 0 ? list_add(estimate->latest, run, latest) : CKPT_OK;
}

static int estimate_bytes(struct estimate estimate, ckpt_store *from, ckpt_store *to,
                          const struct list_item *item)
{
    TRY(list_new(&estimate.latest));
    struct estimate there = {.sent = estimate.sent, .meter = &(struct meter){0}};
    int rc = log_look(&to->log, look_for_latest, &estimate, NULL);
    if (rc == CKPT_OK && estimate.latest->checkpoints.count > 0)
        rc = count_chunks(there, to, estimate.latest->checkpoints.items);
    ckpt_list_free(estimate.latest);
    TRY(rc == CKPT_ECORRUPT ? CKPT_OK : rc);
    return count_chunks(estimate, from, item);
}

static int compose_begin(void *request, struct state *state, struct record *record)
{
    return admit_begin(request, state, record);
}

static int compose_commit(void *arg, struct state *state, struct record *record)
{
    struct save_request *request = arg;
    record->description = request->description;
    return admit_commit(request, state, record);
}

int dry_copy(bool *copied, ckpt_store *from, ckpt_store *to, const struct list_item *item,
             struct save_request *request, struct map *sent, struct meter *meter)
{
    TRY(store_append(to, compose_begin, request, NULL));
    if (request->is_needless)
        return CKPT_OK;
    if (item)
        TRY(estimate_bytes((struct estimate){sent, meter, request, NULL}, from, to, item));
    TRY(store_append(to, compose_commit, request, NULL));
    *copied = true;
    return CKPT_OK;
}
