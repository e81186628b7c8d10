/* Holding the answers that a cluster's jobs get to what the engine promises. */
#ifndef TESTS_SIMULATION_CLUSTER_PROMISES_H
#define TESTS_SIMULATION_CLUSTER_PROMISES_H

#include "tests/simulation/cluster/holdings.h"

/* For a resume that succeeded. `resumed` is NULL after a fresh start. */
void promise_resume(const struct launch *launch, const struct version *resumed, bool has_warned);

/* The statuses with which the job's resume may be refused, as for `succeeds`. */
unsigned promise_resume_refusals(const struct launch *launch);

/* For a call of the job's that has failed, with the thread's message. */
void promise_no_fence(const struct launch *launch, int status);

void promise_mirrored(const struct version *version);

/* For a job whose wait for the mirror began then, and has succeeded. */
void promise_caught_up(const struct launch *launch, int64_t since);

/* Once every disk has been drained in calm weather. */
void promise_drained(void);

#endif
