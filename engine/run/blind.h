/* Blind ranks: those of a run that gathers which cannot see the store. No background thread can
 * tell them how a save ended, so rank 0 does, in a collective step on the caller's thread. */
#ifndef ENGINE_RUN_BLIND_H
#define ENGINE_RUN_BLIND_H

#include "engine/run/run.h"

/* Collective while `run->outcome_pending`, and otherwise it does nothing. Returns false, on every
 * rank, if rank 0's save is still running when its timeout has passed. */
bool blind_tell_outcome(ckpt_run *run, int64_t timeout_ms);

/* A scheduler may give rank 0 to another node than the last job's, which has left the run on what
 * is now a blind rank's disk. These are collective. The first sets `blind_step`. The second refuses
 * a resume from `chosen`, or with NULL a fresh start, if such a disk has got further. */
int blind_survey_disks(ckpt_run *run);
int blind_check_resume(ckpt_run *run, const struct list_item *chosen);

/* The next wait for a save whose outcome the ranks must hear of. They talk after each, or they
 * would take a long save for the death of the rank that waits for it. */
struct outcome_wait {
    int64_t ms;
    bool is_last; /* within the timeout */
};

struct outcome_wait outcome_wait_next(const ckpt_run *run, int64_t started_ms, int64_t timeout_ms);

#endif
