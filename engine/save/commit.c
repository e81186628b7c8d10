/* The background side of a save: each rank writes its packs and its part, and rank 0 commits.
 * save_commit, at the end, leads on rank 0 and follows on the others.
 *
 * No rank writes before the begin record, and each object is durable before anything names it. This
 * thread runs no collectives: the ranks hear from each other through the store. However the save
 * ends, the capture is stopped, or the caller would wait for room in the ring for ever. */
#include "engine/pipeline/encoder.h"
#include "engine/ranks/collect_parts.h"
#include "engine/ranks/signals.h"
#include "engine/repair/after_save.h"
#include "engine/run/resolve.h"
#include "engine/save/internal.h"
#include "engine/state/retention.h"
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
    stage_stop(&save->ring);
    from_device_join(&save->run->feed);
}

/* ---- Every rank: its packs, then its part ---- */

static struct part new_part(const ckpt_save *save)
{
    return (struct part){.step = save->change.wish.said.facts.step,
                         .rank = save->run->seat,
                         .world_size = save->run->seat_count};
}

static int write_packs(ckpt_save *save)
{
    ckpt_run *run = save->run;
    ckpt_store *store = run->store;
    struct encoder job = {
        .work = &save->work,
        .ring = save_ring(save),
        .finder = &save->finder,
        .space = &run->space,
        .progress = save->change.progress,
        .compress = !(store->options.flags & CKPT_STORE_NO_COMPRESSION),
        .run = save->change.wish.said.run,
    };
    struct pack_id first = {save->change.wish.save, run->seat, 0};
    TRY(packer_new(&job.packs, store->io, &run->space, first, store->options.min_free_bytes,
                   job.progress));
    struct failure result = {0};
    if (failure_keep(&result, encoder_run(&job)) == CKPT_ECORRUPT)
        chunk_cache_clear(&run->seen); /* so that the next save copies and compares everything */
    const struct reuse *rule = &save->finder.rule;
    damage_bar(store, first.save, rule->found_damaged.items, rule->found_damaged.count);
    return failure_raise(&result);
}

/* Makes this rank's chunks and then its part durable. `object` gets the part's bytes. */
static int write_share(ckpt_save *save, struct buffer *object)
{
    ckpt_store *store = save->run->store;
    TRY(save_check(save));
    TRY(read_back_finish(&save->run->read_back, &save->finder.rule, &save->change.pass,
                         &save->run->seen));
    TRY(dedup_admit(&save->finder, &save->change.pass));
    if (save->run->ranks.comm.rank == 0)
        catalog_sync_follow(store, CATALOG_SYNC_CHUNKS);
    save->finder.index = store_catalog(store);
    TRY(write_packs(save));
    /* No save follows an import, so it makes room for the assembly, where memory peaks. */
    bool is_last_use = !run_is_job(save->run) && save->state == SAVE_IN_PLACE;
    if (is_last_use)
        workspace_free(&save->run->space);
    if (save->state == SAVE_STAGED)
        TRY(stage_await_approval(&save->ring));
    struct part own = new_part(save);
    TRY(plan_list(&own, &save->work));
    TRY(transaction_put_part(&save->change, &own, object));
    if (is_last_use) {
        map_free(&save->finder.first_rows);
        VEC_FREE(&save->work.sources);
        VEC_FREE(&save->work.cuts);
    }
    return CKPT_OK;
}

/* ---- Rank 0: begin, write, collect the parts, commit ---- */

