/* The bases of an import's deltas. A job knows its own from its last save or load. */
#ifndef ENGINE_SAVE_IMPORT_BASES_H
#define ENGINE_SAVE_IMPORT_BASES_H

#include "engine/run/run.h"

/* Fills the run's chunk cache with the bases in its last checkpoint below `step`. Failing only
 * means that more is written. */
void import_bases_find(ckpt_run *run, int64_t step, const cancel_flag *cancel);

#endif
