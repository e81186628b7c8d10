/* A copy into a store that is open for a dry run. */
#ifndef ENGINE_SYNC_DRY_COPY_H
#define ENGINE_SYNC_DRY_COPY_H

#include "engine/state/admission.h"
#include "engine/store/list.h"

/* Commits the save that `request` describes, with no objects. Unless `item` is NULL, the meter
 * counts its chunks that are neither in `sent` nor in the run's latest checkpoint there, and they
 * are added to `sent`. It reads manifests, and no chunk. */
int dry_copy(bool *copied, ckpt_store *from, ckpt_store *to, const struct list_item *item,
             struct save_request *request, struct map *sent, struct meter *meter);

#endif
