/* Finding the tensors that a checkpoint left to its base. */
#ifndef ENGINE_EXPORT_BASE_H
#define ENGINE_EXPORT_BASE_H

#include "engine/export/base_match.h"
#include "engine/export/select.h"

/* Nearest first. Zero is empty. */
typedef struct export_bases {
    VEC(export_source *) opened;
    arena memory;
} export_bases;

/* Fails for a checkpoint that needs a base and does not say what for. */
int export_bases_check(const ckpt_checkpoint *checkpoint);

/* Finds each frozen tensor among `chosen` in the base, or in that one's base, or fails. */
int export_bases_fill(export_bases *bases, tensor_choice *chosen, ckpt_checkpoint *checkpoint,
                      const model_notes *notes, ckpt_op *op);
void export_bases_close(export_bases *bases);

#endif