/* Before the save begins, and so before it fences the run's job. */
static int check_takeover_early(ckpt_save *save)
{
    ckpt_run *run = save->run;
    struct save_request *wish = &save->change.wish;
    if (!predecessors_may_take_over(wish))
        return CKPT_OK;
    struct known_outline *own = &run->outlines.own;
    outline_free(&own->shape);
    own->id = (struct uid){0};
    VEC_EACH (each, &save->work.sources)
        TRY(outline_add(&own->shape, &each->entry));
    outline_finish(&own->shape);
    return predecessors_check_takeover(&run->outlines, run->store, wish,
                                       run->ranks.comm.world_size == 1,
                                       &save->change.progress->cancel);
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

static int commit_assembly(ckpt_save *save, struct assembly *whole)
{
    ckpt_run *run = save->run;
    struct transaction *change = &save->change;
    struct save_request *wish = &change->wish;
    const cancel_flag *cancel = &change->progress->cancel;
    TRY(assembly_finish(whole));
    if (wish->purpose == SAVE_FOR_ATTACHMENT)
        return transaction_commit(change, whole);
    struct recovery terms = {
        .store = run->store, .run = run->name, .awaits_mirror = wish->awaits_mirror};
    if (uid_is_set(run->last_save))
        TRY(recovery_of_own_save(&terms, run->last_save, cancel));
    TRY(predecessors_place(&run->outlines, run->store, wish, whole, cancel));
    wish->keeping = run->keeping.request;
    TRY(job_policy_look_back(&wish->keeping, run->store, run->name, cancel));
    return transaction_commit(change, whole);
}

static int write_and_commit(ckpt_save *save)
{
    struct transaction *change = &save->change;
    uint32_t part_count = save->run->seat_count;
    struct buffer object = {0};
    struct assembly whole;
    int rc = assembly_begin(&whole, change->wish.save, &change->wish.said, part_count);
    whole.writers = save->run->gather.staff.seats.items;
    if (rc == CKPT_OK)
        rc = write_share(save, &object);
    if (rc != CKPT_OK && save->run->ranks.comm.world_size > 1)
        error_prefix("rank 0");
    if (rc == CKPT_OK)
        rc = assembly_add(&whole, 0, &object);
    buffer_free(&object);
    if (rc == CKPT_OK && part_count > 1 && (rc = collect_parts(change, &whole)) == CKPT_OK)
        remove_earlier_signals(save->run);
    if (rc == CKPT_OK)
        rc = commit_assembly(save, &whole);
    assembly_free(&whole);
    return rc;
}

static int lead(ckpt_save *save)
{
    struct transaction *change = &save->change;
    bool followed = save->run->seat_count > 1;
    int rc = save_check(save);
    if (rc == CKPT_OK)
        rc = check_takeover_early(save);
    if (rc == CKPT_OK) {
        resolve_mirrored_base(save->run, &change->wish);
        rc = transaction_begin(change, save->finder.seen);
        mirror_claim(save->run->copy, change->wish.job.generation);
    } else if (followed) {
        error_prefix("rank 0");
    }
    bool begun = rc == CKPT_OK && change->state == TRANSACTION_OPEN;
    if (begun && followed)
        rc = signal_send(change, SIGNAL_BEGIN, false, CKPT_OK);
    bool announced = begun && rc == CKPT_OK;
    if (announced)
        rc = write_and_commit(save);
    capture_stop(save);

    struct failure result = {0};
    failure_keep(&result, transaction_end(change, rc));
    if (change->wish.said.facts.claims && change->state == TRANSACTION_COMMITTED) {
        change->wish.job.generation = change->wish.said.facts.generation;
        mirror_claim(save->run->copy, change->wish.job.generation);
    }
    if (followed) {
        /* If this is lost, the others learn the outcome from the log when their wait runs out. */
        signal_send(change, announced ? SIGNAL_OUTCOME : SIGNAL_BEGIN, true,
                    failure_raise(&result));
        (void)VEC_PUSH(&save->run->signalled, change->wish.save);
    }
    return failure_raise(&result);
}

/* ---- The other ranks: await the begin, write, await the outcome ---- */

/* A note in place of the part lets rank 0 fail the save at once. It must not replace a part that
 * arrived although its put failed, since rank 0 may have committed that. */
static int leave_note(ckpt_save *save, const struct failure *cause, struct buffer *object)
{
    struct part note = new_part(save);
    note.save = save->change.wish.save;
    note.status = cause->status;
    note.message = cause->message;
    TRY(part_encode(object, &note));
    int rc = storage_put(save->run->store->io, key_of_part(note.save, note.rank).text,
                         &(ckpt_bytes){object->data, object->size}, 1,
                         CKPT_PUT_IF_ABSENT | CKPT_PUT_ESSENTIAL, NULL);
    return rc == CKPT_EEXISTS ? CKPT_OK : rc;
}

static int follow(ckpt_save *save)
{
    struct transaction *change = &save->change;
    uint32_t rank = save->run->ranks.comm.rank;
    int rc = signal_await_begin(change);
    if (transaction_has_ended(change))
        return rc;
    /* Rank 0 looks at the log while it waits for parts, so an abort there tells it the cause. */
    if (rc != CKPT_OK)
        return transaction_end(change, fail_within(rc, "rank %" PRIu32, rank));

    transaction_prepare(change);
    struct buffer object = {0};
    struct failure own = {0};
    failure_keep(&own, write_share(save, &object));
    capture_stop(save);
    bool answered = own.status == CKPT_OK || leave_note(save, &own, &object) == CKPT_OK;
    buffer_free(&object);
    if (answered)
        rc = signal_await_outcome(change);
    if (!transaction_has_ended(change)) {
        /* Rank 0 cannot be heard, or cannot hear us. An abort in the log settles it for both. */
        if (own.status != CKPT_OK)
            rc = fail(own.status, "rank %" PRIu32 ": %s", rank, own.message);
        return transaction_end(change, rc);
    }
    struct failure result = {0};
    failure_keep(&result, rc);
    if (change->state == TRANSACTION_ABORTED)
        gc_aborted(change->store, change->wish.save, save->run->seat);
    return failure_raise(&result);
}

/* ---- After the commit ---- */

static void remember(const ckpt_save *save)
{
    ckpt_run *run = save->run;
    const struct save_request *wish = &save->change.wish;
    const struct summary *facts = &wish->said.facts;
    if (run->ranks.comm.rank == 0)
        job_policy_observe(&run->keeping, run->store, run->name, true);
    if (!run_is_job(run))
        return;
    /* Saving an earlier step again does not take the job back to it. */
    if (!uid_is_set(wish->same_step) || facts->step >= run->job.last_step) {
        run->job.last_step = facts->step;
        run->job.last = facts->id;
    }
    run->job.has_saved = true;
    run->job.lineage = facts->lineage;
    run->last_save = wish->save;
    run->seen.turn++;
    chunk_cache_clear(&run->seen);
    chunk_cache_add_source(&run->seen, run->name, facts->id, wish->save);
    VEC_EACH (each, &save->work.cuts)
        if (each->own)
            chunk_cache_add_chunk(&run->seen, wish->save, each->row);
    read_back_start(&run->read_back, run->store, &run->seen);
}

struct commit_notice {
    const struct save_request *wish;
    struct uid id;
    ckpt_list *list; /* the checkpoint, then the best one */
    ckpt_commit_event event;
};

static int look_at_commit(void *arg, struct state *now)
{
    struct commit_notice *news = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, news->wish->said.run));
    const struct checkpoint_state *saved = run ? run_find(run, news->id) : NULL;
    if (!saved)
        return fail(CKPT_ENOTFOUND, "the store was replaced");
    TRY(list_add(news->list, run, saved));
    const ckpt_rule *rule = policy_best_rule(run->rules, NULL);
    struct ranking best = {0};
    int rc = rule ? retention_rank(&best, run, rule) : CKPT_OK;
    if (rc == CKPT_OK && rule && best.count > 0) {
        news->event.best_value = best.items[0].value;
        news->event.best_count = best.count;
        news->event.best_metric = arena_strdup(&news->list->memory, rule->metric);
        rc = news->event.best_metric
                 ? list_add(news->list, run, run_find(run, best.items[0].facts->id))
                 : CKPT_ENOMEM;
    }
    VEC_FREE(&best);
    return rc;
}

