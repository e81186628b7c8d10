/* Composing the begin and commit records of each kind of save. A job is fenced, and can save no
 * more, once a newer generation has taken over its run. */
#include "engine/state/admission.h"

#include "engine/state/retention.h"
#include "engine/state/run_patterns.h"

#include <inttypes.h>
#include <string.h>

enum {
    UNFINISHED_COPY_LIFE_MS = 24 * 60 * 60 * 1000,
    DELIVERED_SHARE_LIFE_MS = 7 * UNFINISHED_COPY_LIFE_MS
};

static uint64_t newest_generation(const struct save_request *request, const struct run_state *run)
{
    return max_u64(run->generation, request->mirrored.generation);
}

static bool has_yielded(const struct save_request *request)
{
    return uid_equal(request->mirrored.claim, request->job.claim) && request->mirrored.has_yielded;
}

/* What the mirror has given the job, or 0. */
static uint64_t granted_generation(const struct save_request *request)
{
    return uid_equal(request->mirrored.claim, request->job.claim) ? request->mirrored.granted : 0;
}

static int fail_erased(const struct run_state *run)
{
    return fail(CKPT_ECONFLICT, "run \"%s\" has been removed meanwhile", run->name);
}

int job_check_run_stands(const struct run_state *run, uint64_t number)
{
    return number != 0 && run->erased_at > number ? fail_erased(run) : CKPT_OK;
}

static int fail_superseded(const struct save_request *request, const struct run_state *run)
{
    uint64_t granted = granted_generation(request);
    if (request->job.generation < run->erased_generation ||
        (granted != 0 && granted < request->mirrored.erased_generation))
        return fail_erased(run);
    if (has_yielded(request))
        return fail(CKPT_ECONFLICT,
                    "another job took over run \"%s\" in the mirror before this one reached it, so "
                    "this job can save no more",
                    run->name);
    return fail(CKPT_ECONFLICT,
                "a newer job has taken over run \"%s\" (generation %" PRIu64
                ", and this job has %" PRIu64 "), so this job can save no more",
                run->name, newest_generation(request, run), request->job.generation);
}

static bool is_superseded(const struct save_request *request, const struct run_state *run)
{
    uint64_t own = request->job.generation, granted = granted_generation(request);
    bool is_job = request->purpose == SAVE_FOR_JOB || request->purpose == SAVE_FOR_SHARE;
    return is_job && own != 0 &&
           (run->generation > own || has_yielded(request) ||
            (granted != 0 && request->mirrored.generation > granted));
}

/* The checkpoint that this job already has at the step: one that it saved, or the one that it
 * resumed from if nothing has come after that. Imports share the job's generation, so a step that
 * the job has not reached is never its own. */
static const struct checkpoint_state *find_same_step(const struct save_request *request,
                                                     const struct run_state *run)
{
    const struct job_history *job = &request->job;
    if (job->has_saved && request->description.summary.step > job->last_step)
        return NULL;
    const struct checkpoint_state *latest = run_last(run, false);
    const struct checkpoint_state *checkpoint = NULL;
    VEC_EACH (saved, &run->checkpoints) {
        bool is_last = saved == latest && uid_equal(saved->summary.id, job->last);
        bool own = is_last || (job->has_saved && saved->summary.generation == job->generation);
        if (own && saved->summary.step == request->description.summary.step &&
            saved->state == CKPT_STATE_LIVE && !summary_is_share(&saved->summary))
            checkpoint = saved;
    }
    return checkpoint;
}

const char *job_advice(const struct job_history *job)
{
    bool has_forked = uid_is_set(job->last) && !job->has_resumed && !job->has_saved;
    return has_forked ? "this job has forked from another run. To go on from this run's latest "
                        "checkpoint once it has one, resume with start_from; to start it over "
                        "from the other, ask to overwrite"
                      : "resume first, use a new run, or ask to overwrite";
}

