/* The order of precedence among a folder's weights. from_pretrained opens the file that the config
 * names, or else the first of a few standard names. A save into a used folder leaves others behind,
 * which it never looks at. */
#include "engine/weights/precedence.h"

#include "engine/formats/model_config.h"
#include "engine/store/warnings.h"

#include <string.h>

static const char *const names[] = {"model.safetensors", "model.safetensors.index.json",
                                    "diffusion_pytorch_model.safetensors.index.json",
                                    "diffusion_pytorch_model.safetensors",
                                    "adapter_model.safetensors"};

size_t precedence_of(const char *named, const char *path)
{
    if (named && strcmp(path, named) == 0)
        return 0;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcasecmp(path_name(path), names[i]) == 0)
            return i + 1;
    return SIZE_MAX;
}

const struct source_file *precedence_first_beside(const struct weights_scan *scan, const char *path)
{
    const struct source_file *best = NULL;
    size_t best_rank = SIZE_MAX;
    int size = path_folder_size(path);
    VEC_EACH (file, &source_list(scan->source)->files) {
        size_t rank = precedence_of(scan->named, file->path);
        bool is_beside = (rank == 0 && size == 0) || (path_folder_size(file->path) == size &&
                                                      strncmp(file->path, path, (size_t)size) == 0);
        if (is_beside && rank < best_rank) {
            best = file;
            best_rank = rank;
        }
    }
    return best;
}

bool precedence_is_superseded(const struct weights_scan *scan, const char *path)
{
    if (precedence_of(scan->named, path) == SIZE_MAX || path_is_adapter(path))
        return false;
    const struct source_file *file = precedence_first_beside(scan, path);
    if (!file || strcmp(file->path, path) == 0)
        return false;
    /* transformers and diffusers have each their own names, and may share a folder. */
    return precedence_of(scan->named, file->path) == 0 ||
           strncasecmp(path_name(file->path), path_name(path), strcspn(path_name(path), ".")) == 0;
}

bool precedence_is_part(const void *path, const struct source_file *file)
{
    size_t stem_size = strcspn(path, ".");
    return strcmp(file->path, path) == 0 ||
           (path_is_index(path) && path_is_safetensors(file->path) &&
            strncmp(file->path, path, stem_size) == 0 && file->path[stem_size] == '-');
}

/* Most folders leave the config no choice, and that spares a request. */
static bool has_choice(const struct weights_scan *scan)
{
    const struct source_file *standard = precedence_first_beside(scan, "");
    VEC_EACH (file, &source_list(scan->source)->files)
        if (path_is_safetensors_or_index(file->path) &&
            !(standard && precedence_is_part(standard->path, file)))
            return true;
    return false;
}

static int read_named(const char **named, struct weights_scan *scan, const struct source_file *file)
{
    char *text = mem_alloc(file->size + 1, 1);
    if (!text)
        return CKPT_ENOMEM;
    struct model_config config = {0};
    int rc = source_read_start(file, 0, text, file->size);
    if (rc == CKPT_OK)
        rc = model_config_read(&config, &scan->layout.arena, text);
    *named = config.weights;
    VEC_FREE(&config.model_types);
    mem_free(text);
    return rc;
}

int precedence_read_config(struct weights_scan *scan)
{
    if (!source_list(scan->source)->is_folder || !has_choice(scan))
        return CKPT_OK;
    const struct source_file *file;
    const char *named;
    TRY(source_find(&file, scan->source, MODEL_CONFIG_NAME));
    if (!file || file->unavailable || file->size > MODEL_CONFIG_MAX_BYTES)
        return CKPT_OK;
    TRY(read_named(&named, scan, file));
    if (!named || !path_is_safetensors_or_index(named))
        return CKPT_OK;
    named += strncmp(named, "./", 2) == 0 ? 2 : 0;
    TRY(source_find(&file, scan->source, named));
    scan->named = file ? named : NULL;
    return CKPT_OK;
}
