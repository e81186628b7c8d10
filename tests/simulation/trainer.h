/* One rank's resumes and saves, and the checks on their answers. Its process says what its job is.
 */
#ifndef TESTS_SIMULATION_TRAINER_H
#define TESTS_SIMULATION_TRAINER_H

#include "tests/simulation/client.h"

struct trainer {
    enum site where;
    ckpt_run *run;
    uint32_t rank;
    bool leaves_copies; /* of what all ranks hold, to rank 0 */
};

/* `*resumed` is the first manifest of the checkpoint whose bytes it got, or NULL. */
int trainer_resume(const struct manifest **resumed, const struct trainer *trainer,
                   struct ref wanted, struct horizon since, unsigned refusals);

bool trainer_save(const struct trainer *trainer, struct request *request, unsigned refusals);

/* Makes this process a new job of one rank. `rules` may be NULL. */
struct trainer trainer_open(ckpt_store *store, enum site where, int run,
                            const struct keeping *rules);
void trainer_close(struct trainer *trainer);

/* A plain save of the step after `before`, which may be NULL. */
struct request *request_to_save(int run, const struct request *before);

#endif
