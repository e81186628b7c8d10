/* An imported adapter says nothing of its base but its name. What a save would have noted is worked
 * out here from the base's files, and where those leave a doubt the merge is refused. */
#include "engine/export/adapter.h"

#include "base/text.h"
#include "engine/export/base.h"
#include "engine/formats/lora_config.h"
#include "engine/formats/model_config.h"
#include "engine/weights/weights.h"

#include <chunkpoint/bindings.h>
#include <string.h>
#include <unistd.h>

#define HEAD "lm_head.weight"

/* Before the base's names. It sets them apart from the adapter's, and unwrapping takes it off. */
#define BASE_MEMBER "base_layer."

int adapter_read_top_config(json_t **config, const struct export_request *request)
{
    *config = NULL;
    const json_t *files = json_object_get(request->view.node, "files");
    const char *noted = json_string_value(json_object_get(files, ADAPTER_CONFIG_NAME));
    if (noted)
        return lora_config_parse(config, noted);
    const ckpt_entry *entry =
        ckpt_checkpoint_find(request->checkpoint, CKPT_FILE, ADAPTER_CONFIG_NAME, CKPT_SHARED);
    if (!entry)
        return CKPT_OK;
    struct arena scratch = {0};
    char *text;
    int rc = tensor_source_read(&text, &scratch, request->checkpoint, entry,
                                ADAPTER_CONFIG_MAX_BYTES, request->op);
    if (rc == CKPT_OK)
        rc = lora_config_parse(config, text);
    arena_free(&scratch);
    return rc;
}

static const struct weight_set *find_set(const struct layout *layout, const char *stem)
{
    VEC_EACH (set, &layout->sets) {
        const char *path = weight_set_path(set);
        if (text_starts_with(path, stem) && text_starts_with(path + strlen(stem), ".safetensors"))
            return set;
    }
    return NULL;
}

const struct weight_set *adapter_find_imported(const struct export_request *request)
{
    return find_set(&request->layout, "adapter_model");
}

static int put(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) == 0
               ? CKPT_OK
               : fail(CKPT_EINVAL, "'%.200s' cannot be described as JSON", key);
}

/* Adds the set's stored names, by those in its files. */
static int list_set(json_t *names, const struct weight_set *set)
{
    for (size_t i = 0; i < set->shard_count; i++)
        VEC_EACH (tensor, &set->shards[i].header.tensors)
            TRY(put(names, tensor->name, json_sprintf("%s%s", set->prefix, tensor->name)));
    return CKPT_OK;
}

/* ---- Opening the base ---- */

struct imported_base {
    struct export_request *request;
    json_t *stored; /* the names of its entries, by those in its files */
    json_t *files, *weights, *frozen;
    /* The model that the adapter was on has its names with the first, or without the second. */
    const char *added_trunk, *cut_trunk;
};

static bool describes_model(const char *path)
{
    return path_folder_size(path) == 0 &&
           (strcmp(path, MODEL_CONFIG_NAME) == 0 || strcmp(path, "generation_config.json") == 0 ||
            path_has_ending(path, ".py"));
}

static int list_checkpoint(struct imported_base *base, const struct layout *layout)
{
    struct export_request *request = base->request;
    ckpt_checkpoint *checkpoint = request->base->checkpoint;
    const struct weight_set *set = find_set(layout, "model");
    if (!set)
        return fail(CKPT_EINVAL, "its base is no imported transformers folder");
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        if (entry->kind != CKPT_FILE || !describes_model(entry->name))
            continue;
        char *text;
        TRY(tensor_source_read(&text, &request->arena, checkpoint, entry, MODEL_CONFIG_MAX_BYTES,
                               request->op));
        TRY(put(base->files, entry->name, json_string(text)));
    }
    return list_set(base->stored, set);
}

static int list_weights(struct imported_base *base)
{
    struct export_request *request = base->request;
    const ckpt_weights *weights = request->base->weights;
    VEC_EACH (file, &source_list(weights->scan.source)->files) {
        if (!describes_model(file->path) || file->size > MODEL_CONFIG_MAX_BYTES)
            continue;
        char *text = arena_alloc(&request->arena, file->size + 1, 1);
        TRY(text ? source_read(file, 0, text, file->size, &op_meter(request->op)->cancel)
                 : CKPT_ENOMEM);
        TRY(put(base->files, file->path, json_string(text)));
    }
    VEC_EACH (tensor, &weights->tensors)
        TRY(put(base->stored, tensor->entry.name, json_string(tensor->entry.name)));
    return CKPT_OK;
}