static int fail_behind(const struct save_request *request, const struct run_state *run,
                       int64_t latest_step)
{
    const struct job_history *job = &request->job;
    if (job->has_resumed && !job->has_saved)
        return fail(
            CKPT_EEXISTS,
            "run \"%s\" was resumed from step %" PRId64 ", so step %" PRId64
            " was not saved: count on from the resumed step, use a new run, or ask to overwrite",
            run->name, job->last_step, request->description.summary.step);
    bool is_elsewhere = !job->has_saved && !run_last(run, false);
    return fail(CKPT_EEXISTS,
                "run \"%s\" is at step %" PRId64 " already%s, so step %" PRId64
                " was not saved: %s",
                run->name, job->has_saved ? job->last_step : latest_step,
                is_elsewhere && request->mirrored.has_checkpoints ? " in its mirror" : "",
                request->description.summary.step, job_advice(job));
}

static int admit_job(struct save_request *request, const struct run_state *run,
                     struct record *record)
{
    const struct job_history *job = &request->job;
    struct summary *summary = &request->description.summary;
    if (is_superseded(request, run))
        return fail_superseded(request, run);
    TRY(job_check_run_stands(run, job->resumed_at));
    const struct checkpoint_state *first = request->overwrite ? NULL : find_same_step(request, run);
    request->same_step = first ? first->summary.id : (struct uid){0};

    const struct checkpoint_state *latest = run_last(run, false);
    int64_t latest_step = latest ? latest->summary.step : -1;
    if (request->mirrored.has_checkpoints && request->mirrored.latest_step > latest_step)
        latest_step = request->mirrored.latest_step;
    bool continues = job->has_saved || job->has_resumed;
    bool behind =
        !first && (continues ? summary->step < job->last_step : summary->step <= latest_step);
    if (behind && !request->overwrite)
        return fail_behind(request, run, latest_step);

    summary->parent = job->last;
    bool claims = job->generation == 0 || behind;
    summary->claim = claims ? request->save : job->claim;
    summary->generation = claims ? newest_generation(request, run) + 1
                                 : max_u64(job->generation, granted_generation(request));
    record->generation = request->description.summary.claims_at_commit ? 0 : summary->generation;
    return CKPT_OK;
}

/* Two jobs may have chosen the same generation from what they saw of this disk. */
static int admit_share(const struct save_request *request, const struct run_state *run,
                       struct record *record)
{
    const struct summary *summary = &request->description.summary;
    if (is_superseded(request, run) || (run->generation == summary->generation &&
                                        run_granted_generation(run, summary->claim) == 0))
        return fail_superseded(request, run);
    record->generation = summary->generation;
    record->claim = summary->claim;
    return CKPT_OK;
}

/* For a new checkpoint whose generation and step are set. */
static void place_in_history(struct save_request *request, const struct run_state *run)
{
    struct summary *summary = &request->description.summary;
    summary->lineage = uid_is_set(request->job.lineage) ? request->job.lineage : run_lineage(run);
    if (!uid_is_set(summary->lineage))
        summary->lineage = summary->id;
    summary->revision = 0;
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint->summary.generation == summary->generation &&
            checkpoint->summary.step == summary->step)
            summary->revision = checkpoint->summary.revision + 1;
}

/* Whether a copy would add nothing, or undo a removal that it has not seen. */
static bool is_there(const struct save_request *request, const struct run_state *run)
{
    const struct checkpoint_state *checkpoint = run_find(run, request->description.summary.id);
    return checkpoint && (!uid_equal(checkpoint->references.save, request->replaced_save) ||
                          (!checkpoint_exists(checkpoint) && !request->restores));
}

static int check_step_is_free(const struct save_request *request, const struct run_state *run)
{
    int64_t step = request->description.summary.step;
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint_exists(checkpoint) && checkpoint->summary.step == step &&
            !request->overwrite)
            return fail(CKPT_EEXISTS,
                        "%s@%" PRId64 " exists already: choose another step, or ask to overwrite",
                        run->name, step);
    return CKPT_OK;
}

