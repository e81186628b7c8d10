/* The steps of a load, with a relay for its parts and another for its chunks. What is on a rank's
 * own disk, or is in remote storage and wanted by it alone, it reads afterwards as usual. */
#include "engine/load/relayed.h"

#include "engine/pipeline/workspace.h"

struct relayed_load {
    ckpt_checkpoint *checkpoint;
    ckpt_load *load;
    struct meter meter;
    struct relay_wants wants;
    struct fetch_list relayed, chained;
    struct chain_batch *batch; /* while its links are what is wanted */
    struct failure own;
    struct scratch scratches[MAX_THREADS];
};

static struct part_place place_of(const ckpt_checkpoint *checkpoint, uint32_t part)
{
    return checkpoint_is_spread(checkpoint)
               ? checkpoint->spread.places[part]
               : (struct part_place){checkpoint->item->save, RELAY_REMOTE};
}

static int take(void *arg, unsigned worker, const struct relay_want *want, const uint8_t *bytes)
{
    struct relayed_load *relayed = arg;
    if (want->is_part)
        return manifest_reader_add_part(
            &relayed->checkpoint->manifest, want->object.rank,
            &(struct buffer){.data = (uint8_t *)bytes, .size = want->size});
    const struct fetch *fetch = want->context;
    const uint8_t *raw;
    TRY(reader_unpack(&raw, fetch->chunk, bytes, &relayed->scratches[worker]));
    return relayed->batch ? chain_batch_take(relayed->batch, fetch, raw)
                          : load_deliver(relayed->load, fetch, raw);
}

static int note_damaged(void *arg, const struct relay_want *want)
{
    const struct relayed_load *relayed = arg;
    if (want->is_part)
        return CKPT_ECORRUPT;
    const struct fetch *fetch = want->context;
    if (!relayed->batch)
        return load_note_lost(relayed->load, fetch, want->object);
    struct chain_job *job = fetch->context;
    return atomic_exchange(&job->has_failed, true)
               ? CKPT_OK
               : load_note_lost(relayed->load, job->fetch, want->object);
}

static int run_relay(struct relayed_load *relayed)
{
    const ckpt_checkpoint *checkpoint = relayed->checkpoint;
    ckpt_run *run = checkpoint->run;
    ckpt_store *remote = checkpoint_is_spread(checkpoint) ? run->mirror_store : checkpoint->store;
    struct relay relay = {.group = &run->group,
                          .disk = run->store->storage,
                          .remote = remote ? remote->storage : NULL,
                          .meter = &relayed->meter,
                          .threads = store_threads(run->store),
                          .take = take,
                          .damaged = note_damaged,
                          .arg = relayed};
    return relay_run(&relay, &relayed->wants, &relayed->own);
}

static int want_parts(bool **needed, struct relayed_load *relayed, const ckpt_piece *pieces,
                      size_t count)
{
    ckpt_checkpoint *checkpoint = relayed->checkpoint;
    const struct root *root = &checkpoint->manifest.root;
    TRY(ckpt_load_begin(&relayed->load, checkpoint));
    ckpt_load *load = relayed->load;
    load->meter = &relayed->meter;
    load->judges = !checkpoint->is_resumed;
    TRY(ckpt_load_add(load, pieces, count));
    TRY(to_device_begin(&load->to_device, &checkpoint->store->shelf, &load->device_context,
                        checkpoint->store->options.timeout_ms));
    TRY(load_mark_parts(needed, load));
    TRY(load_read_own_parts(load, *needed));
    for (uint32_t part = 0; part < root->part_count; part++) {
        struct part_place place = place_of(checkpoint, part);
        if ((*needed)[part] && !manifest_reader_has_part(&checkpoint->manifest, part))
            TRY(VEC_PUSH(&relayed->wants,
                         (struct relay_want){.object = {place.save, part, 0},
                                             .is_part = true,
                                             .server = place.server,
                                             .size = (uint32_t)root->parts[part].size}));
    }
    return CKPT_OK;
}

/* Those that the load would read from other than this rank's own disk. */
static struct fetch_list *distant_chunks(const struct relayed_load *relayed)
{
    return checkpoint_is_spread(relayed->checkpoint) ? &relayed->load->elsewhere
                                                     : &relayed->load->wanted;
}

/* `fetch` is `whole`, or one of its links. */
static int want_stored(struct relayed_load *relayed, const struct fetch *fetch,
                       const struct fetch *whole)
{
    const struct piece_pair *pair = whole->context;
    return VEC_PUSH(&relayed->wants,
                    (struct relay_want){.object = fetch->chunk->pack.id,
                                        .server = place_of(relayed->checkpoint, pair->part).server,
                                        .offset = fetch->chunk->offset,
                                        .size = fetch->chunk->stored_size,
                                        .context = fetch});
}

