/* Which tensors an export writes, under which names and as which dtype. */
#ifndef ENGINE_OPS_EXPORT_SELECT_H
#define ENGINE_OPS_EXPORT_SELECT_H

#include "engine/formats/layout.h"

typedef struct chosen_tensor {
    const ckpt_entry *entry;
    header_tensor written; /* its offset is that in the imported file, if any */
    /* Where it was imported from; both are NULL if it was not. */
    const weight_set *set;
    const layout_shard *shard;
} chosen_tensor;

/* Imported tensors come first, by set, shard and offset. The rest follow by name, with layer 2
 * before layer 10. */
typedef VEC(chosen_tensor) tensor_choice;

/* `merged` says that all go in one file, so the names keep the prefixes of their sets. */
int export_select(tensor_choice *chosen, ckpt_checkpoint *checkpoint, const layout *imported,
                  const ckpt_export_options *options, bool merged);

#endif
