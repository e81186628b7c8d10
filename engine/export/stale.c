/* from_pretrained adds any adapter in a folder to the model there, and takes any model there as the
 * adapter's base. So each is in the other's way, as are other forms of the same weights. */
#include "engine/export/stale.h"

#include "engine/export/adapter.h"
#include "engine/files/local.h"
#include "engine/formats/lora_config.h"
#include "engine/formats/model_config.h"
#include "engine/load/checkpoint.h"
#include "engine/store/store.h"

#include <string.h>
#include <sys/stat.h>

/* What from_pretrained starts from. */
static const char *const model_names[] = {"model.safetensors", "model.safetensors.index.json",
                                          "pytorch_model.bin", "pytorch_model.bin.index.json"};

static bool is_models(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(model_names); i++)
        if (path_name_matches(path, model_names[i]))
            return true;
    return path_name_matches(path, "model-*-of-*.safetensors") ||
           path_name_matches(path, "pytorch_model-*-of-*.bin");
}

static bool is_adapters(const char *path)
{
    return path_name_matches(path, ADAPTER_CONFIG_NAME) ||
           path_name_matches(path, "adapter_model.safetensors") ||
           path_name_matches(path, "adapter_model.bin");
}

static bool is_config(const char *path)
{
    return path_name_matches(path, MODEL_CONFIG_NAME);
}

static bool writes_beside(const struct export_plan *plan, const char *path,
                          bool (*matches)(const char *path))
{
    int size = path_folder_size(path);
    VEC_EACH (file, &plan->files)
        if (path_folder_size(file->path) == size && strncmp(file->path, path, (size_t)size) == 0 &&
            matches(file->path))
            return true;
    return false;
}

/* As the checkpoint says, or as the adapter's config does. */
static int holds_base(bool *holds, struct export_plan *plan, const char *address)
{
    *holds = false;
    if (!local_is_address(address))
        return CKPT_OK;
    char *folder;
    json_t *config;
    TRY(local_path(&folder, &plan->arena, address));
    if (adapter_read_top_config(&config, plan->request) == CKPT_ENOMEM)
        return CKPT_ENOMEM;
    const char *name = json_string_value(json_object_get(config, "base_model_name_or_path"));
    struct stat here, named;
    *holds = base_files_are_in(&plan->base_files, folder) ||
             (name && stat(name, &named) == 0 && stat(folder, &here) == 0 &&
              named.st_dev == here.st_dev && named.st_ino == here.st_ino);
    json_decref(config);
    return CKPT_OK;
}

static int holds_model(bool *holds, struct export_plan *plan, const char *folder)
{
    const struct export_request *request = plan->request;
    struct source_options options = {.cancel = &op_meter(request->op)->cancel,
                                     .timeout_ms =
                                         checkpoint_store(request->checkpoint)->options.timeout_ms};
    int rc = CKPT_ENOTFOUND;
    for (size_t i = 0; i < COUNT_OF(model_names) && rc == CKPT_ENOTFOUND; i++) {
        const char *address = arena_format(&plan->arena, "%s%s", folder, model_names[i]);
        struct file_source *source = NULL;
        rc = address ? source_open(&source, address, &options) : CKPT_ENOMEM;
        source_close(source);
    }
    *holds = rc == CKPT_OK;
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* A config.json without weights is no model's, and may be anything of the user's. */
static int is_of_other_model(bool *is_other, struct export_plan *plan, const char *path)
{
    const char *destination = plan->request->destination;
    const char *folder =
        arena_format(&plan->arena, "%s%s%.*s", destination, *path_name(destination) ? "/" : "",
                     path_folder_size(path), path);
    bool is_base = false;
    TRY(folder ? holds_base(&is_base, plan, folder) : CKPT_ENOMEM);
    *is_other = !is_base;
    return *is_other && is_config(path) ? holds_model(is_other, plan, folder) : CKPT_OK;
}

int export_is_stale(bool *stale, void *arg, const char *path)
{
    struct export_plan *plan = arg;
    *stale = false;
    if (path_is_safetensors_or_index(path)) {
        const char *stem = path_stem(&plan->arena, path);
        if (!stem)
            return CKPT_ENOMEM;
        if ((*stale = map_get(&plan->stems, stem, strlen(stem)) != NULL))
            return CKPT_OK;
    }
    if (is_adapters(path))
        *stale = writes_beside(plan, path, is_models) && writes_beside(plan, path, is_config) &&
                 !writes_beside(plan, path, is_adapters);
    else if ((is_models(path) || is_config(path)) && writes_beside(plan, path, is_adapters) &&
             !writes_beside(plan, path, is_models))
        return is_of_other_model(stale, plan, path);
    return CKPT_OK;
}
