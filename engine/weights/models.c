/* Reading a checkpoint's notes on its models, and choosing the one to export. */
#include "engine/weights/models.h"

#include "base/text.h"
#include "engine/store/warnings.h"
#include "engine/tensor/entry.h"
#include "engine/weights/tensor_source.h"

#include <string.h>

enum {
    NOTES_VERSION = 1,
    NOTES_MAX_BYTES = 64000000
};

static int merge_blob(struct model_notes *notes, const char *text, size_t size)
{
    json_error_t error;
    json_t *own = json_loadb(text, size, 0, &error);
    int rc = CKPT_OK;
    if (!json_is_object(own))
        rc = fail_notes("JSON text");
    else if (json_integer_value(json_object_get(own, "version")) > NOTES_VERSION)
        rc = fail(CKPT_EUNSUPPORTED, "its models were described by a newer release of Chunkpoint");
    else if (!notes->root)
        notes->root = json_incref(own);
    else if (json_object_update_recursive(notes->root, own) != 0)
        rc = fail(CKPT_ENOMEM, "out of memory");
    json_decref(own);
    return rc;
}

int notes_read_shape(ckpt_entry *entry, struct arena *arena, const json_t *shape)
{
    size_t ndim = json_array_size(shape);
    if (!json_is_array(shape) || ndim > CKPT_MAX_DIMS)
        return fail_notes("shape");
    int64_t *sizes = arena_alloc(arena, ndim, sizeof *sizes);
    if (!sizes)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < ndim; i++)
        sizes[i] = json_integer_value(json_array_get(shape, i));
    entry->ndim = (uint32_t)ndim;
    entry->shape = sizes;
    return entry_validate(entry);
}

static int add_frozen(struct model_notes *notes, ckpt_checkpoint *checkpoint, const char *module,
                      const char *name, const json_t *node)
{
    const char *dtype = json_string_value(json_object_get(node, "dtype"));
    struct frozen_tensor added = {
        .entry = {.name = arena_format(&notes->arena, "%s%s", module, name),
                  .dtype = dtype ? ckpt_dtype_parse(dtype) : CKPT_DTYPE_NONE,
                  .rank = CKPT_SHARED},
        .module_size = strlen(module),
        .tied = json_object_get(node, "tied"),
        .base = json_object_get(node, "base"),
        .has_checksum = json_object_get(node, "checksum") != NULL};
    if (!added.entry.name)
        return CKPT_ENOMEM;
    if (checkpoint && ckpt_checkpoint_find(checkpoint, CKPT_TENSOR, added.entry.name, CKPT_SHARED))
        return CKPT_OK; /* another rank was training it */
    TRY(notes_read_shape(&added.entry, &notes->arena, json_object_get(node, "shape")));
    return VEC_PUSH(&notes->frozen, added);
}

static int list_frozen(struct model_notes *notes, ckpt_checkpoint *checkpoint)
{
    const char *module, *name;
    json_t *tensors, *tensor;
    json_object_foreach (json_object_get(notes->root, "frozen"), module, tensors)
        json_object_foreach (tensors, name, tensor)
            TRY(add_frozen(notes, checkpoint, module, name, tensor));
    VEC_EACH (frozen_tensor, &notes->frozen)
        TRY(map_put(&notes->frozen_by_name, frozen_tensor->entry.name,
                    strlen(frozen_tensor->entry.name), frozen_tensor));
    return CKPT_OK;
}

int notes_read(struct model_notes *notes, ckpt_checkpoint *checkpoint, ckpt_op *op)
{
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        if (entry->kind != CKPT_BLOB || entry->rank != CKPT_SHARED ||
            !text_starts_with(entry->name, NOTES_PREFIX))
            continue;
        struct arena scratch = {0};
        char *text;
        int rc = tensor_source_read(&text, &scratch, checkpoint, entry, NOTES_MAX_BYTES, op);
        if (rc == CKPT_OK)
            rc = merge_blob(notes, text, entry->size);
        arena_free(&scratch);
        TRY(rc);
    }
    return list_frozen(notes, checkpoint);
}

int notes_parse(struct model_notes *notes, const char *text)
{
    TRY(merge_blob(notes, text, strlen(text)));
    return list_frozen(notes, NULL);
}

int notes_replace(struct model_notes *notes, json_t *root)
{
    notes_free(notes);
    *notes = (struct model_notes){.root = root};
    return root ? list_frozen(notes, NULL) : fail(CKPT_ENOMEM, "out of memory");
}

const struct frozen_tensor *notes_find_frozen(const struct model_notes *notes, const char *name)
{
    return map_get(&notes->frozen_by_name, name, strlen(name));
}

int notes_find_tensor(const ckpt_entry **entry, const struct model_notes *notes,
                      ckpt_checkpoint *checkpoint, const char *name)
{
    const struct frozen_tensor *frozen = notes_find_frozen(notes, name);
    *entry =
        frozen ? &frozen->entry : ckpt_checkpoint_find(checkpoint, CKPT_TENSOR, name, CKPT_SHARED);
    return *entry
               ? CKPT_OK
               : fail(CKPT_ECORRUPT, "the checkpoint describes '%s', but does not hold it", name);
}

void notes_free(struct model_notes *notes)
{
    json_decref(notes->root);
    VEC_FREE(&notes->frozen);
    map_free(&notes->frozen_by_name);
    arena_free(&notes->arena);
}

/* ---- Choosing ---- */

static ckpt_export_format format_of(const json_t *node)
{
    const char *name = json_string_value(json_object_get(node, "format"));
    if (name && strcmp(name, "transformers") == 0)
        return CKPT_FORMAT_TRANSFORMERS;
    return name && strcmp(name, "peft") == 0 ? CKPT_FORMAT_PEFT : CKPT_FORMAT_SAFETENSORS;
}

