/* Blind ranks: those of a run that gathers which cannot see the store. No background thread can
 * tell them how a save ended, so rank 0 does, in a collective step on the caller's thread. */
#ifndef ENGINE_RUN_BLIND_H
#define ENGINE_RUN_BLIND_H

#include "engine/run/run.h"

/* Collective while `run->outcome_pending`, and otherwise it does nothing. Returns false, on every
 * rank, if rank 0's save is still running when its timeout has passed. */
bool blind_tell_outcome(ckpt_run *run, int64_t timeout_ms);

#endif
