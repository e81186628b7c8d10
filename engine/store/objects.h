/* Listing and deleting the objects in the folders of a store's saves. */
#ifndef ENGINE_STORE_OBJECTS_H
#define ENGINE_STORE_OBJECTS_H

#include "backends/storage.h"
#include "engine/object/ids.h"

struct stored_object {
    struct save_object name;
    uint64_t size;
};

struct object_list {
    VEC(struct stored_object) objects; /* in key order, so each save's are together */
    uint64_t foreign_count, foreign_bytes;
};

/* Adds to the list what lies under a prefix. */
int object_list_read(struct object_list *objects, struct storage *storage, const char *prefix,
                     const cancel_flag *cancel);

/* Deletes one save's objects, which are in key order. The root goes first and alone, because a save
 * that still has one may be recovered. */
int objects_delete(struct storage *storage, const struct stored_object *objects, size_t count,
                   const cancel_flag *cancel);

#endif
