/* What must hold after any fault, for every sweep. */
#ifndef TESTS_ENGINE_SWEEPS_CHECKER_H
#define TESTS_ENGINE_SWEEPS_CHECKER_H

#include "tests/engine/sweeps/scenarios.h"

/* Checks, in this order, that:
 *
 * - a new reader lists the steps of a stage that `pending` allows, and loads each with the right
 * bytes;
 * - a scenario that repeats now succeeds, and reaches its last stage;
 * - a new job resumes from the last step, and saves;
 * - a gc on the next day leaves those checkpoints whole, and nothing else.
 *
 * Most faults leave a store like an earlier one: the same names and sizes, ids aside. Unless the
 * sweep is thorough, only the first of those is written to, and the rest are only read.
 *
 * `survivor` is the handle that met the fault, which then does the writing, or NULL if its process
 * died. It is closed. Returns a failure, rather than ending the test, if anything is amiss. */
int check_store(const struct scenario *play, const struct trial *place, struct promise pending,
                ckpt_store *survivor);

#endif
