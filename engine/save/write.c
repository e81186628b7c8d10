/* The background side of a save: each rank writes its packs and its part, and rank 0 commits.
 * save_write, at the end, leads on rank 0 and follows on the others. On node-local disks each
 * node's first rank has rank 0's role there, and ends by holding the node's share.
 *
 * No rank writes before the begin record, and each object is durable before anything names it. This
 * thread runs no collectives: the ranks hear from each other through the store. However the save
 * ends, the capture is stopped, or the caller would wait for room in the ring for ever. */
#include "engine/admin/mirror_link.h"
#include "engine/nodes/converge.h"
#include "engine/pipeline/encoder.h"
#include "engine/ranks/collect_parts.h"
#include "engine/ranks/signals.h"
#include "engine/repair/after_save.h"
#include "engine/run/committed.h"
#include "engine/run/resolve.h"
#include "engine/save/import_bases.h"
#include "engine/save/internal.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/damage.h"
#include "engine/store/gc.h"
#include "engine/store/recovery.h"

#include <assert.h>
#include <inttypes.h>

void capture_stop(ckpt_save *save)
{
    if (save->state != SAVE_STAGED)
        return;
    stage_stop(&save->stage);
    from_device_join(&save->run->from_device);
}

/* ---- Every rank: its packs, then its part ---- */

static struct part new_part(const ckpt_save *save)
{
    return (struct part){.step = save->transaction.request.description.summary.step,
                         .rank = save->run->part_number,
                         .world_size = save->run->part_count};
}

static int write_packs(ckpt_save *save)
{
    ckpt_run *run = save->run;
    ckpt_store *store = run->store;
    struct encoder encoder = {
        .plan = &save->plan,
        .stage = save_ring(save),
        .dedup = &save->dedup,
        .workspace = &run->workspace,
        .meter = save->transaction.meter,
        .compress = !(store->options.flags & CKPT_STORE_NO_COMPRESSION),
        .makes_deltas = store_saves_deltas(store),
        .crosses_trust =
            !run_is_job(run) || !(storage_traits(store->storage)->caps & CKPT_CAP_FILESYSTEM),
        .run = save->transaction.request.description.run,
    };
    struct pack_id first = {save->transaction.request.save, run->part_number, 0};
    TRY(packer_new(&encoder.packer, store->storage, &run->workspace, first,
                   store->options.min_free_bytes, encoder.meter));
    struct failure result = {0};
    if (failure_keep(&result, encoder_run(&encoder)) == CKPT_ECORRUPT)
        chunk_cache_drop_sources(&run->cache); /* so the next save copies and compares everything */
    const struct reuse *reuse = &save->dedup.reuse;
    damage_forbid_reuse(store, first.save, reuse->found_damaged.items, reuse->found_damaged.count);
    return failure_raise(&result);
}

/* Makes this rank's chunks and then its part durable. `object` gets the part's bytes. */
static int write_share(ckpt_save *save, struct buffer *object)
{
    ckpt_store *store = save->run->store;
    TRY(save_check(save));
    TRY(read_back_finish(&save->run->read_back, &save->dedup.reuse, &save->transaction.reuse_set,
                         &save->run->cache));
    TRY(dedup_admit(&save->dedup, &save->transaction.reuse_set));
    if (run_leads_store(save->run))
        catalog_sync_follow(store, CATALOG_SYNC_CHUNKS);
    save->dedup.catalog = store_catalog(store);
    TRY(write_packs(save));
    /* No save follows an import, so it makes room for the assembly, where memory peaks. */
    bool is_last_use = !run_is_job(save->run) && save->state == SAVE_IN_PLACE;
    if (is_last_use)
        workspace_free(&save->run->workspace);
    if (save->state == SAVE_STAGED)
        TRY(stage_await_approval(&save->stage));
    struct part own = new_part(save);
    TRY(plan_list(&own, &save->plan));
    TRY(transaction_put_part(&save->transaction, &own, object));
    if (is_last_use) {

        VEC_FREE(&save->plan.sources);
        VEC_FREE(&save->plan.chunks);
    }
    return CKPT_OK;
}

/* ---- Rank 0: begin, write, collect the parts, commit ---- */

/* Before the save begins, and so before it fences the run's job. */
static int check_takeover_early(ckpt_save *save)
{
    ckpt_run *run = save->run;
    struct save_request *request = &save->transaction.request;
    if (!predecessors_may_take_over(request))
        return CKPT_OK;
    struct known_outline *own = &run->predecessors.own;
    outline_free(&own->outline);
    own->id = (struct uid){0};
    VEC_EACH (source, &save->plan.sources)
        TRY(outline_add(&own->outline, &source->entry));
    outline_finish(&own->outline);
    return predecessors_check_takeover(&run->predecessors, run->store, request,
                                       run->group.comm.world_size == 1,
                                       &save->transaction.meter->cancel);
}

