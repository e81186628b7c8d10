/* Resuming: choosing a checkpoint, loading it on every rank, and falling back if it is damaged. */
#include "base/text.h"
#include "engine/load/internal.h"
#include "engine/load/restore.h"
#include "engine/load/resume_fit.h"
#include "engine/state/refs.h"
#include "engine/store/damage_recheck.h"
#include "engine/store/recovery.h"

#include <inttypes.h>
#include <string.h>

enum {
    MOST_VANISHED = 3
};

struct resume_context {
    ckpt_run *run;
    ckpt_resume_options options;
    char *address;
    char *start_from;
    bool has_forked; /* the leader has chosen `start_from` */
    bool falls_back;
    struct map tried;      /* the leader's set of the saves that did not load */
    struct failure damage; /* why the newest did not */
    struct uid last_save;  /* the leader's last choice */
    struct failure last_failure;
    unsigned vanished;
    bool has_recovered;
};

/* Those marked as damaged come last, but they do come: only part of a checkpoint may be needed, and
 * its objects may have been put back. */
static int choose_untried(struct resolution *chosen, struct resume_context *job)
{
    struct resolution marked;
    TRY(resolve_newest(chosen, job->run, CKPT_STATE_LIVE, &job->tried));
    TRY(resolve_newest(&marked, job->run, CKPT_STATE_DAMAGED, &job->tried));
    const struct list_item *whole = chosen_item(chosen), *damaged = chosen_item(&marked);
    if (!whole) {
        *chosen = marked;
        return CKPT_OK;
    }
    if (damaged && summary_is_after(&damaged->said.facts, &whole->said.facts))
        failure_keep(&job->damage, fail(CKPT_ECORRUPT, "%s is known to be damaged",
                                        list_item_label(damaged).text));
    resolution_free(&marked);
    return CKPT_OK;
}

/* Brings the log up to what the store really has of the run. */
static int recover_in(ckpt_store *store, struct resume_context *job)
{
    ckpt_run *run = job->run;
    TRY(damage_recheck_for(store, run->name));
    struct recovery terms = {.store = store,
                             .run = run->name,
                             .generation = mirror_last_seen(run->copy).generation,
                             .awaits_mirror = run->copy && store == run->store};
    TRY(recovery_before_resume(&terms));
    failure_keep(&job->damage, failure_raise(&terms.unsound));
    return CKPT_OK;
}

static int in_both_stores(struct resume_context *job,
                          int (*step)(ckpt_store *store, struct resume_context *job))
{
    TRY(step(job->run->store, job));
    int rc = job->run->remote ? step(job->run->remote, job) : CKPT_OK;
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror cannot be read");
}

static int check_fresh_start(ckpt_store *store, struct resume_context *job)
{
    (void)job;
    return store->options.flags & CKPT_STORE_FORCE ? CKPT_OK : recovery_check_fresh_start(store);
}

static int choose_next(struct resolution *chosen, struct resume_context *job)
{
    const char *name = job->run->name;
    if (job->has_forked)
        return failure_raise(&job->last_failure);
    if (!job->falls_back && job->options.mode != CKPT_RESUME_FRESH)
        return resolve_address(chosen, job->run, job->address);
    /* With one more checkpoint marked, an older mark or a second manifest may matter. */
    if (!job->has_recovered || job->last_failure.status == CKPT_ECORRUPT)
        TRY(in_both_stores(job, recover_in));
    job->has_recovered = true;
    if (job->last_failure.status == CKPT_ECORRUPT)
        TRY(map_mark(&job->tried, &job->last_save, sizeof job->last_save));
    TRY(choose_untried(chosen, job));
    const struct list_item *one = chosen_item(chosen);
    /* A predecessor that is still alive may have rotated the checkpoint away under the load. If it
     * is still the newest, then what was not found is one of its entries. */
    if (job->last_failure.status == CKPT_ENOTFOUND &&
        (!one || uid_equal(one->save, job->last_save)))
        return failure_raise(&job->last_failure);
    if (one && job->options.mode == CKPT_RESUME_FRESH)
        return fail(CKPT_EEXISTS,
                    "run \"%s\" has checkpoints up to step %" PRId64
                    ", so it cannot start fresh: resume it, or use a new run",
                    name, one->info.step);
    if (one) {
        job->last_save = one->save;
        return CKPT_OK;
    }
    if (job->damage.status != CKPT_OK)
        return fail(CKPT_ECORRUPT,
                    "run \"%s\" has checkpoints, but none of them loads (finish copying the store, "
                    "or try `chunkpoint repair`, with --from if there is a copy): %s",
                    name, job->damage.message);
    TRY(in_both_stores(job, check_fresh_start));
    if (job->start_from) {
        job->has_forked = true;
        resolution_free(chosen);
        return resolve_address(chosen, job->run, job->start_from);
    }
    if (job->options.mode == CKPT_RESUME_MUST)
        return fail(CKPT_ENOTFOUND, "run \"%s\" has no checkpoint to resume from", name);
    return CKPT_OK;
}

