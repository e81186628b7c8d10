#include "engine/run/job_policy.h"

struct policy_history_query {
    const struct policy_request *request;
    const char *run;
    VEC(uint64_t) first_commits; /* of each generation, since a job gives its policy there */
};

static int look_for_first_commits(void *arg, struct state *now)
{
    struct policy_history_query *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    if (!run || run->job_policy != JOB_POLICY_UNRECORDED ||
        policy_equal(run->rules, job->request->given))
        return CKPT_OK;
    VEC_EACH (saved, &run->checkpoints)
        if (saved == run->checkpoints.items ||
            saved[-1].facts.generation != saved->facts.generation)
            TRY(VEC_PUSH(&job->first_commits, saved->held.since));
    return CKPT_OK;
}

int job_policy_look_back(struct policy_request *request, ckpt_store *store, const char *run,
                         const cancel_flag *cancel)
{
    if (!request->is_given || request->has_committed)
        return CKPT_OK;
    struct policy_history_query job = {.request = request, .run = run};
    int rc = log_look_from(&store->log, 0, look_for_first_commits, &job, cancel);
    struct buffer object = {0};
    bool found = false;
    for (size_t i = job.first_commits.count; rc == CKPT_OK && !found && i-- > 0;) {
        struct record change;
        rc = log_read(&change, &object, store->io, job.first_commits.items[i], cancel);
        found = change.notes_job_policy;
        request->was_given_before = found && policy_equal(change.job_rules, request->given);
        record_free(&change);
    }
    buffer_free(&object);
    VEC_FREE(&job.first_commits);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

struct policy_query {
    struct job_policy *own;
    const char *run;
    bool has_committed;
};

static int look_at_policy(void *arg, struct state *now)
{
    const struct policy_query *job = arg;
    struct policy_request *request = &job->own->request;
    request->has_committed |= job->has_committed;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    if (!run || !run->has_policy || (request->was_seen && policy_equal(request->seen, run->rules)))
        return CKPT_OK;
    arena_free(&job->own->seen_memory);
    request->was_seen = false;
    TRY(policy_copy(&request->seen, run->rules.rules, run->rules.count, &job->own->seen_memory));
    request->was_seen = true;
    return CKPT_OK;
}

void job_policy_observe(struct job_policy *own, ckpt_store *store, const char *run,
                        bool has_committed)
{
    log_look_from(&store->log, 0, look_at_policy, &(struct policy_query){own, run, has_committed},
                  NULL);
}
