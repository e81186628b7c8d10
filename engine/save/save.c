/* The caller's side of a save: checking what it says, naming it, and submitting it. internal.h has
 * the whole path and the states.
 *
 * One save of a run is in flight at a time. Every rank must make the same collective calls and
 * count the same saves, so a rank's own failure does not end its save early: the save is refused,
 * and goes on until the others have heard. */
#include "engine/save/internal.h"

#include "engine/run/open.h"
#include "engine/run/settle.h"
#include "engine/save/capture.h"
#include "engine/save/shares.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static int save_new(ckpt_save **out, ckpt_run *run)
{
    ckpt_save *save = *out = mem_alloc(1, sizeof *save);
    if (!save)
        return CKPT_ENOMEM;
    save->references = 1;
    save->run = run_retain(run);
    save->transaction.store = run->store;
    dedup_init(&save->dedup, &run->store->log,
               run_is_job(run) || store_saves_deltas(run->store) ? &run->cache : NULL, NULL);
    return CKPT_OK;
}

void save_release(void *arg)
{
    ckpt_save *save = arg;
    if (--save->references > 0)
        return;
    if (save->state == SAVE_STAGED)
        stage_free(&save->stage);
    dedup_free(&save->dedup);
    transaction_free(&save->transaction);
    gather_free(&save->gather);
    plan_free(&save->plan);
    run_release(save->run);
    mem_free(save);
}

/* Refuses the save if `status` is a failure, and returns `status`. The first cause is kept. */
static int save_refuse(ckpt_save *save, int status)
{
    assert(status == CKPT_OK || save->state == SAVE_DESCRIBING || save->state == SAVE_REFUSED);
    if (failure_keep(&save->refusal, status) != CKPT_OK)
        save->state = SAVE_REFUSED;
    return status;
}

/* ---- Describing ---- */

/* Whatever is wrong with the options, it leaves a save that can tell the other ranks so. */
static int copy_options(ckpt_save *save, int64_t step, const ckpt_save_options *given)
{
    const ckpt_run *run = save->run;
    struct arena *arena = &save->plan.arena;
    struct save_request *request = &save->transaction.request;
    *request = (struct save_request){
        .purpose = run_is_job(run) ? SAVE_FOR_JOB : SAVE_FOR_IMPORT,
        .description = {.run = run->name,
                        .metadata = "",
                        .summary = {.base_run = "",
                                    .attachment = "",
                                    .world_size = run->group.comm.world_size}},
        .arena = arena,
    };
    if (step < 0)
        return fail(CKPT_EINVAL, "the step %" PRId64 " is negative", step);
    request->description.summary.step = step;
    ckpt_save_options options;
    TRY(options_copy(&options, sizeof options, given, "ckpt_save_options"));
    TRY(flags_check(options.flags, CKPT_SAVE_OVERWRITE | CKPT_SAVE_BLOCKING | CKPT_SAVE_BEST_ONLY));
    save->flags = options.flags;
    request->description.summary.best_only = options.flags & CKPT_SAVE_BEST_ONLY;
    request->overwrite = options.flags & CKPT_SAVE_OVERWRITE;
    TRY(metrics_copy(&request->description.summary.metrics, options.metrics, options.metric_count,
                     arena));
    TRY(tags_copy(&request->description.tags, options.tags, options.tag_count, arena));
    if (options.metadata)
        TRY(metadata_check(options.metadata));
    if (options.metadata &&
        !(request->description.metadata = arena_strdup(arena, options.metadata)))
        return CKPT_ENOMEM;
    if (options.base && !(request->base_address = arena_strdup(arena, options.base)))
        return CKPT_ENOMEM;
    return CKPT_OK;
}

int ckpt_save_begin(ckpt_save **save, ckpt_run *run, int64_t step, const ckpt_save_options *options)
{
    REQUIRE(save);
    *save = NULL;
    TRY(run_check(run));
    ckpt_save *begun;
    TRY(save_new(&begun, run));
    int rc = save_refuse(begun, copy_options(begun, step, options));
    /* Among several ranks the failure waits for the submit, where all of them hear of it. */
    if (rc != CKPT_OK && run->group.comm.world_size == 1) {
        save_release(begun);
        return rc;
    }
    *save = begun;
    return CKPT_OK;
}

static int add_pieces(ckpt_save *save, const ckpt_piece *pieces, size_t count)
{
    if (count > CKPT_MAX_ENTRIES - save->plan.sources.count)
        return fail(CKPT_ELIMIT, "a save has more than the limit of %d pieces", CKPT_MAX_ENTRIES);
    for (size_t i = 0; i < count; i++) {
        ckpt_piece piece;
        TRY(piece_read(&piece, pieces, i));
        TRY(plan_add(&save->plan, &piece, save->run->group.comm.rank));
    }
    return CKPT_OK;
}

int ckpt_save_add(ckpt_save *save, const ckpt_piece *pieces, size_t count)
{
    REQUIRE(save);
    TRY(store_check(save->run->store));
    if (save->state == SAVE_DESCRIBING)
        save_refuse(save, add_pieces(save, pieces, count));
    return save_check(save);
}

void ckpt_save_discard(ckpt_save *save)
{
    if (save && save->run->store->owner == getpid())
        save_release(save);
}

/* ---- Submitting ---- */

