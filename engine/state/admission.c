#include "engine/state/admission.h"

#include "engine/state/refs.h"
#include "engine/state/retention.h"

#include <inttypes.h>
#include <string.h>

enum {
    UNFINISHED_COPY_LIFE_MS = 24 * 60 * 60 * 1000
};

static uint64_t newest_generation(const struct save_request *wish, const struct run_state *run)
{
    return max_u64(run->generation, wish->mirrored.generation);
}

static int fail_superseded(const struct save_request *wish, const struct run_state *run)
{
    if (wish->mirrored.yielded == wish->job.generation)
        return fail(CKPT_ECONFLICT,
                    "another job took over run \"%s\" in the mirror before this one reached it, so "
                    "this job can save no more",
                    run->name);
    return fail(CKPT_ECONFLICT,
                "a newer job has taken over run \"%s\" (generation %" PRIu64
                ", and this job has %" PRIu64 "), so this job can save no more",
                run->name, newest_generation(wish, run), wish->job.generation);
}

static bool is_superseded(const struct save_request *wish, const struct run_state *run)
{
    const struct mirrored_run *mirrored = &wish->mirrored;
    uint64_t own = wish->job.generation;
    return wish->purpose == SAVE_FOR_JOB && own != 0 &&
           (run->generation > own || mirrored->yielded == own ||
            mirrored->generation > own + (mirrored->outbid == own));
}

/* The checkpoint that this job already has at the step: one that it saved, or the one that it
 * resumed from if nothing has come after that. Imports share the job's generation, so a step that
 * the job has not reached is never its own. */
static const struct checkpoint_state *find_same_step(const struct save_request *wish,
                                                     const struct run_state *run)
{
    const struct job_history *job = &wish->job;
    if (job->has_saved && wish->said.facts.step > job->last_step)
        return NULL;
    const struct checkpoint_state *latest = run_last(run, false);
    const struct checkpoint_state *found = NULL;
    VEC_EACH (saved, &run->checkpoints) {
        bool is_last = saved == latest && uid_equal(saved->facts.id, job->last);
        bool own = is_last || (job->has_saved && saved->facts.generation == job->generation);
        if (own && saved->facts.step == wish->said.facts.step && saved->state == CKPT_STATE_LIVE)
            found = saved;
    }
    return found;
}

const char *job_advice(const struct job_history *job)
{
    bool has_forked = uid_is_set(job->last) && !job->has_resumed && !job->has_saved;
    return has_forked ? "this job has forked from another run. To go on from this run's latest "
                        "checkpoint once it has one, resume with start_from; to start it over "
                        "from the other, ask to overwrite"
                      : "resume first, use a new run, or ask to overwrite";
}

static int fail_behind(const struct save_request *wish, const struct run_state *run,
                       int64_t latest_step)
{
    const struct job_history *job = &wish->job;
    if (job->has_resumed && !job->has_saved)
        return fail(
            CKPT_EEXISTS,
            "run \"%s\" was resumed from step %" PRId64 ", so step %" PRId64
            " was not saved: count on from the resumed step, use a new run, or ask to overwrite",
            run->name, job->last_step, wish->said.facts.step);
    return fail(CKPT_EEXISTS,
                "run \"%s\" is at step %" PRId64 " already, so step %" PRId64 " was not saved: %s",
                run->name, job->has_saved ? job->last_step : latest_step, wish->said.facts.step,
                job_advice(job));
}

static int admit_job(struct save_request *wish, const struct run_state *run, struct record *change)
{
    const struct job_history *job = &wish->job;
    struct summary *facts = &wish->said.facts;
    if (is_superseded(wish, run))
        return fail_superseded(wish, run);
    const struct checkpoint_state *first = wish->overwrite ? NULL : find_same_step(wish, run);
    wish->same_step = first ? first->facts.id : (struct uid){0};

    const struct checkpoint_state *latest = run_last(run, false);
    int64_t latest_step = latest ? latest->facts.step : -1;
    if (wish->mirrored.has_checkpoints && wish->mirrored.latest_step > latest_step)
        latest_step = wish->mirrored.latest_step;
    bool continues = job->has_saved || job->has_resumed;
    bool behind = !first && (continues ? facts->step < job->last_step : facts->step <= latest_step);
    if (behind && !wish->overwrite)
        return fail_behind(wish, run, latest_step);

    facts->parent = job->last;
    facts->generation = job->generation;
    if (job->generation == 0 || behind || wish->mirrored.outbid == job->generation)
        facts->generation = newest_generation(wish, run) + 1;
    change->generation = wish->said.facts.claims ? 0 : facts->generation;
    return CKPT_OK;
}

/* For a new checkpoint whose generation and step are set. */
static void place_in_history(struct save_request *wish, const struct run_state *run)
{
    struct summary *facts = &wish->said.facts;
    facts->lineage = uid_is_set(wish->job.lineage) ? wish->job.lineage : run_lineage(run);
    if (!uid_is_set(facts->lineage))
        facts->lineage = facts->id;
    facts->revision = 0;
    VEC_EACH (saved, &run->checkpoints)
        if (saved->facts.generation == facts->generation && saved->facts.step == facts->step)
            facts->revision = saved->facts.revision + 1;
}

