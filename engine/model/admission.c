#include "engine/model/admission.h"

#include "engine/model/refs.h"
#include "engine/model/retention.h"

#include <inttypes.h>
#include <string.h>

enum {
    UNFINISHED_COPY_LIFE_MS = 24 * 60 * 60 * 1000
};

static uint64_t newest_generation(const intent *wish, const run_state *run)
{
    return max_u64(run->generation, wish->mirrored.generation);
}

static int fail_superseded(const intent *wish, const run_state *run)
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

static bool is_superseded(const intent *wish, const run_state *run)
{
    const mirrored_run *mirrored = &wish->mirrored;
    uint64_t own = wish->job.generation;
    return wish->purpose == SAVE_FOR_JOB && own != 0 &&
           (run->generation > own || mirrored->yielded == own ||
            mirrored->generation > own + (mirrored->outbid == own));
}

/* The checkpoint that this job already has at the step: one that it saved, or the one that it
 * resumed from if nothing has come after that. Imports share the job's generation, so a step that
 * the job has not reached is never its own. */
static const checkpoint_state *find_same_step(const intent *wish, const run_state *run)
{
    const job_history *job = &wish->job;
    if (job->has_saved && wish->said.facts.step > job->last_step)
        return NULL;
    const checkpoint_state *latest = run_last(run, false);
    VEC_EACH (saved, &run->checkpoints) {
        bool own = job->has_saved ? saved->facts.generation == job->generation
                                  : saved == latest && uid_equal(saved->facts.id, job->last);
        if (own && saved->facts.step == wish->said.facts.step && saved->state == CKPT_STATE_LIVE)
            return saved;
    }
    return NULL;
}

static int merge_into(intent *wish, const checkpoint_state *first, record *change)
{
    wish->stands_for = first->facts.id;
    change->promotes = first->facts.best_only && !wish->said.facts.best_only;
    if (wish->said.facts.metrics.count == 0 && wish->said.tags.count == 0 && !change->promotes)
        return CKPT_OK;
    change->kind = RECORD_UPDATE;
    change->metrics = wish->said.facts.metrics;
    change->tags = wish->said.tags;
    return record_add_id(change, first->facts.id);
}

static int admit_job(intent *wish, const state *now, const run_state *run, record *change)
{
    const job_history *job = &wish->job;
    summary *facts = &wish->said.facts;
    if (is_superseded(wish, run))
        return fail_superseded(wish, run);
    const checkpoint_state *first = wish->overwrite ? NULL : find_same_step(wish, run);
    if (first)
        return merge_into(wish, first, change);

    const checkpoint_state *latest = run_last(run, false);
    int64_t latest_step = latest ? latest->facts.step : -1;
    if (wish->mirrored.has_checkpoints && wish->mirrored.latest_step > latest_step)
        latest_step = wish->mirrored.latest_step;
    bool behind_itself = job->has_saved && facts->step < job->last_step;
    bool behind_run = !job->has_saved && !job->may_go_back && facts->step <= latest_step;
    if ((behind_itself || behind_run) && !wish->overwrite)
        return fail(CKPT_EEXISTS,
                    "run \"%s\" is at step %" PRId64 " already, so step %" PRId64
                    " was not saved: resume first, use a new run, or ask to overwrite",
                    run->name, behind_run ? latest_step : job->last_step, facts->step);

    facts->parent = job->last;
    facts->generation = change->generation = job->generation;
    if (job->generation != 0 && !behind_itself && wish->mirrored.outbid != job->generation)
        return CKPT_OK;
    facts->generation = change->generation = newest_generation(wish, run) + 1;
    /* In a damaged log a save that seems open may be one whose commit was lost, and aborting it
     * would hide it from repair. The new generation fences its writer all the same. */
    VEC_EACH (open, &now->open)
        if (now->broken_at == 0 && open->generation != 0 && strcmp(open->run, run->name) == 0)
            TRY(record_add_id(change, open->save));
    return CKPT_OK;
}