static int resolve_base(struct save_request *request, struct state *state)
{
    struct resolved_ref base;
    int rc = refs_resolve(&base, state, request->base_address, 0);
    if (rc != CKPT_OK)
        return fail_within(rc, "the base");
    request->description.summary.base = base.checkpoint->summary.id;
    request->description.summary.base_run = arena_strdup(request->arena, base.run->name);
    return request->description.summary.base_run ? CKPT_OK : CKPT_ENOMEM;
}

static int resolve_owner(struct save_request *request, struct state *state)
{
    struct resolved_ref owner;
    TRY(refs_resolve(&owner, state, request->owner_address, REF_REMOVED_TOO | REF_HELD_SHARE_TOO));
    struct summary *summary = &request->description.summary;
    summary->parent = owner.checkpoint->summary.id;
    summary->step = owner.checkpoint->summary.step;
    summary->generation = owner.checkpoint->summary.generation;
    request->description.run = arena_strdup(request->arena, owner.run->name);
    return request->description.run ? CKPT_OK : CKPT_ENOMEM;
}

static int check_still_held(const struct save_request *request, const struct run_state *run)
{
    const struct checkpoint_state *checkpoint = run_find(run, request->description.summary.id);
    if (checkpoint && checkpoint_exists(checkpoint) &&
        uid_equal(checkpoint->references.save, request->replaced_save))
        return CKPT_OK;
    return fail(CKPT_ECONFLICT, "it was removed or mended meanwhile");
}

int admit_begin(struct save_request *request, struct state *state, struct record *record)
{
    if (request->purpose == SAVE_FOR_ATTACHMENT)
        TRY(resolve_owner(request, state));
    if (request->base_address)
        TRY(resolve_base(request, state));
    struct run_state *run, new_run = {.name = request->description.run};
    TRY(state_find_run(&run, state, request->description.run));
    run = run ? run : &new_run;
    record->run = request->description.run;

    if (request->purpose == SAVE_FOR_JOB) {
        TRY(admit_job(request, run, record));
        place_in_history(request, run);
    } else if (request->purpose == SAVE_FOR_SHARE) {
        TRY(admit_share(request, run, record));
    } else if (request->purpose == SAVE_FOR_IMPORT) {
        TRY(runs_refuse_pattern(state, run->name));
        TRY(check_step_is_free(request, run));
        request->description.summary.generation = run->generation;
        place_in_history(request, run);
    } else if (request->purpose == SAVE_FOR_REPAIR) {
        TRY(check_still_held(request, run));
    }
    if (request->purpose == SAVE_FOR_COPY)
        TRY(job_check_run_stands(run, request->mirrored.number));
    request->is_needless = request->purpose == SAVE_FOR_COPY && is_there(request, run);
    if (request->is_needless)
        return CKPT_OK;
    record->kind = RECORD_BEGIN;
    record->save = request->save;
    record->timeout_ms = request->timeout_ms;
    record->base = request->description.summary.base;
    record->order = request->order;
    return CKPT_OK;
}

static int remove_overwritten(const struct state *state, const struct run_state *run,
                              struct record *record)
{
    VEC_EACH (checkpoint, &run->checkpoints) {
        struct uid id = checkpoint->summary.id;
        if (checkpoint_exists(checkpoint) &&
            checkpoint->summary.step == record->description.summary.step &&
            !run_stays_tagged(run, id, record->description.tags) && !state_is_base(state, id))
            TRY(record_add_id(record, id));
    }
    return CKPT_OK;
}

