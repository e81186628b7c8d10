/* Showing a run's policy, and applying it on request. */
#include "base/table.h"
#include "engine/admin/stored_policy.h"
#include "engine/state/refs.h"
#include "engine/state/retention.h"
#include "engine/store/change.h"

/* A table about one run, or about all. */
struct run_table {
    ckpt_store *store;
    const char *run;
    ckpt_table *table;
    struct arena memory;
    VEC(const char *) names;
    bool dry_run;
    size_t rows_before; /* those of the runs that are done */
};

static int look_for_runs(void *arg, struct state *now)
{
    struct run_table *job = arg;
    struct run_state *run;
    if (job->run) {
        TRY(refs_find_run(&run, now, job->run));
        return VEC_PUSH(&job->names, job->run);
    }
    VEC_EACH (slot, &now->runs) {
        const char *name = arena_strdup(&job->memory, (*slot)->run.name);
        TRY(name ? VEC_PUSH(&job->names, name) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

static int tabulate(ckpt_table **table, struct run_table *job, const char *const *columns,
                    size_t count, int (*add_run)(struct run_table *job))
{
    TRY(store_check(job->store));
    TRY(table_new(&job->table, columns, count));
    int rc = log_look(&job->store->log, look_for_runs, job, NULL);
    for (size_t i = 0; rc == CKPT_OK && i < job->names.count; i++) {
        job->run = job->names.items[i];
        rc = add_run(job);
    }
    VEC_FREE(&job->names);
    arena_free(&job->memory);
    *table = job->table;
    return table_finish(table, rc);
}

static int look_at_policy(void *arg, struct state *now)
{
    struct run_table *job = arg;
    struct run_state *run;
    TRY(refs_find_run(&run, now, job->run));
    for (const ckpt_rule *rule = run->rules.rules;
         rule && rule < run->rules.rules + run->rules.count; rule++) {
        table_add_text(job->table, run->name);
        table_add_text(job->table, rule_label(rule).text);
        table_add_text(job->table, rule_kind_name(rule->kind));
        table_add_integer(job->table, rule->count);
        table_add_text(job->table, *rule->metric ? rule->metric : NULL);
        table_add_integer(job->table, rule->from_step);
    }
    return CKPT_OK;
}

static int add_policy(struct run_table *job)
{
    return log_look_from(&job->store->log, 0, look_at_policy, job, NULL);
}

int ckpt_store_policy(ckpt_table **table, ckpt_store *store, const char *run)
{
    static const char *const columns[] = {"run", "rule", "kind", "count", "metric", "from_step"};
    REQUIRE(table);
    *table = NULL;
    return tabulate(table, &(struct run_table){.store = store, .run = run}, columns,
                    COUNT_OF(columns), add_policy);
}

static int add_decision(struct run_table *job, const struct retention_result *result,
                        const struct retention_decision *each, struct record *change)
{
    struct buffer reasons = {0};
    retention_explain(&reasons, result, each);
    table_add_text(job->table, job->run);
    table_add_integer(job->table, each->facts->step);
    table_add_text(job->table, uid_hex(each->facts->id).text);
    table_add_text(job->table, each->reasons ? "keep" : "remove");
    table_add_text(job->table, each->reasons ? buffer_text(&reasons) : NULL);
    int rc = buffer_status(&reasons);
    buffer_free(&reasons);
    return rc == CKPT_OK && !each->reasons ? record_add_id(change, each->facts->id) : rc;
}

static int compose_prune(void *arg, struct state *now, struct record *change)
{
    struct run_table *job = arg;
    struct run_state *run;
    TRY(state_require_whole(now, "pruning"));
    TRY(refs_find_run(&run, now, job->run));
    table_truncate(job->table, job->rows_before); /* a lost race judges the run anew */
    struct retention_result result;
    int rc = retention_evaluate(&result, now, run, NULL, change->time_ms);
    for (size_t i = 0; rc == CKPT_OK && i < result.verdicts.count; i++)
        rc = add_decision(job, &result, &result.verdicts.items[i], change);
    if (result.unknown_metric)
        stored_policy_warn_of_metric(job->store, run, result.unknown_metric);
    VEC_FREE(&result.verdicts);
    change->kind = change->id_count > 0 ? RECORD_REMOVE : RECORD_NONE;
    change->run = run->name;
    return rc;
}

static int look_at_prune(void *arg, struct state *now)
{
    struct record unused = {.time_ms = clock_wall_ms()};
    int rc = compose_prune(arg, now, &unused);
    record_free(&unused);
    return rc;
}

static int prune_run(struct run_table *job)
{
    job->rows_before = ckpt_table_rows(job->table);
    if (job->dry_run)
        return log_look_from(&job->store->log, 0, look_at_prune, job, NULL);
    return store_change(job->store, compose_prune, job, NULL);
}

int ckpt_store_prune(ckpt_table **table, ckpt_store *store, const char *run, unsigned flags)
{
    static const char *const columns[] = {"run", "step", "id", "action", "kept_by"};
    REQUIRE(table);
    *table = NULL;
    TRY(flags_check(flags, CKPT_PRUNE_DRY_RUN));
    struct run_table job = {.store = store, .run = run, .dry_run = flags & CKPT_PRUNE_DRY_RUN};
    return tabulate(table, &job, columns, COUNT_OF(columns), prune_run);
}
