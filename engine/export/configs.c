/* Only settings that both configs have are compared, because releases add and drop them. */
#include "engine/export/configs.h"

#include "base/text.h"
#include "engine/formats/json.h"
#include "engine/formats/model_config.h"
#include "engine/tensor/entry.h"

#include <stdio.h>
#include <string.h>

/* These matter only to training, loading or generating. */
static const char *const ignored[] = {"_*",
                                      "*drop*",
                                      "*version*",
                                      "*dtype*",
                                      "*path*",
                                      "use_cache",
                                      "*_token_id",
                                      "*_loss_*",
                                      "initializer_*",
                                      "output_*",
                                      "return_dict",
                                      "*checkpointing*",
                                      "architectures",
                                      NULL};

/* These say what the elements of a tensor mean, which its shape does not. */
static const char *const decisive[] = {"model_type", "tie_word_embeddings", "*heads",
                                       "n_head",     "*head_dim",           NULL};

static bool is_among(const char *key, const char *const *patterns)
{
    for (; *patterns; patterns++)
        if (path_name_matches(key, *patterns))
            return true;
    return false;
}

/* ---- Reading ---- */

/* A config.json that names no kind of model may be anything, and is passed over. */
static int add_config(json_t *configs, const char *key, const char *original, struct arena *arena)
{
    char *text = arena_strdup(arena, original + json_mark_size(original, strlen(original)));
    if (!text)
        return CKPT_ENOMEM;
    for (char *at = text; (at = strstr(at, "Infinity"));) /* Python writes it, but it is no JSON */
        at = mempcpy(at, "1.00e308", strlen("Infinity"));
    json_t *config = json_loads(text, JSON_DECODE_INT_AS_REAL, NULL);
    bool is_models =
        json_object_get(config, "model_type") || json_object_get(config, "_class_name");
    int error = is_models ? json_object_set_nocheck(configs, key, config) : 0;
    json_decref(config);
    return error ? fail(CKPT_ENOMEM, "out of memory") : CKPT_OK;
}

/* For an adapter it is the base's. */
static int add_noted(json_t *configs, const char *key, const json_t *node, struct arena *arena)
{
    const json_t *base = json_object_get(node, "base");
    const json_t *files = json_object_get(base ? base : node, "files");
    const char *text = json_string_value(json_object_get(files, MODEL_CONFIG_NAME));
    return text ? add_config(configs, key, text, arena) : CKPT_OK;
}

static int add_imported(json_t *configs, const struct weight_set *set,
                        const struct export_request *request, struct arena *arena)
{
    const char *weights = weight_set_path(set);
    const char *path =
        arena_format(arena, "%.*s" MODEL_CONFIG_NAME, path_folder_size(weights), weights);
    if (!path)
        return CKPT_ENOMEM;
    const ckpt_entry *entry =
        ckpt_checkpoint_find(request->checkpoint, CKPT_FILE, path, CKPT_SHARED);
    if (!entry || entry->size > MODEL_CONFIG_MAX_BYTES)
        return CKPT_OK;
    char *text;
    TRY(tensor_source_read(&text, arena, request->checkpoint, entry, MODEL_CONFIG_MAX_BYTES,
                           request->op));
    return add_config(configs, path, text, arena);
}

static bool has_prefix(const struct export_tensors *tensors, const char *prefix)
{
    VEC_EACH (tensor, tensors)
        if (text_starts_with(tensor->entry->name, prefix))
            return true;
    return false;
}

static int add_all(json_t *configs, const struct export_tensors *tensors,
                   const struct export_request *request, struct arena *arena)
{
    if (request->view.node)
        return add_noted(configs, MODEL_CONFIG_NAME, request->view.node, arena);
    VEC_EACH (tensor, tensors)
        if (tensor->set && (tensor == tensors->items || tensor->set != tensor[-1].set))
            TRY(add_imported(configs, tensor->set, request, arena));
    const char *prefix;
    json_t *node;
    json_object_foreach (json_object_get(request->notes.root, "models"), prefix, node)
        if (has_prefix(tensors, prefix))
            TRY(add_noted(configs, prefix, node, arena));
    return CKPT_OK;
}

int configs_read(json_t **configs, const struct export_tensors *tensors,
                 const struct export_request *request)
{
    struct arena scratch = {0};
    *configs = json_object();
    int rc = *configs ? add_all(*configs, tensors, request, &scratch)
                      : fail(CKPT_ENOMEM, "out of memory");
    arena_free(&scratch);
    return rc;
}

/* ---- Comparing ---- */

static struct message_text show_setting(const json_t *value)
{
    struct message_text shown = {0};
    if (json_is_number(value))
        snprintf(shown.text, sizeof shown.text, "%g", json_number_value(value));
    else
        json_dumpb(value, shown.text, sizeof shown.text - 1, JSON_ENCODE_ANY);
    return shown;
}

static int compare_settings(json_t *differing, json_t *first, const json_t *other,
                            const char *label)
{
    const char *key;
    json_t *ours;
    json_object_foreach (first, key, ours) {
        const json_t *theirs = json_object_get(other, key);
        if (!theirs || is_among(key, ignored) || json_equal(ours, theirs))
            continue;
        if (json_is_object(ours) && json_is_object(theirs) && !strstr(key, "label"))
            TRY(compare_settings(differing, ours, theirs, label));
        else if (is_among(key, decisive) && !json_is_null(ours) && !json_is_null(theirs))
            return fail(CKPT_EINVAL, "the models differ: its %.100s is %.100s, but %.100s in %s",
                        key, show_setting(theirs).text, show_setting(ours).text, label);
        else if (json_object_set(differing, key, json_true()) != 0)
            return fail(CKPT_ENOMEM, "out of memory");
    }
    return CKPT_OK;
}

int configs_compare(json_t *differing, json_t *first, json_t *others, const char *label)
{
    const char *key;
    json_t *config;
    json_object_foreach (first, key, config)
        TRY(compare_settings(differing, config, json_object_get(others, key), label));
    return CKPT_OK;
}
