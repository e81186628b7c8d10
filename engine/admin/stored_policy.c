#include "engine/admin/stored_policy.h"

#include "engine/state/refs.h"
#include "engine/store/change.h"

struct policy_query {
    struct stored_policy *out;
    const char *run;
    struct arena *memory;
};

static int look_at_policy(void *arg, struct state *now)
{
    const struct policy_query *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    if (!run)
        return CKPT_OK;
    struct stored_policy *out = job->out;
    *out = (struct stored_policy){.run_exists = true,
                                  .has_checkpoints = run->checkpoints.count > 0,
                                  .has_policy = run->has_policy,
                                  .has_job_rules = run->job_policy == JOB_POLICY_KNOWN};
    TRY(policy_copy(&out->job_rules, run->job_rules.rules, run->job_rules.count, job->memory));
    return policy_copy(&out->rules, run->rules.rules, run->rules.count, job->memory);
}

int stored_policy_read(struct stored_policy *out, ckpt_store *store, const char *run,
                       struct arena *memory, const cancel_flag *cancel)
{
    *out = (struct stored_policy){0};
    return log_look(&store->log, look_at_policy, &(struct policy_query){out, run, memory}, cancel);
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
    struct policy rules;
    const struct policy *job_rules;
};

static bool is_stored(const struct policy_update *job, const struct run_state *run)
{
    return run && policy_equal(run->rules, job->rules) &&
           (!job->job_rules ||
            (run->job_policy == JOB_POLICY_KNOWN && policy_equal(run->job_rules, *job->job_rules)));
}

static int compose_policy(void *arg, struct state *now, struct record *change)
{
    const struct policy_update *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    for (size_t i = 0; run && run->checkpoints.count > 0 && i < job->rules.count; i++) {
        const ckpt_rule *rule = &job->rules.rules[i];
        if (rule_ranks(rule) && !run_has_metric(run, rule->metric) &&
            !policy_holds_for(job->rules, rule->metric))
            stored_policy_warn_of_metric(job->store, run, rule->metric);
    }
    change->kind = is_stored(job, run) ? RECORD_NONE : RECORD_POLICY;
    change->run = job->run;
    change->rules = job->rules;
    change->notes_job_policy = job->job_rules != NULL;
    change->job_rules = job->job_rules ? *job->job_rules : (struct policy){0};
    return CKPT_OK;
}

int stored_policy_write(ckpt_store *store, const char *run, struct policy rules,
                        const struct policy *job_rules)
{
    return store_change(store, compose_policy,
                        &(struct policy_update){store, run, rules, job_rules}, NULL);
}

int ckpt_store_set_policy(ckpt_store *store, const char *run, const ckpt_rule *rules, size_t count)
{
    TRY(store_check(store));
    TRY(run_name_check(run));
    struct arena memory = {0};
    struct policy checked;
    int rc = policy_copy(&checked, rules, count, &memory);
    if (rc == CKPT_OK)
        rc = stored_policy_write(store, run, checked, NULL);
    arena_free(&memory);
    return rc;
}
