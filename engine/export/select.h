/* Which tensors an export writes, under which names and as which dtype. */
#ifndef ENGINE_EXPORT_SELECT_H
#define ENGINE_EXPORT_SELECT_H

#include "engine/export/models.h"
#include "engine/formats/layout.h"
#include "engine/weights/tensor_source.h"

/* Of the file for tensors that came from none. */
#define DEFAULT_STEM "model"

/* What is asked for, and what the checkpoint says of itself. */
typedef struct export_request {
    ckpt_checkpoint *checkpoint;
    const ckpt_export_options *options;
    const char *destination;
    bool merged;   /* all go in one file, so the names keep the prefixes of their sets */
    layout layout; /* empty unless the checkpoint was imported */
    model_notes notes;
    model_view view;
    ckpt_op *op;
} export_request;

typedef struct chosen_tensor {
    const ckpt_entry *entry;
    uint64_t first;        /* the element of the entry that it starts at */
    header_tensor written; /* its offset is that in the imported file, if any */
    /* Where it was imported from; both are NULL if it was not. */
    const weight_set *set;
    const layout_shard *shard;
    const char *stem; /* of its file, for a tensor of a model */
    /* All are NULL if the checkpoint holds it. The last two say where a base does, once known. */
    const frozen_tensor *frozen;
    const export_source *source;
    const struct base_match *match;
} chosen_tensor;

/* Imported tensors come first, by set, shard and offset. The rest follow by stem and name, with
 * layer 2 before layer 10. */
typedef VEC(chosen_tensor) tensor_choice;

int export_select(tensor_choice *chosen, const export_request *request, arena *memory);

/* Whether `only` takes this stored name. */
bool export_is_wanted(const ckpt_export_options *options, const char *name);

#endif
