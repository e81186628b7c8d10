/* A sync on request: what is selected, whether it may be merged, and what becomes of the policy. */
#include "base/table.h"
#include "engine/admin/stored_policy.h"
#include "engine/sync/run_identity.h"
#include "engine/sync/sync.h"

#include <string.h>

struct selected_run {
    const char *run;
    struct uid only; /* zero for the whole run */
};

struct store_sync {
    struct syncer job;
    bool prunes;
    struct arena memory;
    VEC(const char *) addresses;
    VEC(struct selected_run) selection;
};

static int select_run(struct store_sync *all, const char *run, struct uid only)
{
    if (all->job.as && all->selection.count > 0 && strcmp(all->selection.items->run, run) != 0)
        return fail(CKPT_EINVAL, "only one run can be copied under the name \"%s\": say which",
                    all->job.as);
    const char *name = arena_strdup(&all->memory, run);
    return name ? VEC_PUSH(&all->selection, (struct selected_run){.run = name, .only = only})
                : CKPT_ENOMEM;
}

static int look_at_selection(void *arg, struct state *now)
{
    struct store_sync *all = arg;
    VEC_EACH (address, &all->addresses) {
        struct resolved_ref found = {0};
        if (strchr(*address, '@'))
            TRY(refs_resolve(&found, now, *address, store_ref_flags(all->job.tool.from, 0)));
        else
            TRY(refs_find_run(&found.run, now, *address));
        TRY(select_run(all, found.run->name,
                       found.saved ? found.saved->facts.id : (struct uid){0}));
    }
    for (size_t i = 0; all->addresses.count == 0 && i < now->runs.count; i++)
        TRY(select_run(all, now->runs.items[i]->run.name, (struct uid){0}));
    return CKPT_OK;
}

static const char *name_there(const struct store_sync *all, const struct selected_run *one)
{
    return all->job.as ? all->job.as : one->run;
}

/* A run that has checkpoints there and no rule keeps everything, as an archive does: given a
 * policy, it would lose them at its next commit. */
static int carry_policy(struct store_sync *all, const struct selected_run *one)
{
    const struct copier *tool = &all->job.tool;
    const cancel_flag *cancel = &all->job.progress->cancel;
    const char *as = name_there(all, one);
    struct stored_policy here, there;
    TRY(stored_policy_read(&here, tool->from, one->run, &all->memory, cancel));
    TRY(stored_policy_read(&there, tool->to, as, &all->memory, cancel));
    if (here.has_policy && !there.has_policy && !there.has_checkpoints)
        return stored_policy_write(tool->to, as, here.rules,
                                   here.has_job_rules ? &here.job_rules : NULL);
    if (!policy_equal(here.rules, there.rules))
        store_warn(tool->to, "run \"%s\" %s in %s, until `chunkpoint policy` changes that", as,
                   there.rules.count ? "has a policy of its own" : "keeps everything",
                   store_address(tool->to));
    return CKPT_OK;
}

static int prune_there(struct store_sync *all, const struct selected_run *one)
{
    enum {
        STEP = 1,
        ID,
        ACTION
    };
    ckpt_table *report = all->job.report, *verdicts;
    int rc = ckpt_store_prune(&verdicts, all->job.tool.to, name_there(all, one), 0);
    for (size_t row = 0; row < ckpt_table_rows(verdicts); row++) {
        if (strcmp(ckpt_table_get(verdicts, row, ACTION)->text, "remove") != 0)
            continue;
        table_add_text(report, "removed");
        table_add_text(report, one->run);
        table_add_integer(report, ckpt_table_get(verdicts, row, STEP)->integer);
        table_add_text(report, ckpt_table_get(verdicts, row, ID)->text);
        table_add_null(report);
        table_add_integer(report, 0);
    }
    ckpt_table_free(verdicts);
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* Every name is checked before anything is written. The policies go first, so that a sync which is
 * interrupted has brought them. */
static int prepare(struct store_sync *all)
{
    const struct copier *tool = &all->job.tool;
    const cancel_flag *cancel = &all->job.progress->cancel;
    TRY(log_look(&tool->from->log, look_at_selection, all, cancel));
    VEC_EACH (each, &all->selection)
        TRY(run_identity_check(tool->from, each->run, tool->to, name_there(all, each), false,
                               cancel));
    TRY(store_prepare_write(tool->to, cancel));
    VEC_EACH (each, &all->selection)
        TRY(uid_is_set(each->only) ? CKPT_OK : carry_policy(all, each));
    return CKPT_OK;
}

static int run_sync(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "run",        "step",
                                          "id",     "attachment", "sent_bytes"};
    struct store_sync *all = arg;
    struct syncer *job = &all->job;
    job->progress = op_meter(op);
    TRY(op_new_report(&job->report, op, columns, COUNT_OF(columns)));
    TRY(prepare(all));
    VEC_EACH (each, &all->selection) {
        job->only = uid_is_set(each->only) ? &each->only : NULL;
        TRY(sync_run(job, each->run));
    }
    VEC_EACH (each, &all->selection)
        TRY(all->prunes ? prune_there(all, each) : CKPT_OK);
    if (job->damaged <= 1)
        return failure_raise(&job->first_damage);
    return fail(CKPT_ECORRUPT, "%zu checkpoints were not copied; first, %s", job->damaged,
                job->first_damage.message);
}

static void release_sync(void *arg)
{
    struct store_sync *all = arg;
    copier_free(&all->job.tool);
    ckpt_store_close(all->job.tool.from);
    ckpt_store_close(all->job.tool.to);
    VEC_FREE(&all->addresses);
    VEC_FREE(&all->selection);
    arena_free(&all->memory);
    mem_free(all);
}

static int copy_arguments(struct store_sync *all, const char *const *selection, size_t count,
                          const ckpt_sync_options *given)
{
    ckpt_sync_options options;
    TRY(options_copy(&options, sizeof options, given, "ckpt_sync_options"));
    TRY(flags_check(options.flags, CKPT_SYNC_PRUNE));
    all->prunes = options.flags & CKPT_SYNC_PRUNE;
    TRY(options.as ? run_name_check(options.as) : CKPT_OK);
    if (options.as && !(all->job.as = arena_strdup(&all->memory, options.as)))
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++) {
        REQUIRE(selection && selection[i]);
        const char *address = arena_strdup(&all->memory, selection[i]);
        TRY(address ? VEC_PUSH(&all->addresses, address) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

int ckpt_store_sync_with(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                         const char *const *selection, size_t count,
                         const ckpt_sync_options *options)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(source));
    TRY(store_check(destination));
    TRY(copy_check_distinct(source, destination));
    struct store_sync *all = mem_alloc(1, sizeof *all);
    if (!all)
        return CKPT_ENOMEM;
    copier_init(&all->job.tool, store_retain(source), store_retain(destination), NULL);
    int rc = copy_arguments(all, selection, count, options);
    if (rc == CKPT_OK)
        return op_start(op, run_sync, release_sync, all);
    release_sync(all);
    return rc;
}

int ckpt_store_sync(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                    const char *const *selection, size_t count)
{
    return ckpt_store_sync_with(op, source, destination, selection, count, NULL);
}