/* A job's first save records the run's mirror on each disk, before there is anything to send. A
 * node's disk also gets the policy, since a drain may be the first to send its share. */
static int link_mirror(const ckpt_save *save)
{
    ckpt_run *run = save->run;
    const struct save_request *request = &save->transaction.request;
    if (!run->mirror || request->job.has_saved)
        return CKPT_OK;
    if (!run_has_nodes(run))
        return mirror_link(run->mirror, request->job.last);
    TRY(converge_policy(&run->nodes, request->job.generation));
    return mirror_link_write(run->store, run->name, store_address(run->mirror_store), NULL, 0);
}

/* The ranks whose parts this one's store is to have. */
static struct part_wait local_parts(const ckpt_run *run)
{
    const struct node_map *map = &run->nodes.map;
    return run_has_nodes(run) ? (struct part_wait){.parts = node_ranks(map, map->index),
                                                   .part_count = node_size(map, map->index)}
                              : (struct part_wait){.part_count = run->part_count};
}

static void blame_own_rank(const ckpt_run *run)
{
    if (!run_has_nodes(run)) /* where the ranks name the one that failed when they settle */
        error_prefix("rank 0");
}

/* Every rank has written a part for this save, so none is still waiting on an earlier one. */
static void remove_earlier_signals(ckpt_run *run)
{
    VEC_EACH (earlier, &run->signalled) {
        signal_remove(run->store, *earlier, SIGNAL_BEGIN);
        signal_remove(run->store, *earlier, SIGNAL_OUTCOME);
    }
    run->signalled.count = 0;
}

static int commit_assembly(ckpt_save *save, struct assembly *assembly)
{
    ckpt_run *run = save->run;
    struct transaction *transaction = &save->transaction;
    struct save_request *request = &transaction->request;
    const cancel_flag *cancel = &transaction->meter->cancel;
    TRY(assembly_finish(assembly));
    if (request->purpose == SAVE_FOR_SHARE && uid_is_set(request->same_step))
        TRY(predecessors_compare(&run->unsettled.repeats, run->store, request, assembly, cancel));
    if (request->purpose == SAVE_FOR_ATTACHMENT || request->purpose == SAVE_FOR_SHARE)
        return transaction_commit(transaction, assembly);
    struct recovery recovery = {
        .store = run->store, .run = run->name, .awaits_mirror = request->awaits_mirror};
    if (uid_is_set(run->last_save))
        TRY(recovery_of_own_save(&recovery, run->last_save, cancel));
    TRY(predecessors_place(&run->predecessors, run->store, request, assembly, cancel));
    request->policy_request = run->job_policy.request;
    TRY(job_policy_look_back(&request->policy_request, run->store, run->name, cancel));
    return transaction_commit(transaction, assembly);
}

static int write_and_commit(ckpt_save *save)
{
    struct transaction *transaction = &save->transaction;
    struct part_wait wait = local_parts(save->run);
    struct buffer object = {0};
    struct assembly assembly;
    int rc = assembly_begin(&assembly, transaction->request.save, &transaction->request.description,
                            save->run->part_count);
    assembly.writers = save->run->gather.writer_set.part_ranks.items;
    if (rc == CKPT_OK)
        rc = write_share(save, &object);
    if (rc != CKPT_OK && save->run->group.comm.world_size > 1)
        blame_own_rank(save->run);
    if (rc == CKPT_OK)
        rc = assembly_add(&assembly, save->run->part_number, &object);
    buffer_free(&object);
    if (rc == CKPT_OK && wait.part_count > 1 &&
        (rc = collect_parts(transaction, &assembly, &wait)) == CKPT_OK)
        remove_earlier_signals(save->run);
    if (rc == CKPT_OK)
        rc = commit_assembly(save, &assembly);
    assembly_free(&assembly);
    return rc;
}

static int lead(ckpt_save *save)
{
    struct transaction *transaction = &save->transaction;
    bool followed = local_parts(save->run).part_count > 1;
    int rc = save_check(save);
    if (rc == CKPT_OK)
        rc = check_takeover_early(save);
    if (rc == CKPT_OK)
        rc = link_mirror(save);
    if (rc == CKPT_OK) {
        resolve_mirrored_base(save->run, &transaction->request);
        rc = transaction_begin(transaction, save->dedup.cache);
    } else if (followed) {
        blame_own_rank(save->run);
    }
    const struct summary *summary = &transaction->request.description.summary;
    bool begun = rc == CKPT_OK && transaction->state == TRANSACTION_OPEN;
    if (begun && !summary->claims_at_commit)
        mirror_claim(save->run->mirror, &transaction->request);
    if (begun && followed)
        rc = signal_send(transaction, SIGNAL_BEGIN, false, CKPT_OK);
    bool announced = begun && rc == CKPT_OK;
    if (announced)
        rc = write_and_commit(save);
    capture_stop(save);

    struct failure result = {0};
    failure_keep(&result, transaction_end(transaction, rc));
    if (summary->claims_at_commit && transaction->state == TRANSACTION_COMMITTED) {
        request_take_claim(&transaction->request);
        mirror_claim(save->run->mirror, &transaction->request);
    }
    if (followed) {
        /* If this is lost, the others learn the outcome from the log when their wait runs out. */
        signal_send(transaction, announced ? SIGNAL_OUTCOME : SIGNAL_BEGIN, true,
                    failure_raise(&result));
        (void)VEC_PUSH(&save->run->signalled, transaction->request.save);
    }
    return failure_raise(&result);
}

