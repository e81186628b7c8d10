/* What is done to a whole store from outside, and the jobs that meet the result. All but the copier
 * act alone, in calm weather. */
#ifndef TESTS_SIMULATION_OPERATOR_H
#define TESTS_SIMULATION_OPERATOR_H

/* Copies the store file by file in the order of names, while the others work. */
void *act_as_copier(void *arg);

/* Goes on in that copy. */
void *act_as_heir(void *arg);

/* Resumes a run in a copy that has stopped anywhere, then finishes the copy and goes on in it. */
void try_half_copy(int run);

/* Resumes and saves, and may not fail without cause. Then it may save on over a rotten chunk or
 * under a reader, or try a copy of the store before that is finished. */
void *act_as_last_job(void *arg);

/* Deletes every file that is older than some time, between two saves of a job or after its last. */
void *act_as_purger(void *arg);

#endif