static int check_step_is_free(const intent *wish, const run_state *run)
{
    int64_t step = wish->said.facts.step;
    VEC_EACH (saved, &run->checkpoints)
        if (checkpoint_exists(saved) && saved->facts.step == step && !wish->overwrite)
            return fail(CKPT_EEXISTS,
                        "%s@%" PRId64 " exists already: choose another step, or ask to overwrite",
                        run->name, step);
    return CKPT_OK;
}

static int resolve_base(intent *wish, state *now)
{
    resolved base;
    int rc = refs_resolve(&base, now, wish->base_address, 0);
    if (rc != CKPT_OK)
        return fail_within(rc, "the base");
    wish->said.facts.base = base.saved->facts.id;
    wish->said.facts.base_run = arena_strdup(wish->memory, base.run->name);
    return wish->said.facts.base_run ? CKPT_OK : CKPT_ENOMEM;
}

static int resolve_owner(intent *wish, state *now)
{
    resolved owner;
    TRY(refs_resolve(&owner, now, wish->owner_address, REF_REMOVED_TOO));
    summary *facts = &wish->said.facts;
    facts->parent = owner.saved->facts.id;
    facts->step = owner.saved->facts.step;
    facts->generation = owner.saved->facts.generation;
    wish->said.run = arena_strdup(wish->memory, owner.run->name);
    return wish->said.run ? CKPT_OK : CKPT_ENOMEM;
}

static int check_still_held(const intent *wish, const run_state *run)
{
    const checkpoint_state *saved = run_find(run, wish->said.facts.id);
    if (saved && checkpoint_exists(saved) && uid_equal(saved->held.save, wish->replaced_save))
        return CKPT_OK;
    return fail(CKPT_ECONFLICT, "it was removed or mended meanwhile");
}

int admit_begin(intent *wish, state *now, record *change)
{
    wish->stands_for = (uid){0};
    if (wish->purpose == SAVE_FOR_ATTACHMENT)
        TRY(resolve_owner(wish, now));
    if (wish->base_address)
        TRY(resolve_base(wish, now));
    run_state *run, new_run = {.name = wish->said.run};
    TRY(state_find_run(&run, now, wish->said.run));
    run = run ? run : &new_run;
    change->run = wish->said.run;

    if (wish->purpose == SAVE_FOR_JOB) {
        TRY(admit_job(wish, now, run, change));
    } else if (wish->purpose == SAVE_FOR_IMPORT) {
        TRY(check_step_is_free(wish, run));
        wish->said.facts.generation = run->generation;
    } else if (wish->purpose == SAVE_FOR_REPAIR) {
        TRY(check_still_held(wish, run));
    } else if (wish->purpose == SAVE_FOR_COPY && run_find(run, wish->said.facts.id)) {
        wish->stands_for = wish->said.facts.id;
    }
    if (uid_is_set(wish->stands_for))
        return CKPT_OK;
    change->kind = RECORD_BEGIN;
    change->save = wish->save;
    change->lease_ms = wish->lease_ms;
    change->base = wish->said.facts.base;
    return CKPT_OK;
}

static int remove_overwritten(const state *now, const run_state *run, record *change)
{
    VEC_EACH (saved, &run->checkpoints) {
        uid id = saved->facts.id;
        if (checkpoint_exists(saved) && saved->facts.step == change->said.facts.step &&
            !run_stays_tagged(run, id, change->said.tags) && !state_is_base(now, id))
            TRY(record_add_id(change, id));
    }
    return CKPT_OK;
}

