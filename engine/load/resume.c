/* Resuming: choosing a checkpoint, loading it on every rank, and falling back if it is damaged. */
#include "base/text.h"
#include "engine/load/internal.h"
#include "engine/load/restore.h"
#include "engine/load/resume_fit.h"
#include "engine/nodes/census.h"
#include "engine/run/blind.h"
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
    bool was_in_mirror;
    struct failure last_failure;
    unsigned vanished;
    bool has_recovered;
    uint64_t chosen_at; /* the number of the history's last record then */
};

/* Those marked as damaged come last, but they do come: only part of a checkpoint may be needed, and
 * its objects may have been put back. Another job may commit between the two looks, so the second
 * takes in both kinds. */
static int choose_untried(struct resolution *resolution, struct resume_context *context)
{
    struct resolution any;
    TRY(resolve_newest(resolution, context->run, CKPT_STATE_LIVE, &context->tried));
    TRY(resolve_newest(&any, context->run, CKPT_STATE_DAMAGED, &context->tried));
    const struct list_item *whole = resolution_item(resolution), *newest = resolution_item(&any);
    if (!whole) {
        *resolution = any;
        return CKPT_OK;
    }
    if (newest && newest->info.state == CKPT_STATE_DAMAGED &&
        summary_is_after(&newest->description.summary, &whole->description.summary))
        failure_keep(&context->damage, fail(CKPT_ECORRUPT, "%s is known to be damaged",
                                            list_item_label(newest).text));
    resolution_free(&any);
    return CKPT_OK;
}

/* A newer checkpoint that lacks a share is as good a reason to fall back as damage is, and no more
 * of one to start afresh. */
static int note_missing_share(struct resume_context *context, const struct list_item *chosen)
{
    ckpt_run *run = context->run;
    struct resolution newest;
    TRY(resolve_newest_share(&newest, run));
    const struct list_item *share = resolution_item(&newest);
    int rc = CKPT_OK;
    if (share &&
        (!chosen || (share->info.step >= chosen->info.step &&
                     summary_is_after(&share->description.summary, &chosen->description.summary))))
        rc = fail(CKPT_ECORRUPT, "%s was saved by %" PRIu32 " nodes, and some of its shares are %s",
                  list_item_label(share).text, share->info.share_count,
                  run->mirror_store ? "neither on this job's disks nor in the mirror"
                                    : "on none of this job's disks");
    resolution_free(&newest);
    if (rc == CKPT_OK || chosen) {
        failure_keep(&context->damage, rc);
        return CKPT_OK;
    }
    return fail(
        context->options.mode == CKPT_RESUME_FRESH ? CKPT_EEXISTS : rc,
        "run \"%s\" cannot start fresh, and has nothing whole to resume from: %s. Start the "
        "job on those nodes, or run `chunkpoint drain` on each of them%s, or use a new run",
        run->name, ckpt_error_message(), run->mirror_store ? "" : ", --to a store to resume from");
}

/* Brings the log up to what the store really has of the run. */
static int recover_in(ckpt_store *store, struct resume_context *context)
{
    ckpt_run *run = context->run;
    TRY(damage_recheck_for(store, run->name));
    struct recovery recovery = {.store = store,
                                .run = run->name,
                                .generation = mirror_last_seen(run->mirror).generation,
                                .awaits_mirror = run->mirror && store == run->store};
    TRY(recovery_before_resume(&recovery));
    failure_keep(&context->damage, failure_raise(&recovery.unrecoverable));
    return CKPT_OK;
}

static int in_both_stores(struct resume_context *context,
                          int (*step)(ckpt_store *store, struct resume_context *context))
{
    TRY(step(context->run->store, context));
    int rc = context->run->mirror_store ? step(context->run->mirror_store, context) : CKPT_OK;
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror cannot be read");
}

static int check_fresh_start(ckpt_store *store, struct resume_context *context)
{
    (void)context;
    return store->options.flags & CKPT_STORE_FORCE ? CKPT_OK : recovery_check_fresh_start(store);
}

