/* Showing a run's policy, and applying it on request. */
#include "base/table.h"
#include "engine/admin/stored_policy.h"
#include "engine/state/retention.h"
#include "engine/state/run_patterns.h"
#include "engine/store/change.h"

/* A table about the runs that a pattern matches. */
struct run_table {
    ckpt_store *store;
    const char *run;
    ckpt_table *table;
    struct arena arena;
    VEC(const char *) names;
    bool dry_run;
    size_t rows_before; /* those of the runs that are done */
};

static int look_for_runs(void *arg, struct state *state)
{
    struct run_table *table = arg;
    struct matched_runs runs = {0};
    int rc = runs_match(&runs, state, table->run);
    for (size_t i = 0; rc == CKPT_OK && i < runs.count; i++) {
        const char *name = arena_strdup(&table->arena, runs.items[i]->name);
        rc = name ? VEC_PUSH(&table->names, name) : CKPT_ENOMEM;
    }
    VEC_FREE(&runs);
    return rc;
}

static int tabulate(ckpt_table **table, struct run_table *run_table, const char *const *columns,
                    size_t count, int (*add_run)(struct run_table *table))
{
    TRY(store_check(run_table->store));
    TRY(table_new(&run_table->table, columns, count));
    int rc = log_look(&run_table->store->log, look_for_runs, run_table, NULL);
    for (size_t i = 0; rc == CKPT_OK && i < run_table->names.count; i++) {
        run_table->run = run_table->names.items[i];
        rc = add_run(run_table);
    }
    VEC_FREE(&run_table->names);
    arena_free(&run_table->arena);
    *table = run_table->table;
    return table_finish(table, rc);
}

static int look_at_policy(void *arg, struct state *state)
{
    struct run_table *table = arg;
    struct run_state *run;
    TRY(refs_find_run(&run, state, table->run));
    for (const ckpt_rule *rule = run->policy.rules;
         rule && rule < run->policy.rules + run->policy.count; rule++) {
        table_add_text(table->table, run->name);
        table_add_text(table->table, rule_label(rule).text);
        table_add_text(table->table, rule_kind_name(rule->kind));
        table_add_integer(table->table, rule->count);
        table_add_text(table->table, *rule->metric ? rule->metric : NULL);
        table_add_integer(table->table, rule->from_step);
    }
    return CKPT_OK;
}

static int add_policy(struct run_table *table)
{
    return log_look_from(&table->store->log, 0, look_at_policy, table, NULL);
}

int ckpt_store_policy(ckpt_table **table, ckpt_store *store, const char *run)
{
    static const char *const columns[] = {"run", "rule", "kind", "count", "metric", "from_step"};
    REQUIRE(table);
    *table = NULL;
    return tabulate(table, &(struct run_table){.store = store, .run = run}, columns,
                    COUNT_OF(columns), add_policy);
}

static int add_decision(struct run_table *table, const struct retention_result *result,
                        const struct retention_decision *decision, struct record *record)
{
    struct buffer reasons = {0};
    retention_explain(&reasons, result, decision);
    table_add_text(table->table, table->run);
    table_add_integer(table->table, decision->summary->step);
    table_add_text(table->table, uid_hex(decision->summary->id).text);
    table_add_text(table->table, decision->reasons ? "keep" : "remove");
    table_add_text(table->table, decision->reasons ? buffer_text(&reasons) : NULL);
    int rc = buffer_status(&reasons);
    buffer_free(&reasons);
    return rc == CKPT_OK && !decision->reasons ? record_add_id(record, decision->summary->id) : rc;
}

static int compose_prune(void *arg, struct state *state, struct record *record)
{
    struct run_table *table = arg;
    struct run_state *run;
    TRY(state_require_undamaged(state, "pruning"));
    TRY(refs_find_run(&run, state, table->run));
    table_truncate(table->table, table->rows_before); /* a lost race evaluates the run anew */
    struct retention_result result;
    int rc = retention_evaluate(&result, state, run, NULL, record->time_ms);
    for (size_t i = 0; rc == CKPT_OK && i < result.decisions.count; i++)
        rc = add_decision(table, &result, &result.decisions.items[i], record);
    if (result.unknown_metric)
        stored_policy_warn_of_metric(table->store, run, result.unknown_metric);
    VEC_FREE(&result.decisions);
    record->kind = record->id_count > 0 ? RECORD_REMOVE : RECORD_NONE;
    record->run = run->name;
    return rc;
}

static int look_at_prune(void *arg, struct state *state)
{
    struct record unused = {.time_ms = clock_wall_ms()};
    int rc = compose_prune(arg, state, &unused);
    record_free(&unused);
    return rc;
}

static int prune_run(struct run_table *table)
{
    table->rows_before = ckpt_table_rows(table->table);
    if (table->dry_run)
        return log_look_from(&table->store->log, 0, look_at_prune, table, NULL);
    return store_change(table->store, compose_prune, table, NULL);
}

int ckpt_store_prune(ckpt_table **table, ckpt_store *store, const char *run, unsigned flags)
{
    static const char *const columns[] = {"run", "step", "id", "action", "kept_by"};
    REQUIRE(table);
    *table = NULL;
    TRY(flags_check(flags, CKPT_PRUNE_DRY_RUN));
    struct run_table run_table = {
        .store = store, .run = run, .dry_run = flags & CKPT_PRUNE_DRY_RUN};
    return tabulate(table, &run_table, columns, COUNT_OF(columns), prune_run);
}
