/* The caller's side of a save: checking what it says, and capturing its data. */
#include "engine/ops/save.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum {
    BLOCKING_RING_BYTES = 256 << 20
};

/* Whatever is wrong with the options, it leaves a save that can tell the other ranks so. */
static int copy_options(ckpt_save *save, int64_t step, const ckpt_save_options *given)
{
    const ckpt_run *run = save->run;
    arena *memory = &save->work.memory;
    intent *wish = &save->change.wish;
    *wish = (intent){
        .purpose = run_is_job(run) ? SAVE_FOR_JOB : SAVE_FOR_IMPORT,
        .said = {.run = run->name,
                 .metadata = "",
                 .facts = {.base_run = "",
                           .attachment = "",
                           .world_size = run->ranks.comm.world_size}},
        .memory = memory,
    };
    if (step < 0)
        return fail(CKPT_EINVAL, "the step %" PRId64 " is negative", step);
    wish->said.facts.step = step;
    ckpt_save_options options;
    TRY(options_copy(&options, sizeof options, given, "ckpt_save_options"));
    TRY(flags_check(options.flags, CKPT_SAVE_OVERWRITE | CKPT_SAVE_BLOCKING | CKPT_SAVE_BEST_ONLY));
    save->flags = options.flags;
    wish->said.facts.best_only = options.flags & CKPT_SAVE_BEST_ONLY;
    wish->overwrite = options.flags & CKPT_SAVE_OVERWRITE;
    TRY(metrics_copy(&wish->said.facts.metrics, options.metrics, options.metric_count, memory));
    TRY(tags_copy(&wish->said.tags, options.tags, options.tag_count, memory));
    if (options.metadata)
        TRY(metadata_check(options.metadata));
    if (options.metadata && !(wish->said.metadata = arena_strdup(memory, options.metadata)))
        return CKPT_ENOMEM;
    if (options.base && !(wish->base_address = arena_strdup(memory, options.base)))
        return CKPT_ENOMEM;
    return CKPT_OK;
}

static void release_save(void *arg)
{
    ckpt_save *save = arg;
    if (--save->references > 0)
        return;
    if (save->staged)
        stage_free(&save->ring);
    dedup_free(&save->finder);
    transaction_free(&save->change);
    gather_free(&save->haul);
    plan_free(&save->work);
    run_release(save->run);
    mem_free(save);
}

static int save_new(ckpt_save **out, ckpt_run *run)
{
    ckpt_save *save = *out = mem_alloc(1, sizeof *save);
    if (!save)
        return CKPT_ENOMEM;
    save->references = 1;
    save->run = run_retain(run);
    save->change.store = run->store;
    dedup_init(&save->finder, &run->store->log, run_is_job(run) ? &run->seen : NULL, NULL);
    return CKPT_OK;
}

int ckpt_save_begin(ckpt_save **save, ckpt_run *run, int64_t step, const ckpt_save_options *options)
{
    REQUIRE(save);
    *save = NULL;
    TRY(run_check(run));
    ckpt_save *begun;
    TRY(save_new(&begun, run));
    int rc = failure_keep(&begun->refused, copy_options(begun, step, options));
    /* Among several ranks the failure waits for the submit, where all of them hear of it. */
    if (rc != CKPT_OK && run->ranks.comm.world_size == 1) {
        release_save(begun);
        return rc;
    }
    *save = begun;
    return CKPT_OK;
}

int ckpt_save_add(ckpt_save *save, const ckpt_piece *pieces, size_t count)
{
    REQUIRE(save);
    TRY(store_check(save->run->store));
    for (size_t i = 0; i < count && save->refused.status == CKPT_OK; i++) {
        ckpt_piece piece;
        int rc = piece_read(&piece, pieces, i);
        failure_keep(&save->refused, rc == CKPT_OK
                                         ? plan_add(&save->work, &piece, save->run->ranks.comm.rank)
                                         : rc);
    }
    return failure_raise(&save->refused);
}

void ckpt_save_discard(ckpt_save *save)
{
    if (save && save->run->store->owner == getpid())
        release_save(save);
}

/* A job's saves share the end of their names, which shows when its `job` text is used again. */
enum {
    JOB_MARK_AT = 8
};

typedef struct job_search {
    const ckpt_run *run;
    bool found;
} job_search;

static int note_save(void *arg, uid save)
{
    job_search *search = arg;
    search->found |= memcmp(save.bytes + JOB_MARK_AT, search->run->token.bytes + JOB_MARK_AT,
                            sizeof save - JOB_MARK_AT) == 0;
    return CKPT_OK;
}

/* Rank 0 may have begun a save by the time that another rank looks, but cannot have committed it.
 */