static int want_chunks(struct relayed_load *relayed, bool *needed)
{
    ckpt_checkpoint *checkpoint = relayed->checkpoint;
    for (uint32_t part = 0; part < checkpoint->manifest.root.part_count; part++)
        needed[part] &= !manifest_reader_has_part(&checkpoint->manifest, part);
    TRY(load_read_other_parts(relayed->load, needed));
    TRY(load_plan(relayed->load));
    if (checkpoint->spool)
        return CKPT_OK;
    relayed->relayed = *distant_chunks(relayed);
    *distant_chunks(relayed) = (struct fetch_list){0};
    TRY(chains_set_apart(&relayed->chained, &relayed->relayed));
    VEC_EACH (fetch, &relayed->relayed)
        TRY(want_stored(relayed, fetch, fetch));
    return CKPT_OK;
}

/* What came from the run's own store, by way of any rank, need not be written again. */
static int take_back(struct relayed_load *relayed)
{
    const ckpt_checkpoint *checkpoint = relayed->checkpoint;
    VEC_EACH (want, &relayed->wants) {
        const struct fetch *fetch = want->context;
        if (want->is_left)
            TRY(VEC_PUSH(distant_chunks(relayed), *fetch));
        else if (!checkpoint_is_spread(checkpoint))
            load_remember(checkpoint, checkpoint->item->save, fetch);
    }
    return CKPT_OK;
}

/* ---- Chains ---- */

static int want_links(struct relayed_load *relayed, const struct fetch_list *links)
{
    VEC_EACH (link, links) {
        const struct chain_job *job = link->context;
        TRY(job->has_failed ? CKPT_OK : want_stored(relayed, link, job->fetch));
    }
    return CKPT_OK;
}

/* The rank reads all of a chain by itself if any link is left to it. */
static int take_back_links(struct relayed_load *relayed)
{
    VEC_EACH (want, &relayed->wants) {
        struct chain_job *job = ((const struct fetch *)want->context)->context;
        if (want->is_left && !atomic_exchange(&job->has_failed, true))
            TRY(VEC_PUSH(distant_chunks(relayed), *job->fetch));
    }
    return CKPT_OK;
}

static int relay_links(struct relayed_load *relayed, const struct fetch_list *links)
{
    struct failure *own = &relayed->own;
    relayed->wants.count = 0;
    if (own->status == CKPT_OK)
        failure_keep(own, want_links(relayed, links));
    TRY(run_relay(relayed));
    if (own->status == CKPT_OK)
        failure_keep(own, take_back_links(relayed));
    return CKPT_OK;
}

static int end_batch(struct relayed_load *relayed)
{
    const ckpt_checkpoint *checkpoint = relayed->checkpoint;
    VEC_EACH (job, &relayed->batch->jobs)
        if (!job->has_failed && !checkpoint_is_spread(checkpoint))
            load_remember(checkpoint, checkpoint->item->save, job->fetch);
    return chain_batch_end(relayed->batch, &relayed->chained);
}

static int relay_batches(struct relayed_load *relayed)
{
    struct failure *own = &relayed->own;
    struct chain_batch *batch = relayed->batch;
    for (size_t next = 0;;) {
        bool any = own->status == CKPT_OK && next < relayed->chained.count;
        TRY(group_any(&relayed->checkpoint->run->group, &any));
        if (!any)
            return CKPT_OK;
        if (own->status == CKPT_OK)
            failure_keep(own, chain_batch_fill(batch, &relayed->chained, &next));
        TRY(relay_links(relayed, &batch->deltas));
        if (own->status == CKPT_OK)
            failure_keep(own, chain_batch_update_held(batch));
        TRY(relay_links(relayed, &batch->bases));
        if (own->status == CKPT_OK)
            failure_keep(own, end_batch(relayed));
    }
}

static int relay_chains(struct relayed_load *relayed)
{
    struct read_request request =
        relayed->load ? load_request(relayed->load) : (struct read_request){0};
    struct chain_batch batch;
    chain_batch_init(&batch, &request);
    relayed->batch = &batch;
    int rc = relay_batches(relayed);
    relayed->batch = NULL;
    chain_batch_free(&batch);
    return rc;
}

/* ---- The whole of it ---- */

static int run_steps(struct relayed_load *relayed, const ckpt_piece *pieces, size_t count)
{
    struct failure *own = &relayed->own;
    bool *needed = NULL;
    failure_keep(own, want_parts(&needed, relayed, pieces, count));
    TRY(run_relay(relayed));
    relayed->wants.count = 0;
    if (own->status == CKPT_OK && needed)
        failure_keep(own, want_chunks(relayed, needed));
    TRY(run_relay(relayed));
    if (own->status == CKPT_OK)
        failure_keep(own, take_back(relayed));
    return relay_chains(relayed);
}

int load_relayed(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count)
{
    struct relayed_load relayed = {.checkpoint = checkpoint};
    struct failure together = {0}, own = {0};
    failure_keep(&together, run_steps(&relayed, pieces, count));
    int rc = failure_raise(together.status != CKPT_OK ? &together : &relayed.own);
    failure_keep(&own, relayed.load ? load_finish(relayed.load, rc) : rc);
    ckpt_load_discard(relayed.load);
    VEC_FREE(&relayed.wants);
    VEC_FREE(&relayed.relayed);
    VEC_FREE(&relayed.chained);
    for (size_t i = 0; i < COUNT_OF(relayed.scratches); i++)
        scratch_free(&relayed.scratches[i]);
    TRY(failure_raise(&together));
    return group_agree(&checkpoint->run->group, failure_raise(&own));
}
