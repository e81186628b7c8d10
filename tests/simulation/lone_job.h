/* A job of one rank that has the store to itself, and so may not fail without cause. */
#ifndef TESTS_SIMULATION_LONE_JOB_H
#define TESTS_SIMULATION_LONE_JOB_H

#include "tests/simulation/trainer.h"

typedef struct lone_job {
    ckpt_store *store;
    trainer self;
    int run;
    const request *last; /* that it saved or resumed */
    bool overwrites;     /* with its next save, since nothing could be resumed */
} lone_job;

/* Opens either run, and resumes. `rules` may be NULL. */
lone_job lone_job_start(const keeping *rules);

/* Saves the next step, with these bytes or with NULL any. */
const manifest *lone_job_save(lone_job *own, const variants *bytes);
void lone_job_end(lone_job *own);

#endif
