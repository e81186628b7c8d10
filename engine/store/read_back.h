/* Reading back a turn of what a writer reuses. That starts when its save ends, so it takes none of
 * the next save's time, and that save knows of any rot before it skips a chunk. */
#ifndef ENGINE_STORE_READ_BACK_H
#define ENGINE_STORE_READ_BACK_H

#include "engine/pipeline/reuse.h"
#include "engine/store/store.h"

/* NULL is none. */
typedef struct sample sample;

/* For a memo that has just been filled from one save. If it cannot start, the memo is cleared. */
void sample_start(sample **out, ckpt_store *store, memo *seen);

/* Waits for it, tells the next save's rule what it found, and frees it. If it could not be read,
 * the memo is cleared, so that the save checks every chunk for itself. */
int sample_finish(sample **taken, reuse *rule, const ticket *pass, memo *seen);

void sample_cancel(sample **taken);

#endif
