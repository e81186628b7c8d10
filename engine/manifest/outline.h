/* A checkpoint's outline: its tensors and its top-level parts, such as "model" and "optimizer", as
 * sets of hashes. Comparing two shows whether one checkpoint lacks something that another has.
 *
 * A tensor counts by its name and all but its first dimension, in which buffers and vocabularies
 * grow while the model stays the same. */
#ifndef ENGINE_MANIFEST_OUTLINE_H
#define ENGINE_MANIFEST_OUTLINE_H

#include "engine/manifest/manifest.h"

struct name_set {
    VEC_MEMBERS(uint64_t);
};

/* Zero is empty. */
struct outline {
    struct name_set tensors, parts;
};

/* Call outline_finish after the last. */
int outline_add(struct outline *outline, const ckpt_entry *entry);
void outline_finish(struct outline *outline);

/* Replaces `outline`. */
int outline_of_root(struct outline *outline, const struct root *root);
void outline_free(struct outline *outline);

bool names_include(const struct name_set *all, const struct name_set *some);

#endif
