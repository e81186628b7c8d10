/* Keeping the catalog, the store's SQLite index, in step with the log. It is filled from the log's
 * current state and not from its records, so it can be rebuilt at any time. */
#ifndef ENGINE_STORE_CATALOG_SYNC_H
#define ENGINE_STORE_CATALOG_SYNC_H

#include "engine/store/store.h"

enum catalog_sync_depth {
    CATALOG_SYNC_ROWS,  /* checkpoints, metrics, tags, policies and rankings */
    CATALOG_SYNC_CHUNKS /* and where each chunk is stored, which takes reading manifests */
};

/* The store's catalog, or NULL if there can be none. */
struct catalog *store_catalog(ckpt_store *store);

/* Catches up as far as the state that is in memory, if that takes no more than a moment. A catalog
 * that is far behind, or that another writer has, is left as it is. */
void catalog_sync_follow(ckpt_store *store, enum catalog_sync_depth depth);

/* Does so only if the store's own catalog file has been deleted. */
void catalog_sync_restore(ckpt_store *store);

/* Compares the store's catalog file with the log, and rebuilds it with a warning if it is damaged.
 * Returns whether it was. One that cannot be had just now is left as it is. */
bool catalog_sync_audit(ckpt_store *store);

/* Catches up with the end of the log, however long that takes. If the store's catalog cannot be
 * had, it builds a private one, which is also set in `*spare` for the caller to free. */
int catalog_sync_complete(struct catalog **catalog, struct catalog **spare, ckpt_store *store,
                          enum catalog_sync_depth depth);

/* After a run's removal: brings up to date the store's own catalog, and the one that its readers on
 * this host keep in the cache folder, so that neither has that run's metadata any more. */
int catalog_sync_forget(ckpt_store *store);

#endif
