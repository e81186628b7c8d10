/* How the ranks meet when a run opens: they connect, check that they mean the same run, and find
 * out who can see the store. */
#ifndef ENGINE_OPS_MEETING_H
#define ENGINE_OPS_MEETING_H

#include "engine/ops/run.h"

/* Makes the run's group. It does no collective step, so a failure here reaches no other rank. */
int meeting_connect(ckpt_run *run, const ckpt_run_options *options);

/* Collective. `status` is each rank's so far. */
int meeting_hold(ckpt_run *run, int status);

#endif
