/* Going on in a store that has lost files, as a person would who follows its messages. */
#ifndef TESTS_SIMULATION_RECOVERY_H
#define TESTS_SIMULATION_RECOVERY_H

#include "tests/simulation/ledger.h"

/* What such a store owes. */
struct debts {
    enum site where;
    bool may_need_repair;
    bool has_begun[RUNS]; /* so it may not start afresh, unless a repair has found nothing */

    /* Its log may lack the commits after this record. Those must be found only if they are a job's
     * newest. */
    uint64_t logged_to;

    /* The checkpoints that nobody has removed, and whose own files are all there. */
    const struct manifest *whole[MOST_MANIFESTS];
    size_t count;
};

/* As of now. */
struct debts debts_of(enum site where);

/* Resumes each run, and repairs the store if that is asked for. Checks that the debts are paid, and
 * that a new save loads. */
void recover(const struct debts *pending);

#endif
