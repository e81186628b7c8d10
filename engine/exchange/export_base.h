/* Finding the tensors that a checkpoint left to its base. */
#ifndef ENGINE_EXCHANGE_EXPORT_BASE_H
#define ENGINE_EXCHANGE_EXPORT_BASE_H

#include "engine/exchange/export_select.h"

/* Nearest first. Zero is empty. */
typedef struct export_bases {
    VEC(export_source *) opened;
    arena memory;
} export_bases;

/* Gives each frozen tensor among `chosen` its entry in the base, or in that one's base, or fails.
 */
int export_bases_fill(export_bases *bases, tensor_choice *chosen, ckpt_checkpoint *checkpoint,
                      const model_view *view, ckpt_op *op);
void export_bases_close(export_bases *bases);

#endif
