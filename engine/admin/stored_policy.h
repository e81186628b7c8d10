/* Reading and writing a run's policy as a store has it. */
#ifndef ENGINE_ADMIN_STORED_POLICY_H
#define ENGINE_ADMIN_STORED_POLICY_H

#include "engine/store/store.h"

/* Zero if the store lacks the run. */
struct stored_policy {
    struct policy policy;
    struct policy job_policy; /* the last that a job asked for */
    enum policy_source source;
    bool run_exists, has_checkpoints, has_policy, has_job_policy;
};

int stored_policy_read(struct stored_policy *out, ckpt_store *store, const char *run,
                       struct arena *arena, const cancel_flag *cancel);

/* `job_policy` is NULL for a person's change. */
int stored_policy_write(ckpt_store *store, const char *run, struct policy policy,
                        const struct policy *job_policy, enum policy_source source);

/* Gives a mirror the policy that it follows, unless somebody has changed what was `seen` there. */
int stored_policy_follow(ckpt_store *store, const char *run, struct policy policy,
                         const struct policy *job_policy, const struct stored_policy *seen);

/* Warns of a best rule whose metric no checkpoint of the run has. */
void stored_policy_warn_of_metric(ckpt_store *store, const struct run_state *run,
                                  const char *metric);

#endif
