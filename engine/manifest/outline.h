/* A checkpoint's outline: its tensors and its top-level parts, as sets of hashes.
 *
 * A tensor counts by its name and all but its first dimension, in which buffers and vocabularies
 * grow while the model stays the same.
 */
#ifndef ENGINE_MANIFEST_OUTLINE_H
#define ENGINE_MANIFEST_OUTLINE_H

#include "engine/manifest/manifest.h"

typedef VEC(uint64_t) name_set;

/* Zero is empty. */
typedef struct outline {
    name_set tensors, parts;
} outline;

/* Call outline_finish after the last. */
int outline_add(outline *shape, const ckpt_entry *entry);
void outline_finish(outline *shape);

/* Replaces `shape`. */
int outline_of_root(outline *shape, const root *top);
void outline_free(outline *shape);

bool names_include(const name_set *all, const name_set *some);

#endif
