/* Cleanup (garbage collection): deleting the objects of ended saves. An object is dead, and is
 * deleted, unless a checkpoint or a held save uses it, an open save may be reusing it (it is
 * pinned), or a reader has a lease on it.
 *
 * A dead object never comes back to life, since a save reuses only what was live at its begin
 * record. So whatever one state shows to be dead stays dead, and cleanup needs no lock. */
#ifndef ENGINE_STORE_GC_H
#define ENGINE_STORE_GC_H

#include "engine/store/objects.h"
#include "engine/store/store.h"

#define ALL_RANKS UINT32_MAX

/* Gives up on silent saves, and deletes what has been retired since the last sweep. It lists only
 * the folders concerned, and does no I/O if there are none. */
int gc_retired(ckpt_store *store, struct meter *meter);

/* Deletes what it can of one rank's objects, or all, once the log shows that their save was
 * aborted. */
void gc_aborted(ckpt_store *store, struct uid save, uint32_t rank);

/* The same for a save that has ended in some other way, so that others may be using its packs. */
void gc_ended(ckpt_store *store, struct uid save);

#endif
