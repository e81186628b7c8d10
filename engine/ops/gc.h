/* Cleanup: deleting the objects of ended saves that are neither live nor pinned.
 *
 * A dead object never comes back to life, since a save reuses only what was live at its begin
 * record. So whatever one state shows to be dead stays dead, and cleanup needs no lock. */
#ifndef ENGINE_OPS_GC_H
#define ENGINE_OPS_GC_H

#include "engine/ops/store.h"

#define ALL_RANKS UINT32_MAX

/* Gives up on silent saves, and deletes what has been retired since the last sweep. It lists only
 * the folders concerned, and does no I/O if there are none. */
int gc_retired(ckpt_store *store);

/* Deletes what it can of one rank's objects, or all, once the log shows that their save was
 * aborted. */
void gc_aborted(ckpt_store *store, uid save, uint32_t rank);

/* A file in the store's folder of saves. */
typedef struct stored_object {
    save_object name;
    uint64_t size;
} stored_object;

typedef struct object_list {
    VEC(stored_object) objects; /* in key order, so each save's are together */
    uint64_t foreign_count, foreign_bytes;
} object_list;

/* Adds to the list what lies under a prefix. */
int object_list_read(object_list *found, storage *io, const char *prefix,
                     const cancel_flag *cancel);

#endif
