/* The retention policy that a job asks for, and the one that it last saw its run have.
 *
 * It is changed only by the save in flight or between saves, and with the log locked. */
#ifndef ENGINE_RUN_JOB_POLICY_H
#define ENGINE_RUN_JOB_POLICY_H

#include "engine/state/admission.h"
#include "engine/store/store.h"

struct job_policy {
    struct policy_request request;
    struct arena seen_memory;
};

/* Sets `was_given_before` where the state cannot tell, from the records of format 1. */
int job_policy_look_back(struct policy_request *request, ckpt_store *store, const char *run,
                         const cancel_flag *cancel);

/* Remembers the run's policy as the log was last read, in case the store is wiped. */
void job_policy_observe(struct job_policy *job_policy, ckpt_store *store, const char *run,
                        bool has_committed);

#endif
