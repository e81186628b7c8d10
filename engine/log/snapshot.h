/* Snapshots: the state as of one record, so that opening a store need not read the whole log.
 *
 * They are only a short cut. One that is missing or damaged costs time and nothing else. */
#ifndef ENGINE_LOG_SNAPSHOT_H
#define ENGINE_LOG_SNAPSHOT_H

#include "backends/storage.h"
#include "engine/state/state.h"

/* Fills an empty state from the newest good snapshot, if there is one. */
int snapshot_read(struct state *out, struct storage *storage, const cancel_flag *cancel);

/* Writes one if it can, and deletes all but the newest two. */
void snapshot_write(struct state *state, struct storage *storage);

#endif