static int look_for_job(void *arg, state *now)
{
    job_search *search = arg;
    run_state *run;
    TRY(state_find_run(&run, now, search->run->name));
    if (!run)
        return CKPT_OK;
    VEC_EACH (saved, &run->checkpoints)
        note_save(search, saved->facts.id);
    if (search->run->ranks.comm.rank != 0)
        return CKPT_OK;
    VEC_EACH (open, &now->open)
        note_save(search, open->save);
    return run_each_ended_save(run, note_save, search);
}

int save_check_job_is_new(const ckpt_run *run)
{
    job_search search = {run, false};
    TRY(log_look(&run->store->log, look_for_job, &search, NULL));
    if (!search.found)
        return CKPT_OK;
    return fail(CKPT_EEXISTS,
                "run \"%s\" has been saved to under this `job` text before: give each start of a "
                "job a new one",
                run->name);
}

/* Every rank derives the same name without a word between them. */
static int name_save(ckpt_save *save)
{
    ckpt_run *run = save->run;
    intent *wish = &save->change.wish;
    struct {
        uid token;
        uint64_t count;
    } seed = {run->token, run->saves++};
    chunk_address digest;
    TRY(chunk_address_of(&digest, &seed, sizeof seed));
    wish->save = run->token;
    memcpy(&wish->save, &digest, group_is_apart(&run->ranks) ? JOB_MARK_AT : sizeof wish->save);
    wish->said.facts.id = wish->save;
    wish->said.facts.created_ms = clock_wall_ms();
    wish->job = run->job;
    wish->mirrored = mirror_last_seen(run->copy);
    wish->awaits_mirror = run->copy != NULL;
    wish->sets_policy = run->sets_policy && !run->policy_stored;
    wish->rules = run->rules;
    return CKPT_OK;
}

/* A blocking save reads host memory in place. What it cannot reach there passes through a ring of
 * modest size. */
static int lay_out(ckpt_save *save)
{
    ckpt_run *run = save->run;
    if (run_is_blind(run))
        return CKPT_OK;
    if (run_gathers(run))
        TRY(gather_assign(&save->haul, &save->work));
    TRY(plan_cut(&save->work));
    size_t limit = run->space.ring_limit;
    if (save->flags & CKPT_SAVE_BLOCKING) {
        if (!save->work.origin.cuda && !run_gathers(run))
            return CKPT_OK;
        limit = min_u64(limit, max_u64(run->space.ring.size, BLOCKING_RING_BYTES));
    }
    save->staged = true;
    TRY(stage_init(&save->ring, &save->work, &save->finder, &run->space, limit));
    return feeder_prepare(&run->feed, &save->ring, run->store->options.timeout_ms);
}

/* From here on the other ranks expect this one's part, so a failure is left for the writing to
 * tell. */
static int prepare(ckpt_save *save)
{
    ckpt_run *run = save->run;
    int rc = ckpt_run_wait(run, CKPT_FOREVER);
    if (rc != CKPT_OK)
        error_prefix("the previous save failed");
    else
        rc = failure_raise(&save->refused);
    /* Only rank 0 appends to the log, which is where this is otherwise checked. */
    if (rc == CKPT_OK && (run->store->options.flags & CKPT_STORE_READ_ONLY))
        rc = store_prepare_write(run->store, NULL);
    /* Ranks that cannot confer must all count this save, or their names would never agree again. */
    if (group_is_apart(&run->ranks)) {
        save->refused = (failure){0};
        failure_keep(&save->refused, rc);
    } else {
        int64_t step = save->change.wish.said.facts.step;
        TRY(run_gathers(run) ? gather_plan(&save->haul, run, &save->work, step, rc)
                             : group_share(&run->ranks, rc, step, &save->work));
    }
    TRY(name_save(save));
    /* A stuck save still has the run, so not even this one's failure can be written beside it. */
    if (rc != CKPT_OK)
        return run->in_flight ? failure_raise(&save->refused) : CKPT_OK;
    run->requested = false;
    run->saved_at_ms = clock_steady_ms();
    failure_keep(&save->refused, lay_out(save));
    return CKPT_OK;
}

static int write_in_background(ckpt_op *op, void *arg)
{
    return save_commit(arg, op);
}

void save_stop_capture(ckpt_save *save)
{
    if (!save->staged)
        return;
    stage_stop(&save->ring);
    feeder_join(&save->run->feed);
}

static int start_writing(ckpt_save *save)
{
    save->references++;
    int rc = op_start(&save->run->in_flight, write_in_background, release_save, save);
    if (rc != CKPT_OK)
        save_stop_capture(save);
    return rc;
}

/* The hubs write while the data arrives, but no rank finishes its part until all have agreed that
 * they sent what they should. They hear of a failure here, and not from the operation. */
