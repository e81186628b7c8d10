/* A sync on request: what is selected, whether it may be merged, and what becomes of the policy. */
#include "base/table.h"
#include "engine/admin/stored_policy.h"
#include "engine/state/run_patterns.h"
#include "engine/sync/run_identity.h"
#include "engine/sync/sync.h"

#include <string.h>

struct selected_run {
    const char *run;
    struct uid only; /* zero for the whole run */
    bool is_named;   /* and not only matched */
};

struct store_sync {
    struct syncer syncer;
    bool prunes;
    struct arena arena;
    VEC(const char *) addresses;
    VEC(struct selected_run) selection;
};

static int select_run(struct store_sync *sync, const char *run, struct uid only, bool is_named)
{
    if (sync->syncer.as && sync->selection.count > 0 &&
        strcmp(sync->selection.items->run, run) != 0)
        return fail(CKPT_EINVAL, "only one run can be copied under the name \"%s\": say which",
                    sync->syncer.as);
    const char *name = arena_strdup(&sync->arena, run);
    return name ? VEC_PUSH(&sync->selection, (struct selected_run){name, only, is_named})
                : CKPT_ENOMEM;
}

/* NULL selects every run. A pattern before a ref means that checkpoint of each run. */
static int select_address(struct store_sync *sync, struct state *state, const char *address)
{
    struct matched_runs runs = {0};
    struct resolved_refs refs = {0};
    int rc =
        address && strchr(address, '@')
            ? runs_resolve_each(&refs, state, address, store_ref_flags(sync->syncer.copier.from, 0))
            : runs_match(&runs, state, address);
    for (size_t i = 0; rc == CKPT_OK && i < runs.count + refs.count; i++) {
        const char *run = refs.count ? refs.items[i].run->name : runs.items[i]->name;
        rc = select_run(sync, run,
                        refs.count ? refs.items[i].checkpoint->summary.id : (struct uid){0},
                        address && strcmp(run, refs_run_name(address).text) == 0);
    }
    VEC_FREE(&runs);
    VEC_FREE(&refs);
    return rc;
}

static int look_at_selection(void *arg, struct state *state)
{
    struct store_sync *sync = arg;
    VEC_EACH (address, &sync->addresses)
        TRY(select_address(sync, state, *address));
    return sync->addresses.count == 0 ? select_address(sync, state, NULL) : CKPT_OK;
}

static const char *name_there(const struct store_sync *sync, const struct selected_run *selected)
{
    return sync->syncer.as ? sync->syncer.as : selected->run;
}

/* A run that has checkpoints there and no rule keeps everything, as an archive does: given a
 * policy, it would lose them at its next commit. */
static int carry_policy(struct store_sync *sync, const struct selected_run *selected)
{
    const struct copier *copier = &sync->syncer.copier;
    const cancel_flag *cancel = &sync->syncer.meter->cancel;
    const char *as = name_there(sync, selected);
    struct stored_policy here, there;
    TRY(stored_policy_read(&here, copier->from, selected->run, &sync->arena, cancel));
    TRY(stored_policy_read(&there, copier->to, as, &sync->arena, cancel));
    if (here.has_policy && !there.has_policy && !there.has_checkpoints)
        return stored_policy_write(copier->to, as, here.policy,
                                   here.has_job_policy ? &here.job_policy : NULL, POLICY_UNSAID);
    if (!policy_equal(here.policy, there.policy))
        store_warn(copier->to, "run \"%s\" %s in %s, until `chunkpoint policy` changes that", as,
                   there.policy.count ? "has a policy of its own" : "keeps everything",
                   store_address(copier->to));
    return CKPT_OK;
}