/* Every rank derives the same name without communicating. */
static int name_save(ckpt_save *save)
{
    ckpt_run *run = save->run;
    struct save_request *request = &save->transaction.request;
    struct {
        struct uid token;
        uint64_t count;
    } seed = {run->token, run->saves++};
    struct sha256 digest;
    TRY(sha256_of(&digest, &seed, sizeof seed));
    request->save = run->token;
    memcpy(&request->save, &digest,
           group_lacks_collectives(&run->group) ? JOB_MARK_AT : sizeof request->save);
    request->save.bytes[0] = run_first_byte(run->name);
    request->description.summary.id = request->save;
    request->description.summary.created_ms = clock_wall_ms();
    request->job = run->job;
    request->mirrored = mirror_last_seen(run->mirror);
    if (run->blind_step >= 0 &&
        (!request->mirrored.has_checkpoints || run->blind_step > request->mirrored.latest_step)) {
        request->mirrored.has_checkpoints = true;
        request->mirrored.latest_step = run->blind_step;
    }
    request->awaits_mirror = run->mirror != NULL;
    request->prunes = true;
    return CKPT_OK;
}

static int agree_on_save(ckpt_save *save, int status)
{
    ckpt_run *run = save->run;
    int64_t step = save->transaction.request.description.summary.step;
    return run_gathers(run)
               ? gather_plan(&save->gather, &run->gather, &run->group, &save->plan, step, status)
               : replica_map_update(&run->map, &run->group, &save->plan, step, status);
}

/* The ranks hear of the previous save's failure in the collective that every save has. Only then do
 * they need a second one, for this save to go on. */
static int agree_after_previous(ckpt_save *save, struct failure *previous, int status)
{
    bool failed_before = previous->status != CKPT_OK;
    struct failure first = {0};
    if (failure_keep(&first, agree_on_save(save, failed_before ? failure_raise(previous)
                                                               : status)) == CKPT_OK ||
        group_any(&save->run->group, &failed_before) != CKPT_OK || !failed_before)
        return failure_raise(&first);
    *previous = first;
    return agree_on_save(save, save_check(save));
}

/* From here on the other ranks expect this one's part, so a failure is left for the writing to
 * tell. `previous` gets the failure of the save before, which does not stop this one. */
static int prepare(ckpt_save *save, struct failure *previous)
{
    ckpt_run *run = save->run;
    int rc = ckpt_run_wait(run, CKPT_FOREVER);
    if (rc != CKPT_OK) {
        error_prefix("the previous save failed");
        if (run->in_flight)
            save_refuse(save, rc);
        else
            failure_keep(previous, rc);
    }
    /* Only rank 0 appends to the log, which is where this is otherwise checked. */
    if (run->store->options.flags & CKPT_STORE_READ_ONLY)
        save_refuse(save, store_check_writable(run->store));
    /* Ranks that lack collectives must all count this save, or their names would never agree
     * again. */
    if (!group_lacks_collectives(&run->group))
        TRY(agree_after_previous(save, previous, save_check(save)));
    TRY(name_save(save));
    rc = run_has_nodes(run) ? shares_admit(save) : CKPT_OK;
    if (rc != CKPT_OK)
        return fail_within(rc, "saving %s@%" PRId64, run->name,
                           save->transaction.request.description.summary.step);
    /* A stuck save still has the run, so not even this one's failure can be written beside it. */
    if (save->state == SAVE_REFUSED)
        return run->in_flight ? save_check(save) : CKPT_OK;
    run->requested = false;
    run->saved_at_ms = clock_steady_ms();
    save_refuse(save, capture_lay_out(save));
    return CKPT_OK;
}

static int submit(ckpt_save *save, struct failure *previous)
{
    save->submitted_us = clock_steady_us();
    ckpt_run *run = save->run;
    TRY(run_check(run));
    TRY(prepare(save, previous));
    TRY(capture_run(save));
    if (save->state == SAVE_REFUSED && group_lacks_collectives(&run->group)) {
        op_take_unseen(run->in_flight);
        return save_check(save);
    }
    op_detach(run->in_flight, run->store->storage);
    if (run_has_nodes(run) && (save->flags & CKPT_SAVE_BLOCKING))
        settle_outcome(run, CKPT_FOREVER);
    op_meter(run->in_flight)->stall_us = (uint64_t)(clock_steady_us() - save->submitted_us);
    return CKPT_OK;
}

static int report_submit(const struct failure *previous, int status)
{
    if (previous->status == CKPT_OK)
        return status;
    if (status == CKPT_OK)
        return fail(previous->status, "%s; this save has been submitted all the same",
                    previous->message);
    return fail_within(previous->status, "%s; and this save failed too", previous->message);
}

int ckpt_save_submit(ckpt_op **op, ckpt_save *save)
{
    if (op)
        *op = NULL;
    REQUIRE(save);
    TRY(store_check(save->run->store));
    struct failure previous = {0};
    int rc = report_submit(&previous, submit(save, &previous));
    if (rc == CKPT_OK && op)
        *op = op_retain(save->run->in_flight);
    save_release(save);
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

/* ---- Saves within a larger operation ---- */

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
    struct save_request *request = &(*save)->transaction.request;
    request->purpose = SAVE_FOR_ATTACHMENT;
    request->owner_address = arena_strdup(request->arena, address);
    request->description.summary.attachment = arena_strdup(request->arena, name);
    if (request->owner_address && request->description.summary.attachment)
        return CKPT_OK;
    save_release(*save);
    *save = NULL;
    return CKPT_ENOMEM;
}

int save_run_inline(ckpt_save *save, ckpt_op *op)
{
    save->flags |= CKPT_SAVE_BLOCKING;
    struct failure result = {0};
    if (failure_keep(&result, prepare(save, &(struct failure){0})) == CKPT_OK)
        failure_keep(&result, save_write(save, op));
    save_release(save);
    return failure_raise(&result);
}