/* Whether a copy would add nothing. */
static bool is_there(const struct save_request *wish, const struct run_state *run)
{
    const struct checkpoint_state *saved = run_find(run, wish->said.facts.id);
    return saved && !uid_equal(saved->held.save, wish->replaced_save);
}

static int check_step_is_free(const struct save_request *wish, const struct run_state *run)
{
    int64_t step = wish->said.facts.step;
    VEC_EACH (saved, &run->checkpoints)
        if (checkpoint_exists(saved) && saved->facts.step == step && !wish->overwrite)
            return fail(CKPT_EEXISTS,
                        "%s@%" PRId64 " exists already: choose another step, or ask to overwrite",
                        run->name, step);
    return CKPT_OK;
}

static int resolve_base(struct save_request *wish, struct state *now)
{
    struct resolved_ref base;
    int rc = refs_resolve(&base, now, wish->base_address, 0);
    if (rc != CKPT_OK)
        return fail_within(rc, "the base");
    wish->said.facts.base = base.saved->facts.id;
    wish->said.facts.base_run = arena_strdup(wish->memory, base.run->name);
    return wish->said.facts.base_run ? CKPT_OK : CKPT_ENOMEM;
}

static int resolve_owner(struct save_request *wish, struct state *now)
{
    struct resolved_ref owner;
    TRY(refs_resolve(&owner, now, wish->owner_address, REF_REMOVED_TOO));
    struct summary *facts = &wish->said.facts;
    facts->parent = owner.saved->facts.id;
    facts->step = owner.saved->facts.step;
    facts->generation = owner.saved->facts.generation;
    wish->said.run = arena_strdup(wish->memory, owner.run->name);
    return wish->said.run ? CKPT_OK : CKPT_ENOMEM;
}

static int check_still_held(const struct save_request *wish, const struct run_state *run)
{
    const struct checkpoint_state *saved = run_find(run, wish->said.facts.id);
    if (saved && checkpoint_exists(saved) && uid_equal(saved->held.save, wish->replaced_save))
        return CKPT_OK;
    return fail(CKPT_ECONFLICT, "it was removed or mended meanwhile");
}

int admit_begin(struct save_request *wish, struct state *now, struct record *change)
{
    if (wish->purpose == SAVE_FOR_ATTACHMENT)
        TRY(resolve_owner(wish, now));
    if (wish->base_address)
        TRY(resolve_base(wish, now));
    struct run_state *run, new_run = {.name = wish->said.run};
    TRY(state_find_run(&run, now, wish->said.run));
    run = run ? run : &new_run;
    change->run = wish->said.run;

    if (wish->purpose == SAVE_FOR_JOB) {
        TRY(admit_job(wish, run, change));
        place_in_history(wish, run);
    } else if (wish->purpose == SAVE_FOR_IMPORT) {
        TRY(check_step_is_free(wish, run));
        wish->said.facts.generation = run->generation;
        place_in_history(wish, run);
    } else if (wish->purpose == SAVE_FOR_REPAIR) {
        TRY(check_still_held(wish, run));
    }
    wish->is_needless = wish->purpose == SAVE_FOR_COPY && is_there(wish, run);
    if (wish->is_needless)
        return CKPT_OK;
    change->kind = RECORD_BEGIN;
    change->save = wish->save;
    change->lease_ms = wish->lease_ms;
    change->base = wish->said.facts.base;
    return CKPT_OK;
}

static int remove_overwritten(const struct state *now, const struct run_state *run,
                              struct record *change)
{
    VEC_EACH (saved, &run->checkpoints) {
        struct uid id = saved->facts.id;
        if (checkpoint_exists(saved) && saved->facts.step == change->said.facts.step &&
            !run_stays_tagged(run, id, change->said.tags) && !state_is_base(now, id))
            TRY(record_add_id(change, id));
    }
    return CKPT_OK;
}

static int apply_retention(struct save_request *wish, const struct state *now,
                           const struct run_state *run, struct record *change)
{
    struct retention_result result;
    int rc = retention_evaluate(&result, now, run, change, change->time_ms);
    for (size_t i = 0; rc == CKPT_OK && i < result.verdicts.count; i++) {
        const struct retention_decision *each = &result.verdicts.items[i];
        if (each->reasons != 0)
            continue;
        wish->removed_itself |= each->facts == &change->said.facts;
        rc = record_add_id(change, each->facts->id);
    }
    if (rc == CKPT_OK && result.unknown_metric) {
        struct buffer text = {0};
        refs_explain_unknown_metric(&text, run, result.unknown_metric, change->said.facts.metrics);
        wish->warning = text.failed ? NULL : arena_strdup(wish->memory, buffer_text(&text));
        rc = wish->warning ? CKPT_OK : CKPT_ENOMEM;
        buffer_free(&text);
    }
    VEC_FREE(&result.verdicts);
    return rc;
}