static int apply_retention(struct save_request *request, const struct state *state,
                           const struct run_state *run, struct record *record)
{
    struct retention_result result;
    int rc = retention_evaluate(&result, state, run, record, record->time_ms);
    for (size_t i = 0; rc == CKPT_OK && i < result.decisions.count; i++) {
        const struct retention_decision *decision = &result.decisions.items[i];
        if (decision->reasons != 0)
            continue;
        request->removed_itself |= decision->summary == &record->description.summary;
        rc = record_add_id(record, decision->summary->id);
    }
    if (rc == CKPT_OK && result.unknown_metric) {
        struct buffer text = {0};
        refs_explain_unknown_metric(&text, run, result.unknown_metric,
                                    record->description.summary.metrics);
        request->warning = text.failed ? NULL : arena_strdup(request->arena, buffer_text(&text));
        rc = request->warning ? CKPT_OK : CKPT_ENOMEM;
        buffer_free(&text);
    }
    VEC_FREE(&result.decisions);
    return rc;
}

int remove_unfinished_copies(const struct run_state *run, struct uid finished, int64_t life_ms,
                             struct record *record)
{
    life_ms = life_ms ? life_ms : UNFINISHED_COPY_LIFE_MS;
    VEC_EACH (held, &run->attachments) {
        const struct summary *summary = &held->summary;
        if (checkpoint_exists(held) && is_hidden_attachment(summary) &&
            (uid_equal(summary->parent, finished) ||
             record->time_ms - summary->created_ms >=
                 (summary_is_share(summary) ? DELIVERED_SHARE_LIFE_MS : life_ms)))
            TRY(record_add_id(record, summary->id));
    }
    return CKPT_OK;
}

static int fail_not_open(const struct save_request *request, const struct run_state *run)
{
    if (run && is_superseded(request, run))
        return fail_superseded(request, run);
    if (run && run->erased_at != 0 && run->checkpoints.count == 0)
        return fail_erased(run);
    return fail(CKPT_ECONFLICT,
                "the save was aborted by a cleanup, a repair or another rank, which "
                "took its writer for dead; or the store was replaced");
}

/* Whether the mirror has changed, since a late copy was placed, in a way that bears on its place:
 * its job has been granted another generation, or it would outrank its own child or what another
 * job has brought. */
static bool is_misplaced(const struct save_request *request, const struct run_state *run,
                         const struct summary *summary)
{
    if (!summary->is_late)
        return false;
    const struct checkpoint_state *last = run_last(run, false);
    uint64_t granted = run_granted_generation(run, summary->claim);
    if (granted > request->mirrored.generation && granted != summary->generation)
        return true;
    if (last && uid_equal(last->summary.parent, summary->id) &&
        last->summary.step > summary->step && last->summary.generation < summary->generation &&
        !uid_equal(last->summary.id, request->mirrored.latest))
        return true;
    bool is_own = last && uid_equal(last->summary.claim, summary->claim);
    if (last && !is_own && granted == 0 && !uid_equal(last->summary.id, request->mirrored.latest) &&
        !summary_is_after(&last->summary, summary))
        return true;
    return !(is_own && last->summary.generation == run->generation) &&
           run->generation > request->mirrored.generation && summary->generation >= run->generation;
}

static bool repeats_last_job(const struct policy_request *policy_request,
                             const struct run_state *run)
{
    return run->job_policy_state == JOB_POLICY_KNOWN
               ? policy_equal(run->job_policy, policy_request->given)
               : run->job_policy_state == JOB_POLICY_UNRECORDED && policy_request->was_given_before;
}

void admit_policy(const struct policy_request *policy_request, const struct run_state *run,
                  struct record *record)
{
    run = run ? run : &(const struct run_state){0};
    record->job_policy = record->policy = policy_request->given;
    if (policy_request->is_given && !policy_request->has_committed) {
        bool repeats = repeats_last_job(policy_request, run);
        record->sets_policy = !repeats;
        record->notes_job_policy = !repeats || run->job_policy_state != JOB_POLICY_KNOWN;
    } else if (policy_request->was_seen && !run->has_policy) { /* the store has been wiped */
        record->sets_policy = true;
        record->policy = policy_request->seen;
        record->notes_job_policy = policy_request->is_given;
    }
}

