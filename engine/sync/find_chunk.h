/* Finding a good copy of a damaged chunk. */
#ifndef ENGINE_SYNC_FIND_CHUNK_H
#define ENGINE_SYNC_FIND_CHUNK_H

#include "engine/pipeline/workspace.h"
#include "engine/store/store.h"

/* Finds a good copy of a chunk anywhere in a store, by its SHA-256 or if it has none by its id, and
 * leaves it in `scratch` as reader_fetch_one does. `chunk` is then that copy's. Gives CKPT_ECORRUPT
 * if there is none. */
int find_chunk(struct chunk *chunk, ckpt_store *store, struct catalog *catalog,
               struct scratch *scratch, struct meter *meter);

#endif