int remove_unfinished_copies(const struct run_state *run, struct uid finished, int64_t life_ms,
                             struct record *change)
{
    VEC_EACH (held, &run->attachments) {
        const struct summary *facts = &held->facts;
        if (checkpoint_exists(held) && strcmp(facts->attachment, UNFINISHED_COPY) == 0 &&
            (uid_equal(facts->parent, finished) ||
             change->time_ms - facts->created_ms >= (life_ms ? life_ms : UNFINISHED_COPY_LIFE_MS)))
            TRY(record_add_id(change, facts->id));
    }
    return CKPT_OK;
}

static int fail_not_open(const struct save_request *wish, const struct run_state *run)
{
    if (run && is_superseded(wish, run))
        return fail_superseded(wish, run);
    return fail(CKPT_ECONFLICT,
                "the save was aborted by a cleanup, a repair or another rank, which "
                "took its writer for dead; or the store was replaced");
}

static bool repeats_last_job(const struct policy_request *keeping, const struct run_state *run)
{
    return run->job_policy == JOB_POLICY_KNOWN
               ? policy_equal(run->job_rules, keeping->given)
               : run->job_policy == JOB_POLICY_UNRECORDED && keeping->was_given_before;
}

void admit_policy(const struct policy_request *keeping, const struct run_state *run,
                  struct record *change)
{
    run = run ? run : &(const struct run_state){0};
    change->job_rules = change->rules = keeping->given;
    if (keeping->is_given && !keeping->has_committed) {
        bool repeats = repeats_last_job(keeping, run);
        change->sets_policy = !repeats;
        change->notes_job_policy = !repeats || run->job_policy != JOB_POLICY_KNOWN;
    } else if (keeping->was_seen && !run->has_policy) { /* the store has been wiped */
        change->sets_policy = true;
        change->rules = keeping->seen;
        change->notes_job_policy = keeping->is_given;
    }
}

int supersede_held_saves(const struct run_state *run, struct record *change)
{
    struct uid *saves = arena_alloc(&change->memory, run->held_saves.count, sizeof *saves);
    if (!saves)
        return CKPT_ENOMEM;
    change->superseded = saves;
    VEC_EACH (each, &run->held_saves)
        if (!uid_equal(each->held.save, change->save) &&
            summary_supersedes(&change->said.facts, &each->facts))
            saves[change->superseded_count++] = each->held.save;
    return CKPT_OK;
}

int admit_policy_alone(const struct save_request *wish, const struct run_state *run,
                       struct record *change)
{
    if (is_superseded(wish, run))
        return CKPT_OK;
    admit_policy(&wish->keeping, run, change);
    change->kind = change->sets_policy ? RECORD_POLICY : RECORD_NONE;
    change->run = wish->said.run;
    return CKPT_OK;
}

int admit_commit(struct save_request *wish, struct state *now, struct record *change)
{
    const struct summary *facts = &change->said.facts;
    struct run_state *run;
    TRY(state_find_run(&run, now, wish->said.run));
    if (!run || !(state_find_open(now, wish->save) || run_find_held(run, wish->save)))
        return run && run_has_committed(run, wish->save) ? admit_policy_alone(wish, run, change)
                                                         : fail_not_open(wish, run);
    if (is_superseded(wish, run))
        return fail_superseded(wish, run);
    if (wish->said.facts.claims && run->generation >= facts->generation)
        return fail(CKPT_ECONFLICT, "another job took over run \"%s\" meanwhile", run->name);
    if (wish->purpose == SAVE_FOR_IMPORT)
        TRY(check_step_is_free(wish, run));
    if (wish->purpose == SAVE_FOR_REPAIR)
        TRY(check_still_held(wish, run));
    if (wish->purpose == SAVE_FOR_COPY && is_there(wish, run))
        return fail(CKPT_EEXISTS, "another process copied it meanwhile");

    change->kind = RECORD_COMMIT;
    change->run = wish->said.run;
    change->save = wish->save;
    change->replaces = run_find(run, facts->id) != NULL;
    change->merges = change->replaces && wish->purpose != SAVE_FOR_REPAIR;
    admit_policy(&wish->keeping, run, change);
    wish->removed_itself = false;
    wish->warning = NULL;
    if (wish->purpose == SAVE_FOR_REPAIR)
        return CKPT_OK;
    TRY(supersede_held_saves(run, change));
    if (wish->purpose == SAVE_FOR_COPY)
        TRY(remove_unfinished_copies(run, facts->id, 0, change));
    if (*facts->attachment) {
        const struct checkpoint_state *earlier =
            run_find_attachment(run, facts->parent, facts->attachment);
        return earlier && !uid_equal(earlier->facts.id, facts->id)
                   ? record_add_id(change, earlier->facts.id)
                   : CKPT_OK;
    }
    change->awaits_mirror = wish->awaits_mirror;
    /* A damaged log may be hiding a tag or a base, so nothing is removed until it is repaired. */
    if (now->broken_at == 0 && wish->overwrite)
        TRY(remove_overwritten(now, run, change));
    if (now->broken_at == 0 && wish->prunes && !change->replaces)
        TRY(apply_retention(wish, now, run, change));
    wish->removed_count = change->id_count;
    return CKPT_OK;
}