static int restore(struct resume_context *job, ckpt_checkpoint *checkpoint)
{
    const ckpt_resume_options *options = &job->options;
    TRY(resume_fit_check(checkpoint, options));
    return checkpoint_restore_together(checkpoint, options->pieces, options->piece_count,
                                       options->restore, options->restore_arg);
}

/* `*again` is set if this checkpoint failed and another may do. */
static int try_next(ckpt_checkpoint **resumed, bool *again, struct resume_context *job)
{
    ckpt_run *run = job->run;
    struct resolution chosen = {0};
    int rc =
        group_agree(&run->ranks, group_leads(&run->ranks) ? choose_next(&chosen, job) : CKPT_OK);
    if (rc != CKPT_OK) {
        resolution_free(&chosen);
        return rc;
    }
    rc = checkpoint_open_together(resumed, run, &chosen, CKPT_OK);
    if (rc == CKPT_OK && *resumed)
        rc = restore(job, *resumed);
    if (rc == CKPT_OK)
        return rc;
    job->last_failure = (struct failure){0};
    failure_keep(&job->last_failure, rc);
    *again = job->falls_back &&
             (rc == CKPT_ECORRUPT || (rc == CKPT_ENOTFOUND && job->vanished++ < MOST_VANISHED));
    if (rc == CKPT_ECORRUPT)
        failure_keep(&job->damage, rc);
    ckpt_checkpoint_close(*resumed);
    *resumed = NULL;
    return failure_raise(&job->last_failure);
}

static void continue_from(struct resume_context *job, const struct list_item *one)
{
    ckpt_run *run = job->run;
    const struct summary *facts = &one->said.facts;
    run->job = (struct job_history){.last = facts->id};
    run->last_save = (struct uid){0};
    if (strcmp(one->said.run, run->name) == 0) {
        run->job.has_resumed = true;
        run->job.last_step = facts->step;
        run->job.lineage = facts->lineage;
    }
    if (group_leads(&run->ranks))
        job_policy_observe(&run->keeping, run->store, run->name, false);
    run->saved_at_ms = clock_steady_ms();
    if (job->damage.status != CKPT_OK)
        store_warn(run->store, "resumed from %s, because %s", list_item_label(one).text,
                   job->damage.message);
}

static int take_start(struct resume_context *job)
{
    if (!job->falls_back)
        return fail(CKPT_EINVAL,
                    "start_from is for a resume from the run's own latest checkpoint, not from %s",
                    job->address);
    job->start_from = run_address(job->run, job->options.start_from);
    return job->start_from ? CKPT_OK : CKPT_ENOMEM;
}

static int resume(ckpt_checkpoint **resumed, struct resume_context *job,
                  const ckpt_resume_options *options)
{
    ckpt_run *run = job->run;
    int rc = run_join(run); /* first, since blind ranks make it collective */
    if (rc == CKPT_OK)
        rc = options_copy(&job->options, sizeof job->options, options, "ckpt_resume_options");
    if (rc == CKPT_OK)
        rc = flags_check(job->options.flags, RESUME_FIT_FLAGS);
    if (rc == CKPT_OK && (unsigned)job->options.mode > CKPT_RESUME_FRESH)
        rc = fail(CKPT_EINVAL, "unknown resume mode %d", (int)job->options.mode);
    if (rc == CKPT_OK && !(job->address = run_address(run, job->options.ref)))
        rc = CKPT_ENOMEM;
    if (rc == CKPT_OK)
        job->falls_back = refs_is_latest(job->address) &&
                          strcspn(job->address, "@") == strlen(run->name) &&
                          text_starts_with(job->address, run->name);
    if (rc == CKPT_OK && job->options.start_from)
        rc = take_start(job);
    TRY(group_agree(&run->ranks, rc));
    bool again;
    do {
        again = false;
        rc = try_next(resumed, &again, job);
    } while (again);
    if (*resumed) {
        continue_from(job, (*resumed)->one);
        mirror_look(run->copy);
    }
    return rc;
}

int ckpt_run_resume(ckpt_checkpoint **resumed, ckpt_run *run, const ckpt_resume_options *options)
{
    REQUIRE(resumed);
    *resumed = NULL;
    TRY(run_check(run));
    struct resume_context job = {.run = run};
    int rc = resume(resumed, &job, options);
    mem_free(job.address);
    mem_free(job.start_from);
    map_free(&job.tried);
    return rc;
}
