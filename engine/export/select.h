/* Which tensors an export writes, under which names and as which dtype. */
#ifndef ENGINE_EXPORT_SELECT_H
#define ENGINE_EXPORT_SELECT_H

#include "engine/export/casts.h"
#include "engine/export/request.h"
#include "engine/weights/blend.h"

/* Of the file for tensors that came from none. */
#define DEFAULT_STEM "model"

struct export_tensor {
    const ckpt_entry *entry;
    uint64_t first;               /* the element of the entry that it starts at */
    struct header_tensor written; /* its offset is that in the imported file, if any */
    /* Where it was imported from; both are NULL if it was not. */
    const struct weight_set *set;
    const struct layout_shard *shard;
    const char *stem; /* of its file, for a tensor of a model */
    /* All are NULL if the checkpoint holds it. The last two say where a base does, once known. */
    const struct frozen_tensor *frozen;
    const struct tensor_source *source;
    const struct base_match *match;
    enum tensor_role role;     /* known only to an average or a merge */
    const struct blend *blend; /* NULL if it is copied */
};

static inline uint64_t export_tensor_count(const struct export_tensor *tensor)
{
    return tensor->written.size * 8 / ckpt_dtype_bits(tensor->written.dtype);
}

/* Imported tensors come first, by set, shard and offset. The rest follow by stem and name, with
 * layer 2 before layer 10. */
struct export_tensors {
    VEC_MEMBERS(struct export_tensor);
};

int export_select(struct export_tensors *tensors, const struct export_request *request,
                  struct arena *arena);

/* Of the files for an imported set, or with NULL for the other tensors. */
const char *export_stem(const struct export_request *request, const struct weight_set *set,
                        struct arena *arena);

/* Whether `only` takes this stored name. */
bool export_is_wanted(const ckpt_export_options *options, const char *name);

#endif
