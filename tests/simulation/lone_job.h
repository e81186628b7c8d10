/* A job of one rank that has the store to itself, and so may not fail without cause. */
#ifndef TESTS_SIMULATION_LONE_JOB_H
#define TESTS_SIMULATION_LONE_JOB_H

#include "tests/simulation/trainer.h"

struct lone_job {
    ckpt_store *store;
    struct trainer trainer;
    int run;
    const struct request *last; /* that it saved or resumed */
    bool overwrites;            /* with its next save, since nothing could be resumed */
};

/* Opens either run, and resumes. `rules` may be NULL. */
struct lone_job lone_job_start(const struct keeping *rules);

/* Saves the next step, with these bytes or with NULL any. */
const struct manifest *lone_job_save(struct lone_job *own, const struct variants *bytes);
void lone_job_end(struct lone_job *own);

#endif