static int prune_there(struct store_sync *sync, const struct selected_run *selected)
{
    enum {
        STEP = 1,
        ID,
        ACTION
    };
    ckpt_table *report = sync->syncer.report, *decisions;
    int rc = ckpt_store_prune(&decisions, sync->syncer.copier.to, name_there(sync, selected), 0);
    for (size_t row = 0; row < ckpt_table_rows(decisions); row++) {
        if (strcmp(ckpt_table_get(decisions, row, ACTION)->text, "remove") != 0)
            continue;
        table_add_text(report, "removed");
        table_add_text(report, selected->run);
        table_add_integer(report, ckpt_table_get(decisions, row, STEP)->integer);
        table_add_text(report, ckpt_table_get(decisions, row, ID)->text);
        table_add_null(report);
        table_add_integer(report, 0);
    }
    ckpt_table_free(decisions);
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

static int drop_runs_removed_there(struct store_sync *sync)
{
    const struct copier *copier = &sync->syncer.copier;
    size_t kept = 0;
    VEC_EACH (selected, &sync->selection) {
        bool is_erased = false;
        if (!selected->is_named)
            TRY(run_identity_is_erased(&is_erased, copier->from, selected->run, copier->to,
                                       name_there(sync, selected)));
        if (is_erased)
            store_warn(copier->to,
                       "%s has removed run \"%s\": name it to bring it back, with --as if its name "
                       "is in use again",
                       store_address(copier->to), selected->run);
        else
            sync->selection.items[kept++] = *selected;
    }
    sync->selection.count = kept;
    return CKPT_OK;
}

/* Every name is checked before anything is written. The policies go first, so that a sync which is
 * interrupted has brought them. */
static int prepare(struct store_sync *sync)
{
    const struct copier *copier = &sync->syncer.copier;
    const cancel_flag *cancel = &sync->syncer.meter->cancel;
    TRY(log_look(&copier->from->log, look_at_selection, sync, cancel));
    TRY(drop_runs_removed_there(sync));
    VEC_EACH (selected, &sync->selection)
        TRY(run_identity_check(copier->from, selected->run, copier->to, name_there(sync, selected),
                               false, cancel));
    TRY(store_prepare_write(copier->to, cancel));
    VEC_EACH (selected, &sync->selection)
        TRY(uid_is_set(selected->only) ? CKPT_OK : carry_policy(sync, selected));
    return CKPT_OK;
}

static int run_sync(ckpt_op *op, void *arg)
{
    struct store_sync *sync = arg;
    struct syncer *syncer = &sync->syncer;
    syncer->meter = op_meter(op);
    TRY(sync_new_report(&syncer->report, op));
    TRY(prepare(sync));
    VEC_EACH (selected, &sync->selection) {
        syncer->only = uid_is_set(selected->only) ? &selected->only : NULL;
        TRY(sync_run(syncer, selected->run));
    }
    VEC_EACH (selected, &sync->selection)
        TRY(sync->prunes ? prune_there(sync, selected) : CKPT_OK);
    if (syncer->damaged <= 1)
        return failure_raise(&syncer->first_damage);
    return fail(syncer->first_damage.status, "%zu checkpoints were not copied; first, %s",
                syncer->damaged, syncer->first_damage.message);
}

static void release_sync(void *arg)
{
    struct store_sync *sync = arg;
    copier_free(&sync->syncer.copier);
    ckpt_store_close(sync->syncer.copier.from);
    ckpt_store_close(sync->syncer.copier.to);
    VEC_FREE(&sync->addresses);
    VEC_FREE(&sync->selection);
    arena_free(&sync->arena);
    mem_free(sync);
}

static int copy_arguments(struct store_sync *sync, const char *const *selection, size_t count,
                          const ckpt_sync_options *given)
{
    ckpt_sync_options options;
    TRY(options_copy(&options, sizeof options, given, "ckpt_sync_options"));
    TRY(flags_check(options.flags, CKPT_SYNC_PRUNE));
    sync->prunes = options.flags & CKPT_SYNC_PRUNE;
    TRY(options.as ? run_name_check(options.as) : CKPT_OK);
    if (options.as && !(sync->syncer.as = arena_strdup(&sync->arena, options.as)))
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++) {
        REQUIRE(selection && selection[i]);
        const char *address = arena_strdup(&sync->arena, selection[i]);
        TRY(address ? VEC_PUSH(&sync->addresses, address) : CKPT_ENOMEM);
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
    struct store_sync *sync = mem_alloc(1, sizeof *sync);
    if (!sync)
        return CKPT_ENOMEM;
    copier_init(&sync->syncer.copier, store_retain(source), store_retain(destination), NULL);
    int rc = copy_arguments(sync, selection, count, options);
    if (rc == CKPT_OK)
        return op_start(op, run_sync, release_sync, sync);
    release_sync(sync);
    return rc;
}

int ckpt_store_sync(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                    const char *const *selection, size_t count)
{
    return ckpt_store_sync_with(op, source, destination, selection, count, NULL);
}