static int choose_next(struct resolution *resolution, struct resume_context *context)
{
    const char *name = context->run->name;
    if (context->has_forked)
        return failure_raise(&context->last_failure);
    if (!context->falls_back && context->options.mode != CKPT_RESUME_FRESH)
        return resolve_address(resolution, context->run, context->address);
    /* With one more checkpoint marked, an older mark or a second manifest may matter. */
    if (!context->has_recovered || context->last_failure.status == CKPT_ECORRUPT)
        TRY(in_both_stores(context, recover_in));
    context->has_recovered = true;
    /* What failed on the nodes' disks may yet load from the mirror alone. */
    if (context->last_failure.status == CKPT_ECORRUPT &&
        !(context->was_in_mirror && uid_is_set(context->run->nodes.last_spread)))
        TRY(map_mark(&context->tried, &context->last_save, sizeof context->last_save));
    TRY(choose_untried(resolution, context));
    const struct list_item *item = resolution_item(resolution);
    /* A predecessor that is still alive may have rotated the checkpoint away under the load. If it
     * is still the newest, then what was not found is one of its entries, unless the nodes were
     * reading the mirror's copy, which may have been sent again. */
    bool has_copies = run_has_nodes(context->run) && context->run->mirror_store;
    if (context->last_failure.status == CKPT_ENOTFOUND &&
        (!item || (!has_copies && uid_equal(item->save, context->last_save))))
        return failure_raise(&context->last_failure);
    TRY(note_missing_share(context, item));
    if (item && context->options.mode == CKPT_RESUME_FRESH)
        return fail(CKPT_EEXISTS,
                    "run \"%s\" has checkpoints up to step %" PRId64
                    ", so it cannot start fresh: resume it, or use a new run",
                    name, item->info.step);
    if (item) {
        context->last_save = item->save;
        context->was_in_mirror = resolution->in_mirror;
        return CKPT_OK;
    }
    if (context->damage.status != CKPT_OK)
        return fail(CKPT_ECORRUPT,
                    "run \"%s\" has checkpoints, but none of them loads (finish copying the store, "
                    "or try `chunkpoint repair`, with --from if there is a copy): %s",
                    name, context->damage.message);
    TRY(resolve_check_none_set_aside(context->run));
    TRY(in_both_stores(context, check_fresh_start));
    if (context->start_from) {
        context->has_forked = true;
        resolution_free(resolution);
        return resolve_address(resolution, context->run, context->start_from);
    }
    if (context->options.mode == CKPT_RESUME_MUST)
        return fail(CKPT_ENOTFOUND, "run \"%s\" has no checkpoint to resume from", name);
    return CKPT_OK;
}

static int restore(struct resume_context *context, ckpt_checkpoint *checkpoint)
{
    const ckpt_resume_options *options = &context->options;
    checkpoint->is_resumed = true;
    TRY(resume_fit_check(checkpoint, options));
    return checkpoint_restore_together(checkpoint, options->pieces, options->piece_count,
                                       options->restore, options->restore_arg);
}

/* `*again` is set if this checkpoint failed and another may do. */
static int try_next(ckpt_checkpoint **resumed, bool *again, struct resume_context *context)
{
    ckpt_run *run = context->run;
    struct resolution resolution = {0};
    int rc = group_leads(&run->group) ? choose_next(&resolution, context) : CKPT_OK;
    if (rc == CKPT_OK && group_leads(&run->group))
        rc = log_last_read(&context->chosen_at, &run->history->log, NULL);
    rc = group_agree(&run->group, rc);
    if (rc != CKPT_OK) {
        resolution_free(&resolution);
        return rc;
    }
    run->nodes.last_spread = (struct uid){0};
    rc = checkpoint_open_together(resumed, run, &resolution, CKPT_OK);
    if (rc == CKPT_OK && context->falls_back)
        rc = blind_check_resume(run, *resumed ? (*resumed)->item : NULL);
    if (rc == CKPT_OK && *resumed)
        rc = restore(context, *resumed);
    if (rc == CKPT_OK)
        return rc;
    context->last_failure = (struct failure){0};
    failure_keep(&context->last_failure, rc);
    *again = context->falls_back &&
             (rc == CKPT_ECORRUPT || (rc == CKPT_ENOTFOUND && context->vanished++ < MOST_VANISHED));
    if (rc == CKPT_ECORRUPT) {
        failure_keep(&context->damage, rc);
        if (uid_is_set(run->nodes.last_spread))
            run->nodes.distrusted = run->nodes.last_spread;
    }
    ckpt_checkpoint_close(*resumed);
    *resumed = NULL;
    return failure_raise(&context->last_failure);
}

struct nan_check {
    ckpt_store *warned;
    const struct list_item *item;
};

