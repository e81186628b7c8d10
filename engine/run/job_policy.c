/* Reading from the log which retention policy a run has, and which one earlier jobs gave it. */
#include "engine/run/job_policy.h"

struct policy_history_query {
    const struct policy_request *request;
    const char *run;
    VEC(uint64_t) first_commits; /* of each generation, since a job gives its policy there */
};

static int look_for_first_commits(void *arg, struct state *state)
{
    struct policy_history_query *query = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->run));
    if (!run || run->job_policy_state != JOB_POLICY_UNRECORDED ||
        policy_equal(run->policy, query->request->given))
        return CKPT_OK;
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint == run->checkpoints.items ||
            checkpoint[-1].summary.generation != checkpoint->summary.generation)
            TRY(VEC_PUSH(&query->first_commits, checkpoint->references.since));
    return CKPT_OK;
}

int job_policy_look_back(struct policy_request *request, ckpt_store *store, const char *run,
                         const cancel_flag *cancel)
{
    if (!request->is_given || request->has_committed)
        return CKPT_OK;
    struct policy_history_query query = {.request = request, .run = run};
    int rc = log_look_from(&store->log, 0, look_for_first_commits, &query, cancel);
    struct buffer object = {0};
    bool found = false;
    for (size_t i = query.first_commits.count; rc == CKPT_OK && !found && i-- > 0;) {
        struct record record;
        rc = log_read(&record, &object, store->storage, query.first_commits.items[i], cancel);
        found = record.notes_job_policy;
        request->was_given_before = found && policy_equal(record.job_policy, request->given);
        record_free(&record);
    }
    buffer_free(&object);
    VEC_FREE(&query.first_commits);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

struct policy_query {
    struct job_policy *job_policy;
    const char *run;
    bool has_committed;
};

static int look_at_policy(void *arg, struct state *state)
{
    const struct policy_query *query = arg;
    struct policy_request *request = &query->job_policy->request;
    request->has_committed |= query->has_committed;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->run));
    if (!run || !run->has_policy || (request->was_seen && policy_equal(request->seen, run->policy)))
        return CKPT_OK;
    arena_free(&query->job_policy->seen_memory);
    request->was_seen = false;
    TRY(policy_copy(&request->seen, run->policy.rules, run->policy.count,
                    &query->job_policy->seen_memory));
    request->was_seen = true;
    return CKPT_OK;
}

void job_policy_observe(struct job_policy *job_policy, ckpt_store *store, const char *run,
                        bool has_committed)
{
    log_look_from(&store->log, 0, look_at_policy,
                  &(struct policy_query){job_policy, run, has_committed}, NULL);
}
