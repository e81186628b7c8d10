/* Whether a store still has a checkpoint's objects, from one listing of each folder that it needs.
 */
#ifndef ENGINE_SYNC_MISSING_OBJECTS_H
#define ENGINE_SYNC_MISSING_OBJECTS_H

#include "base/map.h"
#include "engine/store/list.h"

/* What has been listed of one store. Zero is nothing. */
struct object_inventory {
    struct map folders, sizes;
};

/* Sets `*present` unless its root, a part or a pack is missing, or has the wrong size. */
int missing_objects_check(bool *present, struct object_inventory *inventory, ckpt_store *store,
                          const struct list_item *item, const cancel_flag *cancel);
void object_inventory_free(struct object_inventory *inventory);

#endif
