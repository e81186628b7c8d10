/* Choosing, placing and editing the files beside the weights. */
#include "engine/exchange/export_files.h"

#include "base/text.h"
#include "engine/ops/inline.h"

#include <string.h>

enum {
    CONFIG_MAX_BYTES = 64000000
};

/* ---- The dtype in a config ---- */

static const char *const quoted_dtypes[] = {[CKPT_F16] = "\"float16\"",
                                            [CKPT_BF16] = "\"bfloat16\"",
                                            [CKPT_F32] = "\"float32\"",
                                            [CKPT_F64] = "\"float64\""};

/* The size of the key and colon at `at`, if they come before a dtype that casts apply to. */
static size_t match_dtype(size_t *value_size, const char *at)
{
    if (!text_starts_with(at, "\"dtype\"") && !text_starts_with(at, "\"torch_dtype\""))
        return 0;
    const char *value = strchr(at + 1, '"') + 1;
    value += strspn(value, " \t\r\n");
    if (*value++ != ':')
        return 0;
    value += strspn(value, " \t\r\n");
    for (size_t i = CKPT_F16; i < COUNT_OF(quoted_dtypes); i++) {
        *value_size = strlen(quoted_dtypes[i]);
        if (text_starts_with(value, quoted_dtypes[i]))
            return (size_t)(value - at);
    }
    return 0;
}

/* Edits the text, since configs hold numbers such as Infinity that a JSON parser refuses. */
static int set_dtype(side_file *config, ckpt_dtype dtype, arena *memory)
{
    buffer edited = {0};
    for (const char *at = config->text; at < config->text + config->size;) {
        size_t value_size = 0, key_size = match_dtype(&value_size, at);
        buffer_put(&edited, at, key_size ? key_size : 1);
        if (key_size)
            buffer_put(&edited, quoted_dtypes[dtype], strlen(quoted_dtypes[dtype]));
        at += key_size ? key_size + value_size : 1;
    }
    int rc = buffer_status(&edited);
    if (rc == CKPT_OK)
        *config = (side_file){config->path, NULL, arena_copy(memory, edited.data, edited.size),
                              edited.size};
    buffer_free(&edited);
    return rc == CKPT_OK && !config->text ? CKPT_ENOMEM : rc;
}

static int edit_configs(side_files *files, const export_request *request, arena *memory)
{
    VEC_EACH (file, files) {
        if (strcmp(path_name(file->path), "config.json") != 0 || file->size == 0)
            continue;
        if (file->entry) {
            char *text;
            TRY(export_read(&text, memory, request->checkpoint, file->entry, CONFIG_MAX_BYTES,
                            request->op));
            file->text = text;
        }
        TRY(set_dtype(file, request->options->dtype, memory));
    }
    return CKPT_OK;
}

/* ---- A model's own files ---- */

static side_file *find_path(const side_files *files, const char *path)
{
    VEC_EACH (file, files)
        if (strcmp(file->path, path) == 0)
            return file;
    return NULL;
}

static int add_configs(side_files *files, const model_view *view)
{
    const char *path;
    json_t *text;
    json_object_foreach (json_object_get(view->node, "files"), path, text) {
        if (!path_is_contained(path) || !json_is_string(text))
            return fail_notes("file");
        TRY(VEC_PUSH(files,
                     (side_file){path, NULL, json_string_value(text), json_string_length(text)}));
    }
    return CKPT_OK;
}

/* All of a folder's files move, or none. A processor repeats the files of its tokenizer. */
static void lift_folder(side_files *files, const export_request *request, const char *folder)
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

int export_list_files(side_files *files, const export_request *request, arena *memory)
{
    for (size_t i = 0; i < ckpt_checkpoint_count(request->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(request->checkpoint, i);
        if (entry->kind == CKPT_FILE && entry->rank == CKPT_SHARED)
            TRY(VEC_PUSH(files, (side_file){entry->name, entry, NULL, entry->size}));
    }
    TRY(add_configs(files, &request->view));
    const json_t *folders = json_object_get(request->view.node, "companions");
    for (size_t i = 0; i < json_array_size(folders); i++) {
        const char *folder = json_string_value(json_array_get(folders, i));
        if (!folder || !*folder || folder[strlen(folder) - 1] != '/')
            return fail_notes("folder");
        lift_folder(files, request, folder);
    }
    return request->options->dtype ? edit_configs(files, request, memory) : CKPT_OK;
}
