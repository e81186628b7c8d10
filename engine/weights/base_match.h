/* Matching the frozen tensors that a checkpoint leaves out with the entries of its base. Exports
 * and the bindings both use this one rule. */
#ifndef ENGINE_WEIGHTS_BASE_MATCH_H
#define ENGINE_WEIGHTS_BASE_MATCH_H

#include "engine/weights/models.h"

/* Where a base has a frozen tensor. Zero is a tensor that has yet to be found. */
struct base_match {
    const ckpt_entry **entries; /* one, or the parts that it is cut into on disk, in their order */
    size_t count;
    const char *mismatch; /* why what goes by its name cannot be it, or NULL */
};

/* A base's entries, and how many bases are nearer to the checkpoint. */
struct base_contents {
    const ckpt_entry *const *entries;
    size_t count;
    unsigned depth;
};

/* Fills those of `matches`, one for each frozen tensor of the notes, that are zero and that the
 * base has. `wanted` may mark the ones that matter, or be NULL for all. It fails with CKPT_EINVAL
 * if the base could hold a module in two places. */
int base_match_all(struct base_match *matches, const struct model_notes *notes, const bool *wanted,
                   const struct base_contents *base, struct arena *arena);

#endif
