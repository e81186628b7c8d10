/* Rebuilding the log's state from what is left of the log and from the manifests in storage. */
#ifndef ENGINE_REPAIR_REBUILD_H
#define ENGINE_REPAIR_REBUILD_H

#include "engine/store/store.h"

/* Appends a reset record if the log is damaged, or has lost a commit. `bad_records` counts the
 * damage that the state may not show, behind a snapshot. Adds the rows of ckpt_store_repair to
 * `report`. */
int rebuild_log(ckpt_store *store, size_t bad_records, ckpt_table *report,
                const cancel_flag *cancel);

#endif
