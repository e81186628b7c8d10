/* Resuming: choosing a checkpoint, loading it on every rank, and falling back if it is damaged. */
#include "base/text.h"
#include "engine/model/refs.h"
#include "engine/ops/checkpoint.h"

#include <inttypes.h>
#include <string.h>

typedef struct resuming {
    ckpt_run *run;
    ckpt_resume_options options;
    char *address;
    bool falls_back;
    VEC(uid) tried; /* the leader's list of those that did not load */
    failure damage; /* why the first of them did not */
    ckpt_list *chosen;
} resuming;

static bool was_tried(const resuming *job, uid id)
{
    VEC_EACH (tried, &job->tried)
        if (uid_equal(*tried, id))
            return true;
    return false;
}

static int choose(resuming *job, const run_state *run, const checkpoint_state *saved)
{
    TRY(VEC_PUSH(&job->tried, saved->facts.id));
    TRY(list_new(&job->chosen));
    return list_add(job->chosen, run, saved);
}

/* The newest that has not been tried. Those marked as damaged come last: only part of a checkpoint
 * may be needed, and its objects may have been put back. */
static int choose_newest(resuming *job, const run_state *run)
{
    for (unsigned wanted = CKPT_STATE_LIVE; wanted <= CKPT_STATE_DAMAGED; wanted++) {
        for (size_t i = run->checkpoints.count; i-- > 0;) {
            const checkpoint_state *saved = &run->checkpoints.items[i];
            if (was_tried(job, saved->facts.id))
                continue;
            if (saved->state == wanted)
                return choose(job, run, saved);
            if (saved->state == CKPT_STATE_DAMAGED && job->damage.status == CKPT_OK)
                failure_keep(&job->damage,
                             fail(CKPT_ECORRUPT, "%s@%" PRId64 " is known to be damaged", run->name,
                                  saved->facts.step));
        }
    }
    return fail(CKPT_ECORRUPT, "run \"%s\" has checkpoints, but none of them loads: %s", run->name,
                job->damage.message);
}

static int look_for_checkpoint(void *arg, state *now)
{
    resuming *job = arg;
    const ckpt_run *own = job->run;
    unsigned flags = store_ref_flags(own->store, 0);
    if (!job->falls_back && job->options.mode != CKPT_RESUME_FRESH) {
        resolved found;
        TRY(refs_resolve(&found, now, job->address, flags));
        return choose(job, found.run, found.saved);
    }
    if (!(flags & REF_FORCE))
        TRY(state_require_whole(now, "a resume, unless forced,"));
    run_state *run;
    TRY(state_find_run(&run, now, own->name));
    const checkpoint_state *last = run ? run_last(run, false) : NULL;
    if (last && job->options.mode == CKPT_RESUME_FRESH)
        return fail(CKPT_EEXISTS,
                    "run \"%s\" has checkpoints up to step %" PRId64
                    ", so it cannot start fresh: resume it, or use a new run",
                    own->name, last->facts.step);
    if (last)
        return choose_newest(job, run);
    if (job->options.mode == CKPT_RESUME_MUST || job->tried.count > 0)
        return fail(CKPT_ENOTFOUND, "run \"%s\" has no checkpoint to resume from", own->name);
    return CKPT_OK;
}

static int restore(resuming *job, ckpt_checkpoint *checkpoint)
{
    group *ranks = &job->run->ranks;
    const ckpt_resume_options *options = &job->options;
    TRY(group_agree(ranks,
                    ckpt_checkpoint_load(checkpoint, options->pieces, options->piece_count)));
    if (!options->restore)
        return CKPT_OK;
    ckpt_error_set(CKPT_EINVAL, "the restore function failed");
    return group_agree(ranks, options->restore(options->restore_arg, checkpoint));
}

/* `*again` is set if this checkpoint failed and another may do. */
static int try_next(ckpt_checkpoint **resumed, bool *again, resuming *job)
{
    ckpt_run *run = job->run;
    job->chosen = NULL;
    int rc = group_leads(&run->ranks) ? log_look(&run->store->log, look_for_checkpoint, job, NULL)
                                      : CKPT_OK;
    rc = group_agree(&run->ranks, rc);
    if (rc != CKPT_OK) {
        ckpt_list_free(job->chosen);
        return rc;
    }
    rc = checkpoint_open_together(resumed, run, job->chosen, CKPT_OK);
    if (rc == CKPT_OK && *resumed)
        rc = restore(job, *resumed);
    if (rc == CKPT_OK)
        return rc;
    failure cause = {0};
    failure_keep(&cause, rc);
    *again = rc == CKPT_ECORRUPT && job->falls_back;
    if (*again)
        failure_keep(&job->damage, rc);
    ckpt_checkpoint_close(*resumed);
    *resumed = NULL;
    return failure_raise(&cause);
}

static void continue_from(resuming *job, const listed *one)
{
    ckpt_run *run = job->run;
    run->job = (job_history){.may_go_back = strcmp(one->said.run, run->name) == 0,
                             .last = one->said.facts.id};
    run->saved_at_ms = clock_steady_ms();
    if (job->damage.status != CKPT_OK)
        store_warn(run->store, "resumed from %s, because %s", listed_label(one).text,
                   job->damage.message);
}

static int resume(ckpt_checkpoint **resumed, resuming *job, const ckpt_resume_options *options)
{
    ckpt_run *run = job->run;
    int rc = options_copy(&job->options, sizeof job->options, options, "ckpt_resume_options");
    if (rc == CKPT_OK && (unsigned)job->options.mode > CKPT_RESUME_FRESH)
        rc = fail(CKPT_EINVAL, "unknown resume mode %d", (int)job->options.mode);
    if (rc == CKPT_OK && !(job->address = run_address(run, job->options.ref)))
        rc = CKPT_ENOMEM;
    if (rc == CKPT_OK)
        job->falls_back = refs_is_latest(job->address) &&
                          strcspn(job->address, "@") == strlen(run->name) &&
                          text_starts_with(job->address, run->name);
    TRY(group_agree(&run->ranks, rc));
    run_join(run);
    bool again;
    do {
        again = false;
        rc = try_next(resumed, &again, job);
    } while (again);
    if (*resumed)
        continue_from(job, (*resumed)->one);
    return rc;
}

int ckpt_run_resume(ckpt_checkpoint **resumed, ckpt_run *run, const ckpt_resume_options *options)
{
    REQUIRE(resumed);
    *resumed = NULL;
    TRY(run_check(run));
    resuming job = {.run = run};
    int rc = resume(resumed, &job, options);
    mem_free(job.address);
    VEC_FREE(&job.tried);
    return rc;
}
