/* Looking up the notes on NaN for what an export is made of. */
#include "engine/export/nans.h"

#include "engine/load/checkpoint.h"
#include "engine/manifest/manifest.h"
#include "engine/store/warnings.h"
#include "engine/weights/base_match.h"

#include <string.h>

/* A checkpoint's entry is the start of its root's. */
static bool has_nan(const struct tensor_source *source, const ckpt_entry *entry)
{
    _Static_assert(offsetof(struct root_entry, entry) == 0, "the entry comes first");
    return entry && source->checkpoint && ((const struct root_entry *)entry)->has_nan;
}

bool export_tensor_has_nan(const struct export_tensor *tensor, const struct export_request *request)
{
    bool has = !tensor->frozen && has_nan(request->own, tensor->entry);
    for (size_t i = 0; tensor->match && i < tensor->match->count; i++)
        has |= has_nan(tensor->source, tensor->match->entries[i]);
    const char *name = tensor->entry->name;
    for (const struct lora_update *update = map_get(&request->updates, name, strlen(name)); update;
         update = update->next)
        has |= has_nan(update->source, update->a) || has_nan(update->source, update->b);
    return has;
}

static void warn(ckpt_checkpoint *checkpoint, const char *first, size_t count)
{
    if (count == 1)
        store_warn(checkpoint_store(checkpoint), "'%s' holds NaN", first);
    else if (count > 1)
        store_warn(checkpoint_store(checkpoint), "'%s' and %zu more hold NaN", first, count - 1);
}

void export_warn_of_nan(const struct export_tensors *tensors, const struct export_request *request)
{
    const char *first = NULL;
    size_t count = 0;
    VEC_EACH (tensor, tensors)
        if (export_tensor_has_nan(tensor, request) && count++ == 0)
            first = tensor->written.name;
    warn(request->checkpoint, first, count);
}

void export_warn_of_stored_nan(ckpt_checkpoint *checkpoint, const ckpt_export_options *options)
{
    const char *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const char *name = ckpt_checkpoint_entry(checkpoint, i)->name;
        if (ckpt_checkpoint_has_nan(checkpoint, i) && export_is_wanted(options, name) &&
            count++ == 0)
            first = name;
    }
    warn(checkpoint, first, count);
}