static void notify_commit(const ckpt_save *save, struct uid id)
{
    const ckpt_run *run = save->run;
    const struct save_request *wish = &save->change.wish;
    struct commit_notice news = {
        .wish = wish, .id = id, .event.removed_count = wish->removed_count};
    if (list_new(&news.list) == CKPT_OK &&
        log_look_from(&run->store->log, 0, look_at_commit, &news, NULL) == CKPT_OK) {
        if (*wish->said.metadata)
            news.list->checkpoints.items[0].info.metadata = wish->said.metadata;
        news.event.saved = ckpt_list_get(news.list, 0);
        news.event.best = ckpt_list_get(news.list, 1);
        uint64_t stall_us = save->change.progress->stall_us; /* 0 while the caller is still held */
        news.event.elapsed_us = (uint64_t)(clock_steady_us() - save->submitted_us);
        news.event.stall_us = stall_us ? stall_us : news.event.elapsed_us;
        run->options.on_commit(run->options.on_commit_arg, &news.event);
    } else {
        store_warn(run->store, "the commit callback was not called: %s", ckpt_error_message());
    }
    ckpt_list_free(news.list);
}

/* ---- The whole of it ---- */

int save_commit(ckpt_save *save, ckpt_op *op)
{
    assert(save->state != SAVE_DESCRIBING);
    ckpt_run *run = save->run;
    const struct save_request *wish = &save->change.wish;
    bool leads = run->ranks.comm.rank == 0;
    save->change.progress = save->finder.rule.progress = op_meter(op);
    op_meter(op)->total_bytes += save->work.own_bytes;
    int rc = leads ? lead(save) : follow(save);
    capture_stop(save);
    run->job.generation = wish->job.generation;
    if (rc != CKPT_OK && wish->purpose == SAVE_FOR_JOB)
        return fail_within(rc, "saving %s@%" PRId64, run->name, wish->said.facts.step);
    TRY(rc);
    struct uid id = wish->said.facts.id;
    op_set_id(op, uid_hex(id).text);
    remember(save);
    mirror_wake(run->copy);
    if (leads && run->options.on_commit)
        notify_commit(save, id);
    if (leads && run_is_job(run))
        repair_after_save(run->store, wish->save, &run->mended, op_meter(op));
    return CKPT_OK;
}