/* As PEFT takes the name: for a folder, or else for a repository of the Hub. */
static int open_named(struct export_request *request, const json_t *config)
{
    const char *name = json_string_value(json_object_get(config, "base_model_name_or_path"));
    const char *revision = json_string_value(json_object_get(config, "revision"));
    if (!name || !*name || strstr(name, "://"))
        return fail(CKPT_ENOTFOUND,
                    "base_model_name_or_path in its config names no folder or Hub model: import "
                    "the adapter in one folder with its base's files");
    if (revision && access(name, F_OK) != 0 &&
        !(name = arena_format(&request->arena, "%s@%s", name, revision)))
        return CKPT_ENOMEM;
    return export_bases_open_weights(&request->base, request->bases, name, NULL, request->op);
}

static int open_base(struct imported_base *base, const json_t *config)
{
    struct export_request *request = base->request;
    if (find_set(&request->layout, "model")) {
        request->base = request->own;
        return list_checkpoint(base, &request->layout);
    }
    TRY(export_bases_open(&request->base, request->bases, request->checkpoint, request->op));
    if (!request->base)
        TRY(open_named(request, config));
    if (request->base->weights)
        return list_weights(base);
    struct layout layout = {0};
    int rc =
        tensor_source_read_layout(&layout, &request->arena, request->base->checkpoint, request->op);
    if (rc == CKPT_OK)
        rc = list_checkpoint(base, &layout);
    layout_free(&layout);
    return rc;
}

/* ---- Describing it ---- */

static const char *after_trunk(const char *name)
{
    const char *dot = strchr(name, '.');
    return dot ? dot + 1 : name;
}

/* from_pretrained gives a model with a head the weights of one without, and the other way round. */
static int find_trunk_of(struct imported_base *base, const char *target)
{
    struct arena *arena = &base->request->arena;
    const char *rest = after_trunk(target), *name;
    json_t *stored;
    if (json_object_get(base->stored, rest)) {
        base->added_trunk = arena_format(arena, "%.*s", (int)(rest - target), target);
        return base->added_trunk ? CKPT_OK : CKPT_ENOMEM;
    }
    json_object_foreach (base->stored, name, stored)
        if (strcmp(after_trunk(name), target) == 0)
            base->cut_trunk = arena_format(arena, "%.*s", (int)(after_trunk(name) - name), name);
    return base->cut_trunk ? CKPT_OK : CKPT_ENOMEM;
}

static int find_trunk(struct imported_base *base, json_t *tensors)
{
    const char *name;
    json_t *stored;
    json_object_foreach (tensors, name, stored) {
        const char *factor = strstr(name, ".lora_");
        if (!factor)
            continue;
        char *target =
            arena_format(&base->request->arena, "%.*s.weight", (int)(factor - name), name);
        if (!target)
            return CKPT_ENOMEM;
        ckpt_name_unwrap(target);
        if (strcmp(target, HEAD) != 0)
            return json_object_get(base->stored, target) ? CKPT_OK : find_trunk_of(base, target);
    }
    return CKPT_OK;
}

/* Adds a tensor that the base has as `stored`. One that is `tied` is not written unless it must. */
static int add_frozen(struct imported_base *base, const char *name, const char *stored,
                      bool is_tied)
{
    struct arena *arena = &base->request->arena;
    bool is_head = strcmp(name, HEAD) == 0;
    const ckpt_entry *entry = tensor_source_find(base->request->base, stored);
    const char *written = arena_format(arena, "%s%s", is_head ? "" : base->added_trunk, name);
    size_t cut = text_starts_with(name, base->cut_trunk) ? strlen(base->cut_trunk) : 0;
    const char *member = written ? arena_format(arena, BASE_MEMBER "%s", written + cut) : NULL;
    if (!member)
        return CKPT_ENOMEM;
    if (!entry)
        return fail(CKPT_ECORRUPT, "the base describes '%s', but does not hold it", stored);
    json_t *shape = json_array();
    for (uint32_t i = 0; i < entry->ndim; i++)
        if (json_array_append_new(shape, json_integer(entry->shape[i])) != 0)
            json_array_clear(shape);
    TRY(put(base->frozen, member,
            json_pack("{ss so s{si s[s]} so*}", "dtype", ckpt_dtype_name(entry->dtype), "shape",
                      shape, "base", "depth", 0, "names", stored, "tied",
                      is_tied ? json_array() : NULL)));
    return is_head && is_tied ? CKPT_OK : put(base->weights, written, json_string(member));
}

