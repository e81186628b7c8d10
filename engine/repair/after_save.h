/* Repairing older checkpoints with the good bytes that a job has just saved. */
#ifndef ENGINE_REPAIR_AFTER_SAVE_H
#define ENGINE_REPAIR_AFTER_SAVE_H

#include "base/map.h"
#include "engine/pipeline/meter.h"
#include "engine/store/store.h"

/* Gives a new manifest to each checkpoint that has a damaged chunk of which `save` has a good copy.
 * `tried` has the damaged locations that earlier calls dealt with; without new ones, it does no
 * I/O. Whatever goes wrong is left to ckpt_store_repair. */
void repair_after_save(ckpt_store *store, struct uid save, struct map *tried,
                       const struct meter *saving);

#endif