/* Some states hold NaN on purpose, so only a rise is worth a word. */
static int look_before_nan(void *arg, struct state *state)
{
    const struct nan_check *check = arg;
    const struct summary *own = &check->item->description.summary, *before = NULL;
    const struct run_state *run;
    TRY(state_read_run(&run, state, check->item->description.run));
    VEC_EACH (checkpoint, &run->checkpoints) {
        const struct summary *other = &checkpoint->summary;
        if (checkpoint->state == CKPT_STATE_LIVE && summary_is_after(own, other) &&
            other->nans.is_known && other->nans.count < own->nans.count &&
            (!before || other->nans.count <= before->nans.count))
            before = other;
    }
    if (before && own->nans.name_count > 0)
        store_warn(check->warned,
                   "%s has NaN in \"%.200s\" (tensors with NaN: %" PRIu64 ", and at step %" PRId64
                   ": %" PRIu64 "): if the run has diverged, resume from that step",
                   list_item_label(check->item).text, own->nans.names[0], own->nans.count,
                   before->step, before->nans.count);
    return CKPT_OK;
}

static void continue_from(struct resume_context *context, const struct list_item *item)
{
    ckpt_run *run = context->run;
    const struct summary *summary = &item->description.summary;
    run->job = (struct job_history){.last = summary->id};
    run->last_save = (struct uid){0};
    if (strcmp(item->description.run, run->name) == 0) {
        run->job.has_resumed = true;
        run->job.last_step = summary->step;
        run->job.lineage = summary->lineage;
        run->job.resumed_at = context->chosen_at;
    }
    run->active_at = run->job.resumed_at;
    if (group_leads(&run->group) && context->falls_back && run->job.has_resumed)
        log_look_from(&(context->was_in_mirror ? run->mirror_store : run->history)->log, 0,
                      look_before_nan, &(struct nan_check){run->store, item}, NULL);
    if (group_leads(&run->group))
        job_policy_observe(&run->job_policy, run->history, run->name, false);
    run->saved_at_ms = clock_steady_ms();
    if (context->damage.status != CKPT_OK)
        store_warn(run->store, "resumed from %s, because %s", list_item_label(item).text,
                   context->damage.message);
}

static int take_start(struct resume_context *context)
{
    if (!context->falls_back)
        return fail(CKPT_EINVAL,
                    "start_from is for a resume from the run's own latest checkpoint, not from %s",
                    context->address);
    context->start_from = run_address(context->run, context->options.start_from);
    return context->start_from ? CKPT_OK : CKPT_ENOMEM;
}

/* Any disk may have a whole save from a job that ran there alone, which the census must count. */
static int take_census(struct resume_context *context)
{
    ckpt_run *run = context->run;
    int rc =
        context->falls_back && run_leads_store(run) ? recover_in(run->store, context) : CKPT_OK;
    TRY(group_agree(&run->group, node_blame(run->store, rc)));
    return census_take_afresh(&run->nodes);
}

static int resume(ckpt_checkpoint **resumed, struct resume_context *context,
                  const ckpt_resume_options *options)
{
    ckpt_run *run = context->run;
    int rc = run_join(run); /* first, since blind ranks make it collective */
    if (rc == CKPT_OK)
        rc = options_copy(&context->options, sizeof context->options, options,
                          "ckpt_resume_options");
    if (rc == CKPT_OK)
        rc = flags_check(context->options.flags, RESUME_FIT_FLAGS);
    if (rc == CKPT_OK && (unsigned)context->options.mode > CKPT_RESUME_FRESH)
        rc = fail(CKPT_EINVAL, "unknown resume mode %d", (int)context->options.mode);
    if (rc == CKPT_OK && !(context->address = run_address(run, context->options.ref)))
        rc = CKPT_ENOMEM;
    if (rc == CKPT_OK)
        context->falls_back = refs_is_latest(context->address) &&
                              strcspn(context->address, "@") == strlen(run->name) &&
                              text_starts_with(context->address, run->name);
    if (rc == CKPT_OK && context->options.start_from)
        rc = take_start(context);
    TRY(group_agree(&run->group, rc));
    TRY(run_has_nodes(run) ? take_census(context) : CKPT_OK);
    bool again;
    do {
        again = false;
        rc = try_next(resumed, &again, context);
    } while (again);
    if (*resumed) {
        if (run_has_nodes(run)) /* so that every node's output says why it fell back */
            group_announce(&run->group, &context->damage, sizeof context->damage);
        continue_from(context, (*resumed)->item);
        mirror_look(run->mirror);
    }
    return rc;
}

int ckpt_run_resume(ckpt_checkpoint **resumed, ckpt_run *run, const ckpt_resume_options *options)
{
    REQUIRE(resumed);
    *resumed = NULL;
    TRY(run_check(run));
    struct resume_context context = {.run = run};
    int rc = resume(resumed, &context, options);
    mem_free(context.address);
    mem_free(context.start_from);
    map_free(&context.tried);
    return rc;
}
