/* Settling a save on several nodes. Each node holds its share once that is durable, and no
 * background thread can learn more. So the ranks find out in a collective step whether the
 * checkpoint is whole. Only then does it count for retention, and do the nodes commit their shares.
 * If the job dies first, the next one's census finds the held shares. */
#ifndef ENGINE_RUN_SETTLE_H
#define ENGINE_RUN_SETTLE_H

#include "engine/run/run.h"

/* Collective while `run->outcome_pending`, and otherwise it does nothing. It serves blind ranks
 * too. Returns false, on every rank, if the save is still running when rank 0's timeout has passed.
 */
bool settle_outcome(ckpt_run *run, int64_t timeout_ms);

/* Collective, for a run on several nodes with no outcome pending. Brings to every disk the metrics,
 * tags and policy that any has been given, and to the history what the mirror is to send. */
int settle_edits(ckpt_run *run);

#endif