/* ---- The other ranks: await the begin, write, await the outcome ---- */

/* A note in place of the part lets rank 0 fail the save at once. It must not replace a part that
 * arrived although its put failed, since rank 0 may have committed that. */
static int leave_note(ckpt_save *save, const struct failure *cause)
{
    struct part note = new_part(save);
    note.status = cause->status;
    note.message = cause->message;
    return transaction_offer_part(&save->transaction, &note);
}

static int follow(ckpt_save *save)
{
    struct transaction *transaction = &save->transaction;
    uint32_t rank = save->run->group.comm.rank;
    int rc = signal_await_begin(transaction);
    if (transaction_has_ended(transaction))
        return rc;
    /* Rank 0 looks at the log while it waits for parts, so an abort there tells it the cause. */
    if (rc != CKPT_OK)
        return transaction_end(transaction, fail_within(rc, "rank %" PRIu32, rank));

    mirror_claim(save->run->mirror, &transaction->request);
    transaction_prepare(transaction);
    struct buffer object = {0};
    struct failure own = {0};
    failure_keep(&own, write_share(save, &object));
    capture_stop(save);
    bool answered = own.status == CKPT_OK || leave_note(save, &own) == CKPT_OK;
    buffer_free(&object);
    if (answered)
        rc = signal_await_outcome(transaction);
    if (!transaction_has_ended(transaction)) {
        /* Rank 0 cannot be heard, or cannot hear us. An abort in the log settles it for both. */
        if (own.status != CKPT_OK)
            rc = fail(own.status, "rank %" PRIu32 ": %s", rank, own.message);
        return transaction_end(transaction, rc);
    }
    struct failure result = {0};
    failure_keep(&result, rc);
    if (transaction->state == TRANSACTION_ABORTED)
        gc_aborted(transaction->store, transaction->request.save, save->run->part_number);
    return failure_raise(&result);
}

/* ---- After the commit ---- */

static void remember_chunks(const ckpt_save *save)
{
    ckpt_run *run = save->run;
    const struct save_request *request = &save->transaction.request;
    const struct summary *summary = &request->description.summary;
    run->cache.turn++;
    chunk_cache_clear(&run->cache);
    chunk_cache_add_source(&run->cache, run->name, summary, request->save);
    VEC_EACH (planned, &save->plan.chunks)
        if (planned->own)
            chunk_cache_add_chunk(&run->cache, request->save, planned->chunk,
                                  planned_position(planned));
    read_back_start(&run->read_back, run->store, &run->cache);
}

/* ---- The whole of it ---- */

int save_write(ckpt_save *save, ckpt_op *op)
{
    assert(save->state != SAVE_DESCRIBING);
    ckpt_run *run = save->run;
    const struct save_request *request = &save->transaction.request;
    bool leads = run_leads_store(run);
    save->transaction.meter = save->dedup.reuse.meter = op_meter(op);
    op_meter(op)->total_bytes += save->plan.own_bytes;
    if (request->purpose == SAVE_FOR_IMPORT && store_saves_deltas(run->store))
        import_bases_find(run, request->description.summary.step, &op_meter(op)->cancel);
    int rc = leads ? lead(save) : follow(save);
    capture_stop(save);
    if (request->purpose != SAVE_FOR_SHARE) {
        run->job.generation = request->job.generation;
        run->job.claim = request->job.claim;
    }
    if (rc != CKPT_OK && request->purpose == SAVE_FOR_JOB)
        return fail_within(rc, "saving %s@%" PRId64, run->name, request->description.summary.step);
    TRY(rc);
    struct uid id = request->description.summary.id;
    if (run_is_job(run))
        remember_chunks(save);
    if (request->purpose == SAVE_FOR_SHARE) {
        /* A second save of a step may turn out to repeat the first. */
        if (!uid_is_set(request->same_step))
            mirror_offer(run->mirror, (struct mirror_offer){id, OFFER_EARLY});
        return CKPT_OK;
    }
    op_set_id(op, uid_hex(id).text);
    run_note_commit(run, request, op, save->submitted_us);
    if (leads && run_is_job(run))
        repair_after_save(run->store, request->save, &run->repaired, op_meter(op));
    return CKPT_OK;
}
