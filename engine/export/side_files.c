/* Choosing, placing and editing the files beside the weights. */
#include "engine/export/side_files.h"

#include "base/text.h"
#include "engine/formats/lora_config.h"
#include "engine/formats/model_config.h"
#include "engine/load/checkpoint.h"
#include "engine/store/warnings.h"

#include <string.h>

/* ---- The dtype in a config ---- */

/* Of the weights in its folder, a config describes those with the best match. */
enum config_match {
    NO_MATCH,
    OTHER_WEIGHTS, /* a variant, or an extra file */
    MAIN_WEIGHTS   /* those that from_pretrained opens */
};

static bool is_beside(const char *path, const char *config)
{
    int size = path_folder_size(config);
    return path_folder_size(path) == size && strncmp(path, config, (size_t)size) == 0;
}

static int match_of(enum config_match *match, const char *weights, const char *config,
                    struct arena *arena)
{
    *match = NO_MATCH;
    if (!is_beside(weights, config) || path_is_adapter(weights))
        return CKPT_OK;
    const char *stem = path_stem(arena, weights);
    if (!stem)
        return CKPT_ENOMEM;
    *match = path_stem_is_standard(stem) ? MAIN_WEIGHTS : OTHER_WEIGHTS;
    return CKPT_OK;
}

static const char *weights_path(const struct export_tensor *tensor)
{
    return tensor->stem ? tensor->stem : tensor->set ? weight_set_path(tensor->set) : DEFAULT_STEM;
}

/* What the export works on while it edits configs. */
struct config_edit {
    const struct side_files *files;
    const struct export_request *request;
    const struct export_tensor *tensors;
    size_t count;
    struct arena *arena;
};

static int best_cast_match(enum config_match *best, const struct config_edit *edit,
                           const char *config)
{
    const char *last = NULL;
    *best = NO_MATCH;
    for (size_t i = 0; i < edit->count; i++) {
        const struct export_tensor *tensor = &edit->tensors[i];
        if (tensor->written.dtype != edit->request->options->dtype || weights_path(tensor) == last)
            continue;
        enum config_match match;
        TRY(match_of(&match, last = weights_path(tensor), config, edit->arena));
        *best = match > *best ? match : *best;
    }
    return CKPT_OK;
}

static int describes_cast_weights(bool *does, const struct config_edit *edit, const char *config)
{
    enum config_match cast, rival;
    TRY(best_cast_match(&cast, edit, config));
    *does = cast != NO_MATCH;
    if (cast != OTHER_WEIGHTS)
        return CKPT_OK;
    VEC_EACH (set, &edit->request->layout.sets) {
        TRY(match_of(&rival, weight_set_path(set), config, edit->arena));
        *does &= rival != MAIN_WEIGHTS;
    }
    VEC_EACH (file, edit->files) /* weights that stay a file, and so as they were */
        *does &= !(is_beside(file->path, config) && path_is_other_weights(file->path) &&
                   path_name_matches(file->path, "*model*") && !path_is_adapter(file->path));
    return CKPT_OK;
}

static int set_dtype(struct side_file *config, const struct export_request *request,
                     struct arena *arena)
{
    if (config->entry) {
        char *text;
        TRY(tensor_source_read(&text, arena, request->checkpoint, config->entry,
                               MODEL_CONFIG_MAX_BYTES, request->op));
        config->text = text;
    }
    struct buffer edited = {0};
    int rc = model_config_set_dtype(&edited, config->text, config->size, request->options->dtype);
    if (rc == CKPT_OK)
        *config = (struct side_file){config->path, NULL,
                                     arena_copy(arena, edited.data, edited.size), edited.size};
    buffer_free(&edited);
    return rc == CKPT_OK && !config->text ? CKPT_ENOMEM : rc;
}

static int edit_configs(const struct config_edit *edit)
{
    VEC_EACH (file, edit->files) {
        bool is_due = strcmp(path_name(file->path), MODEL_CONFIG_NAME) == 0 && file->size > 0;
        if (is_due)
            TRY(describes_cast_weights(&is_due, edit, file->path));
        if (is_due)
            TRY(set_dtype(file, edit->request, edit->arena));
    }
    return CKPT_OK;
}

/* ---- A model's own files ---- */

static struct side_file *find_path(const struct side_files *files, const char *path)
{
    VEC_EACH (file, files)
        if (strcmp(file->path, path) == 0)
            return file;
    return NULL;
}

static int add_configs(struct side_files *files, const json_t *model)
{
    const char *path;
    json_t *text;
    json_object_foreach (json_object_get(model, "files"), path, text) {
        if (!path_is_contained(path) || !json_is_string(text))
            return fail_notes("file");
        TRY(VEC_PUSH(files, (struct side_file){path, NULL, json_string_value(text),
                                               json_string_length(text)}));
    }
    return CKPT_OK;
}

/* All of a folder's files move, or none. A processor repeats the files of its tokenizer. */
static void lift_folder(struct side_files *files, const struct export_request *request,
                        const char *folder)
{
    size_t size = strlen(folder);
    VEC_EACH (file, files) {
        if (file->entry && text_starts_with(file->path, folder) &&
            find_path(files, file->path + size)) {
            store_warn(checkpoint_store(request->checkpoint),
                       "'%s' stays a folder of its own: another '%s' is beside the model", folder,
                       file->path + size);
            return;
        }
    }
    VEC_EACH (file, files)
        if (file->entry && text_starts_with(file->path, folder))
            file->path += size;
}

/* transformers would load an adapter that it finds beside a merged model. */
static bool is_superseded(const struct export_request *request, const char *path)
{
    return export_merges(request->options) &&
           (path_is_adapter(path) || strcmp(path_name(path), ADAPTER_CONFIG_NAME) == 0 ||
            json_object_get(json_object_get(request->view.node, "files"), path));
}

int side_files_list(struct side_files *files, const struct export_request *request,
                    const struct export_tensor *tensors, size_t count, struct arena *arena)
{
    for (size_t i = 0; i < ckpt_checkpoint_count(request->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(request->checkpoint, i);
        if (entry->kind == CKPT_FILE && entry->rank == CKPT_SHARED &&
            !is_superseded(request, entry->name))
            TRY(VEC_PUSH(files, (struct side_file){entry->name, entry, NULL, entry->size}));
    }
    TRY(add_configs(files, request->view.node));
    TRY(add_configs(files, request->view.base));
    const json_t *folders = json_object_get(request->view.node, "companions");
    for (size_t i = 0; i < json_array_size(folders); i++) {
        const char *folder = json_string_value(json_array_get(folders, i));
        if (!folder || !*folder || folder[strlen(folder) - 1] != '/')
            return fail_notes("folder");
        lift_folder(files, request, folder);
    }
    struct config_edit edit = {files, request, tensors, count, arena};
    return request->options->dtype ? edit_configs(&edit) : CKPT_OK;
}
