/* One rank's resumes and saves, and the checks on their answers. Its process says what its job is.
 */
#ifndef TESTS_SIMULATION_TRAINER_H
#define TESTS_SIMULATION_TRAINER_H

#include "tests/simulation/client.h"

typedef struct trainer {
    site where;
    ckpt_run *run;
    uint32_t rank;
    bool leaves_copies; /* of what all ranks hold, to rank 0 */
} trainer;

/* `*resumed` is the first manifest of the checkpoint whose bytes it got, or NULL. */
int trainer_resume(const manifest **resumed, const trainer *self, ref wanted, horizon since,
                   unsigned refusals);

bool trainer_save(const trainer *self, request *asked, unsigned refusals);

/* Makes this process a new job of one rank. `rules` may be NULL. */
trainer trainer_open(ckpt_store *store, site where, int run, const keeping *rules);
void trainer_close(trainer *self);

/* A plain save of the step after `before`, which may be NULL. */
request *request_to_save(int run, const request *before);

#endif