static bool fits(const json_t *node, ckpt_export_format wanted)
{
    ckpt_export_format own = format_of(node);
    return own != CKPT_FORMAT_SAFETENSORS && (wanted == CKPT_FORMAT_AUTO || own == wanted);
}

static struct model_view view_of(const char *prefix, json_t *node)
{
    return (struct model_view){prefix, node, format_of(node) == CKPT_FORMAT_PEFT, NULL};
}

/* The prefix may lack its dot. */
static bool names_model(const char *given, const char *prefix)
{
    size_t size = strlen(given);
    return text_starts_with(prefix, given) && (!prefix[size] || strcmp(prefix + size, ".") == 0);
}

static bool is_asked_for(const struct model_notes *notes, const ckpt_export_options *options,
                         const char *prefix)
{
    if (!options->strip && options->only_count == 0) {
        const char *sole = json_string_value(json_object_get(notes->root, "sole"));
        return sole && strcmp(sole, prefix) == 0;
    }
    if (!options->strip)
        return options->only_count == 1 && names_model(options->only[0], prefix);
    for (size_t i = 0; i < options->only_count; i++)
        if (!text_starts_with(options->only[i], prefix) && !names_model(options->only[i], prefix))
            return false;
    return names_model(options->strip, prefix);
}

static bool is_nested(json_t *models, const char *prefix, ckpt_export_format wanted)
{
    const char *other;
    json_t *node;
    json_object_foreach (models, other, node)
        if (other != prefix && fits(node, wanted) && text_starts_with(prefix, other))
            return true;
    return false;
}

/* Those of the format that are no part of another. */
static size_t list_models(struct buffer *out, struct model_view *last, json_t *models,
                          ckpt_export_format wanted)
{
    size_t count = 0;
    const char *prefix;
    json_t *node;
    json_object_foreach (models, prefix, node) {
        if (!fits(node, wanted) || is_nested(models, prefix, wanted))
            continue;
        *last = view_of(prefix, node);
        buffer_printf(out, "%s'%s' (%s)", count++ ? ", " : "", prefix,
                      last->is_adapter ? "peft" : "transformers");
    }
    return count;
}

/* For options that name no model. */
static int choose_unnamed(struct model_view *view, json_t *models, ckpt_store *store,
                          const ckpt_export_options *options)
{
    bool narrowed = options->strip || options->only_count > 0;
    struct buffer fitting = {0}, all = {0};
    struct model_view found, other;
    size_t count = list_models(&fitting, &found, models, options->format);
    int rc = CKPT_OK;
    if (options->format == CKPT_FORMAT_AUTO) {
        if (count > 0 && !narrowed)
            store_warn(store,
                       "exported every tensor under its stored name; for a folder that "
                       "from_pretrained opens, choose a model with `only`: %s",
                       buffer_text(&fitting));
    } else if (count == 1 && !narrowed) {
        *view = found;
    } else if (list_models(&all, &other, models, CKPT_FORMAT_AUTO) == 0) {
        rc = fail(CKPT_EINVAL, "the checkpoint was not saved from a transformers or PEFT model. A "
                               "folder that was imported comes back without a format");
    } else if (count == 0) {
        rc = fail(CKPT_EINVAL, "the checkpoint has no %s, only %s",
                  options->format == CKPT_FORMAT_PEFT ? "adapter" : "transformers model",
                  buffer_text(&all));
    } else {
        rc = fail(CKPT_EINVAL, "choose one %s model with `only`; the checkpoint has %s",
                  options->format == CKPT_FORMAT_PEFT ? "peft" : "transformers", buffer_text(&all));
    }
    buffer_free(&fitting);
    buffer_free(&all);
    return rc;
}

static int choose_base(struct model_view *view)
{
    view->base = json_object_get(view->node, "base");
    const char *error = json_string_value(json_object_get(view->base, "error"));
    if (view->base && !error)
        return CKPT_OK;
    return fail(CKPT_EUNSUPPORTED,
                "cannot export '%s' with its base as a model: %s. The format safetensors gives the "
                "tensors of both",
                view->prefix, error ? error : "the checkpoint does not describe the base");
}

int notes_choose(struct model_view *view, const struct model_notes *notes, ckpt_store *store,
                 const ckpt_export_options *options, bool is_folder)
{
    *view = (struct model_view){0};
    if (options->format == CKPT_FORMAT_SAFETENSORS)
        return CKPT_OK;
    if (!is_folder)
        return options->format == CKPT_FORMAT_AUTO
                   ? CKPT_OK
                   : fail(CKPT_EINVAL, "a model with its config needs a folder, not one file");
    json_t *models = json_object_get(notes->root, "models"), *node;
    const char *prefix;
    json_object_foreach (models, prefix, node)
        if (fits(node, options->format) && is_asked_for(notes, options, prefix))
            *view = view_of(prefix, node);
    if (!view->node)
        TRY(choose_unnamed(view, models, store, options));

    const char *error = json_string_value(json_object_get(view->node, "error"));
    const char *warning = json_string_value(json_object_get(view->node, "warning"));
    if (error)
        return fail(CKPT_EUNSUPPORTED,
                    "cannot export '%s' as a model: %s. The format safetensors gives its tensors "
                    "as they are stored",
                    view->prefix, error);
    if (warning)
        store_warn(store, "%s", warning);
    if (view->is_adapter && (options->flags & CKPT_EXPORT_WITH_BASE))
        return choose_base(view);
    if (view->is_adapter && options->max_shard_bytes)
        return fail(CKPT_EINVAL, "PEFT reads no shards: leave out the shard size");
    return CKPT_OK;
}