/* The embeddings that a language model's head is tied to, or NULL. */
static const char *find_tied(const struct imported_base *base, const struct model_config *config)
{
    const char *name, *found = NULL;
    json_t *stored;
    size_t count = 0;
    if (!config->has_lm_head || config->is_encoder_decoder || config->is_untied ||
        (!config->is_tied && json_object_get(base->stored, HEAD)))
        return NULL;
    json_object_foreach (base->stored, name, stored) {
        if (path_name_matches(name, "*embed_tokens.weight") ||
            path_name_matches(name, "*wte.weight")) {
            found = name;
            count++;
        }
    }
    return count == 1 ? found : NULL;
}

/* Only the model's code knows what else is tied to its embeddings. */
static int check_embeddings(const struct imported_base *base, json_t *tensors)
{
    const char *name;
    json_t *stored;
    json_object_foreach (tensors, name, stored) {
        const ckpt_entry *entry = tensor_source_find(base->request->own, json_string_value(stored));
        bool is_suspect = strstr(name, "embed") || strstr(name, ".wte.") ||
                          strstr(name, ".shared.") || strstr(name, ".lm_head.");
        if (is_suspect && entry && entry->ndim == 2)
            return fail(CKPT_EUNSUPPORTED,
                        "it changes '%.200s', and the base's files do not say what is tied to "
                        "that. Load it into the model, and save that with Chunkpoint",
                        name);
    }
    return CKPT_OK;
}

static int add_all_frozen(struct imported_base *base, json_t *tensors,
                          const struct model_config *config)
{
    if (config->weights)
        return fail(CKPT_EUNSUPPORTED, "its base's config has transformers_weights");
    const char *tied = find_tied(base, config), *name;
    if (!tied && !config->is_untied && (config->is_tied || !json_object_get(base->stored, HEAD)))
        TRY(check_embeddings(base, tensors));
    json_t *stored;
    json_object_foreach (base->stored, name, stored)
        if (!tied || strcmp(name, HEAD) != 0)
            TRY(add_frozen(base, name, json_string_value(stored), tied && strcmp(name, tied) == 0));
    stored = tied ? json_object_get(base->stored, HEAD) : NULL;
    stored = tied && !stored ? json_object_get(base->stored, tied) : stored;
    return tied ? add_frozen(base, HEAD, json_string_value(stored), true) : CKPT_OK;
}

static int describe(struct imported_base *base, json_t *tensors, const json_t *adapter_config)
{
    struct export_request *request = base->request;
    TRY(list_set(tensors, adapter_find_imported(request)));
    TRY(open_base(base, adapter_config));
    const char *text = json_string_value(json_object_get(base->files, MODEL_CONFIG_NAME));
    if (!text)
        return fail(CKPT_ENOTFOUND, "its base has no " MODEL_CONFIG_NAME);
    TRY(find_trunk(base, tensors));
    struct model_config config = {0};
    int rc = model_config_read(&config, &request->arena, text);
    VEC_FREE(&config.model_types);
    TRY(rc);
    TRY(add_all_frozen(base, tensors, &config));

    layout_free(&request->layout); /* the export is no longer of the imported files */
    request->layout = (struct layout){0};
    json_t *root =
        json_pack("{s{s{ss sO s{sO}}} s{sO}}", "models", "", "format", "transformers", "files",
                  base->files, "weights", "model", base->weights, "frozen", "", base->frozen);
    TRY(notes_replace(&request->notes, root));
    request->view =
        (struct model_view){"", json_object_get(json_object_get(root, "models"), ""), false, NULL};
    return CKPT_OK;
}

int adapter_describe_imported(json_t *tensors, struct export_request *request, const json_t *config)
{
    struct imported_base base = {
        request, json_object(), json_object(), json_object(), json_object(), "", ""};
    int rc = base.stored && base.files && base.weights && base.frozen
                 ? describe(&base, tensors, config)
                 : fail(CKPT_ENOMEM, "out of memory");
    json_decref(base.stored);
    json_decref(base.files);
    json_decref(base.weights);
    json_decref(base.frozen);
    return rc;
}
