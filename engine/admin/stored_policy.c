/* Reading a run's retention policy from the log, and appending a record that changes it. */
#include "engine/admin/stored_policy.h"

#include "engine/state/run_patterns.h"
#include "engine/store/change.h"

struct policy_query {
    struct stored_policy *out;
    const char *run;
    struct arena *arena;
};

static int look_at_policy(void *arg, struct state *state)
{
    const struct policy_query *query = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->run));
    if (!run)
        return CKPT_OK;
    struct stored_policy *out = query->out;
    *out = (struct stored_policy){.source = run->policy_source,
                                  .run_exists = true,
                                  .has_checkpoints = run_last(run, false) != NULL,
                                  .has_policy = run->has_policy,
                                  .has_job_policy = run->job_policy_state == JOB_POLICY_KNOWN};
    TRY(policy_copy(&out->job_policy, run->job_policy.rules, run->job_policy.count, query->arena));
    return policy_copy(&out->policy, run->policy.rules, run->policy.count, query->arena);
}

int stored_policy_read(struct stored_policy *out, ckpt_store *store, const char *run,
                       struct arena *arena, const cancel_flag *cancel)
{
    *out = (struct stored_policy){0};
    return log_look(&store->log, look_at_policy, &(struct policy_query){out, run, arena}, cancel);
}

void stored_policy_warn_of_metric(ckpt_store *store, const struct run_state *run,
                                  const char *metric)
{
    struct buffer text = {0};
    refs_explain_unknown_metric(&text, run, metric, (struct metric_set){0});
    store_warn(store, "%s", buffer_text(&text));
    buffer_free(&text);
}

struct policy_update {
    ckpt_store *store;
    const char *run;
    struct policy policy;
    const struct policy *job_policy;
    enum policy_source source;
    const struct stored_policy *seen;
    bool is_typed; /* the run's name, by a person who may have meant a pattern */
};

static bool is_stored(const struct policy_update *update, const struct run_state *run)
{
    return run && policy_equal(run->policy, update->policy) &&
           (run->policy_source == POLICY_FOLLOWED) == (update->source == POLICY_FOLLOWED) &&
           (!update->job_policy || (run->job_policy_state == JOB_POLICY_KNOWN &&
                                    policy_equal(run->job_policy, *update->job_policy)));
}

static bool has_changed(const struct stored_policy *seen, const struct run_state *run)
{
    return seen && run && run->has_policy &&
           (!seen->has_policy || seen->source != run->policy_source ||
            !policy_equal(seen->policy, run->policy));
}

static int compose_policy(void *arg, struct state *state, struct record *record)
{
    const struct policy_update *update = arg;
    struct run_state *run;
    TRY((update->is_typed ? state_find_listed_run : state_find_run)(&run, state, update->run));
    TRY(!run && update->is_typed ? runs_refuse_pattern(state, update->run) : CKPT_OK);
    if (has_changed(update->seen, run))
        return CKPT_OK;
    for (size_t i = 0; run && run->checkpoints.count > 0 && i < update->policy.count; i++) {
        const ckpt_rule *rule = &update->policy.rules[i];
        if (rule_ranks(rule) && !run_has_metric(run, rule->metric) &&
            !policy_holds_for(update->policy, rule->metric))
            stored_policy_warn_of_metric(update->store, run, rule->metric);
    }
    record->kind = is_stored(update, run) ? RECORD_NONE : RECORD_POLICY;
    record->run = update->run;
    record->policy = update->policy;
    record->policy_source = update->source;
    record->notes_job_policy = update->job_policy != NULL;
    record->job_policy = update->job_policy ? *update->job_policy : (struct policy){0};
    return CKPT_OK;
}

int stored_policy_write(ckpt_store *store, const char *run, struct policy policy,
                        const struct policy *job_policy, enum policy_source source)
{
    return store_change(
        store, compose_policy,
        &(struct policy_update){store, run, policy, job_policy, source, NULL, false}, NULL);
}

int stored_policy_follow(ckpt_store *store, const char *run, struct policy policy,
                         const struct policy *job_policy, const struct stored_policy *seen)
{
    struct policy_update update = {store, run, policy, job_policy, POLICY_FOLLOWED, seen, false};
    return store_change(store, compose_policy, &update, NULL);
}

int ckpt_store_set_policy(ckpt_store *store, const char *run, const ckpt_rule *rules, size_t count)
{
    TRY(store_check(store));
    TRY(run_name_check(run));
    struct arena arena = {0};
    struct policy checked;
    int rc = policy_copy(&checked, rules, count, &arena);
    if (rc == CKPT_OK)
        rc = store_change(
            store, compose_policy,
            &(struct policy_update){store, run, checked, NULL, POLICY_OWN, NULL, true}, NULL);
    arena_free(&arena);
    return rc;
}