int supersede_held_saves(const struct run_state *run, struct record *record)
{
    struct uid *saves = arena_alloc(&record->arena, run->held_saves.count, sizeof *saves);
    if (!saves)
        return CKPT_ENOMEM;
    record->superseded = saves;
    VEC_EACH (checkpoint, &run->held_saves)
        if (!uid_equal(checkpoint->references.save, record->save) &&
            summary_supersedes(&record->description.summary, &checkpoint->summary))
            saves[record->superseded_count++] = checkpoint->references.save;
    return CKPT_OK;
}

int admit_policy_alone(const struct save_request *request, const struct run_state *run,
                       struct record *record)
{
    if (is_superseded(request, run))
        return CKPT_OK;
    admit_policy(&request->policy_request, run, record);
    record->kind = record->sets_policy ? RECORD_POLICY : RECORD_NONE;
    record->run = request->description.run;
    return CKPT_OK;
}

int admit_commit(struct save_request *request, struct state *state, struct record *record)
{
    const struct summary *summary = &record->description.summary;
    struct run_state *run;
    TRY(state_find_run(&run, state, request->description.run));
    if (!run || !(state_find_open(state, request->save) || run_find_held(run, request->save)))
        return run && run_has_committed(run, request->save)
                   ? admit_policy_alone(request, run, record)
                   : fail_not_open(request, run);
    if (is_superseded(request, run))
        return fail_superseded(request, run);
    if (request->description.summary.claims_at_commit && run->generation >= summary->generation)
        return fail(CKPT_ECONFLICT, "another job took over run \"%s\" meanwhile", run->name);
    if (request->purpose == SAVE_FOR_IMPORT)
        TRY(check_step_is_free(request, run));
    if (request->purpose == SAVE_FOR_REPAIR)
        TRY(check_still_held(request, run));
    if (request->purpose == SAVE_FOR_COPY && is_there(request, run))
        return fail(CKPT_EEXISTS, "another process copied it meanwhile");

    if (request->purpose == SAVE_FOR_COPY && is_misplaced(request, run, summary))
        return fail(CKPT_ECONFLICT, "another job took over run \"%s\" meanwhile", run->name);

    record->kind = request->purpose == SAVE_FOR_SHARE ? RECORD_HOLD : RECORD_COMMIT;
    record->run = request->description.run;
    record->save = request->save;
    if (record->kind == RECORD_HOLD) { /* a cleanup may have held it already */
        record->kind = run_find_held(run, request->save) ? RECORD_NONE : RECORD_HOLD;
        record->description.metadata = "";
        return CKPT_OK;
    }
    record->replaces = run_find(run, summary->id) != NULL;
    record->merges = record->replaces && request->purpose != SAVE_FOR_REPAIR;
    admit_policy(&request->policy_request, run, record);
    request->removed_itself = false;
    request->warning = NULL;
    if (request->purpose == SAVE_FOR_REPAIR)
        return CKPT_OK;
    TRY(supersede_held_saves(run, record));
    if (request->purpose == SAVE_FOR_COPY)
        TRY(remove_unfinished_copies(run, summary->id, 0, record));
    if (*summary->attachment) {
        const struct checkpoint_state *earlier =
            run_find_attachment(run, summary->parent, summary->attachment);
        return earlier && !uid_equal(earlier->summary.id, summary->id)
                   ? record_add_id(record, earlier->summary.id)
                   : CKPT_OK;
    }
    record->awaits_mirror = request->awaits_mirror;
    /* A damaged log may be hiding a tag or a base, so nothing is removed until it is repaired. */
    if (state->broken_at == 0 && request->overwrite)
        TRY(remove_overwritten(state, run, record));
    if (state->broken_at == 0 && request->prunes && !record->replaces)
        TRY(apply_retention(request, state, run, record));
    request->removed_count = record->id_count;
    return CKPT_OK;
}
