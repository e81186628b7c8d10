/* Users' metadata. It outlives its checkpoint's manifest and must go with its run, so it is in
 * neither the manifest alone nor the log: each save that has any puts it in an object of its own.
 */
#ifndef ENGINE_STORE_METADATA_H
#define ENGINE_STORE_METADATA_H

#include "engine/store/store.h"

/* For an open save. Sets `has_metadata_object` in the summary, and writes that object if so. */
int metadata_put(struct description *description, ckpt_store *store, struct uid save,
                 const cancel_flag *cancel);

/* Where the log says that a checkpoint's metadata is. */
struct metadata_place {
    const char *run;
    const struct summary *summary;
    struct uid save;
    uint64_t committed_at; /* 0 if it has none */
};

/* Falls back on the checkpoint's root. If that is lost too, it warns and gives "". */
int metadata_read(const char **json, ckpt_store *store, struct metadata_place place,
                  struct arena *arena);

struct deleted_objects {
    uint64_t count, bytes;
};

/* Deletes the metadata of those saves of a run, or with NULL of all runs, that have ended and that
 * no checkpoint has, removed or not. It adds to `deleted`. */
int metadata_sweep(struct deleted_objects *deleted, ckpt_store *store, const char *run,
                   const cancel_flag *cancel);

#endif
