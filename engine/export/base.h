/* Finding the tensors that a checkpoint left to its base. */
#ifndef ENGINE_EXPORT_BASE_H
#define ENGINE_EXPORT_BASE_H

#include "engine/export/base_match.h"
#include "engine/export/select.h"

/* Nearest first. Zero is empty. */
struct export_bases {
    VEC(struct tensor_source *) opened;
    struct arena arena;
};

/* Fails for a checkpoint that needs a base and does not say what for. */
int export_bases_check(const ckpt_checkpoint *checkpoint);

/* Finds each frozen tensor among `tensors` in the base, or in that one's base, or fails. */
int export_bases_fill(struct export_bases *bases, struct export_tensors *tensors,
                      ckpt_checkpoint *checkpoint, const struct model_notes *notes, ckpt_op *op);
void export_bases_close(struct export_bases *bases);

#endif