static int apply_retention(intent *wish, const state *now, const run_state *run, record *change)
{
    judgement result;
    int rc = retention_judge(&result, now, run, change, change->time_ms);
    for (size_t i = 0; rc == CKPT_OK && i < result.verdicts.count; i++) {
        const verdict *each = &result.verdicts.items[i];
        if (each->reasons != 0)
            continue;
        wish->removed_itself |= each->facts == &change->said.facts;
        rc = record_add_id(change, each->facts->id);
    }
    if (rc == CKPT_OK && result.unknown_metric) {
        buffer text = {0};
        refs_explain_unknown_metric(&text, run, result.unknown_metric, change->said.facts.metrics);
        wish->warning = text.failed ? NULL : arena_strdup(wish->memory, buffer_text(&text));
        rc = wish->warning ? CKPT_OK : CKPT_ENOMEM;
        buffer_free(&text);
    }
    VEC_FREE(&result.verdicts);
    return rc;
}

int remove_unfinished_copies(const run_state *run, uid finished, int64_t life_ms, record *change)
{
    VEC_EACH (held, &run->attachments) {
        const summary *facts = &held->facts;
        if (checkpoint_exists(held) && strcmp(facts->attachment, UNFINISHED_COPY) == 0 &&
            (uid_equal(facts->parent, finished) ||
             change->time_ms - facts->created_ms >= (life_ms ? life_ms : UNFINISHED_COPY_LIFE_MS)))
            TRY(record_add_id(change, facts->id));
    }
    return CKPT_OK;
}

static int fail_not_open(const intent *wish, const run_state *run)
{
    if (run && is_superseded(wish, run))
        return fail_superseded(wish, run);
    return fail(CKPT_ECONFLICT,
                "the save was aborted by a cleanup, a repair or another rank, which "
                "took its writer for dead; or the store was replaced");
}

/* A repair that found the save's root has committed it, without the policy that it carries. */
static int store_policy_alone(const intent *wish, const run_state *run, record *change)
{
    if (wish->sets_policy && !policy_equal(wish->rules, run->rules)) {
        change->kind = RECORD_POLICY;
        change->run = wish->said.run;
        change->rules = wish->rules;
    }
    return CKPT_OK;
}

int admit_commit(intent *wish, state *now, record *change)
{
    const summary *facts = &change->said.facts;
    run_state *run;
    TRY(state_find_run(&run, now, wish->said.run));
    if (!run || !state_find_open(now, wish->save))
        return run && run_has_committed(run, wish->save) ? store_policy_alone(wish, run, change)
                                                         : fail_not_open(wish, run);
    if (is_superseded(wish, run))
        return fail_superseded(wish, run);
    if (wish->purpose == SAVE_FOR_IMPORT)
        TRY(check_step_is_free(wish, run));
    if (wish->purpose == SAVE_FOR_REPAIR)
        TRY(check_still_held(wish, run));
    if (wish->purpose == SAVE_FOR_COPY && run_find(run, facts->id))
        return fail(CKPT_EEXISTS, "another process copied it meanwhile");

    change->kind = RECORD_COMMIT;
    change->run = wish->said.run;
    change->save = wish->save;
    change->replaces = wish->purpose == SAVE_FOR_REPAIR;
    change->sets_policy = wish->sets_policy && !policy_equal(wish->rules, run->rules);
    change->rules = wish->rules;
    wish->removed_itself = false;
    wish->warning = NULL;
    if (change->replaces)
        return CKPT_OK;
    if (wish->purpose == SAVE_FOR_COPY)
        TRY(remove_unfinished_copies(run, facts->id, 0, change));
    if (*facts->attachment) {
        const checkpoint_state *earlier =
            run_find_attachment(run, facts->parent, facts->attachment);
        return earlier ? record_add_id(change, earlier->facts.id) : CKPT_OK;
    }
    change->awaits_mirror = wish->awaits_mirror;
    /* A damaged log may be hiding a tag or a base, so nothing is removed until it is repaired. */
    if (now->broken_at == 0 && wish->overwrite)
        TRY(remove_overwritten(now, run, change));
    if (now->broken_at == 0 && !wish->is_base)
        TRY(apply_retention(wish, now, run, change));
    wish->removed_count = change->id_count;
    return CKPT_OK;
}