static int capture_by_gather(ckpt_save *save)
{
    ckpt_run *run = save->run;
    stage *ring = save->staged ? &save->ring : NULL;
    if (ring)
        stage_hold(ring);
    failure result = {0};
    int rc = run_is_blind(run) ? op_stand_in(&run->in_flight) : start_writing(save);
    rc = gather_move(&save->haul, ring, rc == CKPT_OK ? failure_raise(&save->refused) : rc);
    if (failure_keep(&result, rc) == CKPT_OK) {
        if (ring)
            stage_approve(ring);
        run->untold = run->seat_count < run->ranks.comm.world_size;
        if (save->flags & CKPT_SAVE_BLOCKING)
            run_join(run);
        return CKPT_OK;
    }
    if (ring)
        stage_fail(ring, rc);
    if (run->in_flight && run_is_blind(run))
        op_conclude(run->in_flight, rc, "");
    if (run->in_flight) {
        /* Rank 0 may be waiting for us in a collective, so we must not wait for its outcome. */
        if (run->gate.broken.status != CKPT_OK && !group_leads(&run->ranks))
            ckpt_op_cancel(run->in_flight);
        op_mark_seen(run->in_flight);
        op_detach(run->in_flight, run->store->io);
    }
    return failure_raise(&result);
}

/* A failed capture fails the operation, which is where every rank hears of it. */
static int capture(ckpt_save *save)
{
    ckpt_run *run = save->run;
    const plan *work = &save->work;
    bool copies = save->staged && save->refused.status == CKPT_OK;
    if (copies)
        feeder_start(&run->feed, &save->ring);
    TRY(start_writing(save));
    if (copies)
        stage_capture(&save->ring);
    /* A fence that fails has waited for the copy itself, so the save is sound. */
    if (!copies || (save->flags & CKPT_SAVE_BLOCKING))
        op_join(run->in_flight, CKPT_FOREVER);
    else if (work->prompt_batches > work->host_batches)
        feeder_fence(&run->feed, FEED_PROMPT_QUEUED, work->origin.stream);
    return CKPT_OK;
}

static int submit(ckpt_op **op, ckpt_save *save)
{
    int64_t started_us = clock_steady_us();
    ckpt_run *run = save->run;
    TRY(run_check(run));
    TRY(prepare(save));
    TRY(run_gathers(run) ? capture_by_gather(save) : capture(save));
    if (save->refused.status != CKPT_OK && group_is_apart(&run->ranks)) {
        op_take_unseen(run->in_flight);
        return failure_raise(&save->refused);
    }
    op_detach(run->in_flight, run->store->io);
    op_meter(run->in_flight)->stall_us = (uint64_t)(clock_steady_us() - started_us);
    if (op)
        *op = op_retain(run->in_flight);
    return CKPT_OK;
}

int ckpt_save_submit(ckpt_op **op, ckpt_save *save)
{
    if (op)
        *op = NULL;
    REQUIRE(save);
    TRY(store_check(save->run->store));
    int rc = submit(op, save);
    release_save(save);
    return rc;
}

int ckpt_run_save(ckpt_run *run, int64_t step, const ckpt_piece *pieces, size_t count,
                  const ckpt_save_options *options)
{
    ckpt_save *save;
    TRY(ckpt_save_begin(&save, run, step, options));
    save->flags |= CKPT_SAVE_BLOCKING;
    ckpt_save_add(save, pieces, count); /* submitting returns its failure */
    TRY(ckpt_save_submit(NULL, save));
    return ckpt_run_wait(run, CKPT_FOREVER);
}

int save_begin_import(ckpt_save **save, ckpt_store *store, const char *run, int64_t step,
                      const ckpt_save_options *options)
{
    *save = NULL;
    TRY(store_check(store));
    ckpt_run *own;
    TRY(run_new_private(&own, store, run));
    int rc = ckpt_save_begin(save, own, step, options);
    run_release(own);
    return rc;
}

int save_begin_attachment(ckpt_save **save, ckpt_store *store, const char *address,
                          const char *name)
{
    *save = NULL;
    REQUIRE(address);
    TRY(label_check(name, "an attachment"));
    /* The run's real name, like the step, comes from the checkpoint when the save begins. */
    TRY(save_begin_import(save, store, "attachment", 0, NULL));
    intent *wish = &(*save)->change.wish;
    wish->purpose = SAVE_FOR_ATTACHMENT;
    wish->owner_address = arena_strdup(wish->memory, address);
    wish->said.facts.attachment = arena_strdup(wish->memory, name);
    if (wish->owner_address && wish->said.facts.attachment)
        return CKPT_OK;
    release_save(*save);
    *save = NULL;
    return CKPT_ENOMEM;
}

int save_run_inline(ckpt_save *save, ckpt_op *op)
{
    save->flags |= CKPT_SAVE_BLOCKING;
    failure result = {0};
    if (failure_keep(&result, prepare(save)) == CKPT_OK)
        failure_keep(&result, save_commit(save, op));
    release_save(save);
    return failure_raise(&result);
}
