/* Reading back some of the stored chunks that a job reuses, a different share after each save, to
 * find silent damage. It starts when a save ends, so it takes none of the next save's time, and
 * that save knows of any damage before it skips a chunk. */
#ifndef ENGINE_STORE_READ_BACK_H
#define ENGINE_STORE_READ_BACK_H

#include "engine/pipeline/reuse.h"
#include "engine/store/store.h"

/* NULL is none. */
struct read_back;

/* For a chunk cache that has just been filled from one save. If it cannot start, the cache is
 * cleared. */
void read_back_start(struct read_back **out, ckpt_store *store, struct chunk_cache *cache);

/* Waits for it, tells the next save's `reuse` what it found, and frees it. If it could not be read,
 * the cache is cleared, so that the save checks every chunk for itself. */
int read_back_finish(struct read_back **read_back, struct reuse *reuse,
                     const struct reuse_set *reuse_set, struct chunk_cache *cache);

void read_back_cancel(struct read_back **read_back);

#endif
