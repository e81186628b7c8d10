/* Recognising variants by their names. The rules err towards keeping: optimizer.pt is no variant,
 * and neither is the pytorch_model.bin of a module that has no safetensors. */
#include "engine/weights/variants.h"

#include "base/map.h"

#include <fnmatch.h>
#include <string.h>

#define MATCHES(text, patterns) matches_any(text, patterns, COUNT_OF(patterns))

/* Variants wherever they are, unless their folder holds safetensors of its own. */
static const char *const export_folders[] = {"onnx/*", "openvino/*", "coreml/*", "original/*"};
static const char *const export_names[] = {
    "*.onnx",         "*.onnx_data", "*.onnx.data",     "*.gguf",        "*.tflite",
    "*.h5",           "*.msgpack",   "*.h5.index.json", "rust_model.ot", "*.msgpack.index.json",
    "openvino_model*"};

/* Variants if their folder holds safetensors. */
static const char *const pickle_names[] = {"pytorch_model*.bin", "diffusion_pytorch_model*.bin",
                                           "adapter_model*.bin", "*.bin.index*.json",
                                           "consolidated*.pth"};
static const char *const pickle_endings[] = {"*.bin", "*.pt", "*.pth", "*.ckpt"};
static const char *const precisions[] = {"*.fp16", "*.bf16", "*.fp32"};

/* Where the safetensors are. */
struct variant_scan {
    struct map folders, stems;
    struct map variants;
    struct arena arena;
};

static bool matches_any(const char *text, const char *const *patterns, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (fnmatch(patterns[i], text, FNM_CASEFOLD) == 0)
            return true;
    return false;
}

static bool has_stem_before_ending(const struct variant_scan *scan, const char *path)
{
    return map_get(&scan->stems, path, strlen(path) - strlen(path_ending(path))) != NULL;
}

static int classify_weights(bool *variant, struct variant_scan *scan, const char *path)
{
    const char *stem = path_stem(&scan->arena, path);
    const char *standard = arena_format(&scan->arena, "%.*smodel", path_folder_size(path), path);
    if (!stem || !standard)
        return CKPT_ENOMEM;
    *variant = (MATCHES(stem, precisions) && has_stem_before_ending(scan, stem)) ||
               (strcmp(path_name(stem), "consolidated") == 0 &&
                map_get(&scan->stems, standard, strlen(standard)));
    return CKPT_OK;
}

static bool is_other_format(const struct variant_scan *scan, const char *path)
{
    const char *name = path_name(path);
    if (MATCHES(name, export_names))
        return true;
    if (!map_get(&scan->folders, path, (size_t)path_folder_size(path)))
        return MATCHES(path, export_folders);
    return MATCHES(name, pickle_names) ||
           (MATCHES(name, pickle_endings) && has_stem_before_ending(scan, path));
}

static int find_variants(struct variant_scan *scan, const struct source_listing *listing,
                         bool has_pickles)
{
    bool any = false;
    VEC_EACH (file, &listing->files) {
        if (!path_is_safetensors_or_index(file->path))
            continue;
        const char *stem = path_stem(&scan->arena, file->path);
        TRY(stem ? map_mark(&scan->stems, stem, strlen(stem)) : CKPT_ENOMEM);
        TRY(map_mark(&scan->folders, file->path, (size_t)path_folder_size(file->path)));
        any = true;
    }
    VEC_EACH (file, &listing->files) {
        bool variant = has_pickles ? MATCHES(path_name(file->path), export_names)
                                   : any && is_other_format(scan, file->path);
        if (path_is_safetensors_or_index(file->path))
            TRY(classify_weights(&variant, scan, file->path));
        if (variant)
            TRY(map_mark(&scan->variants, file->path, strlen(file->path)));
    }
    return CKPT_OK;
}

static bool is_variant(const void *arg, const struct source_file *file)
{
    return map_get(arg, file->path, strlen(file->path)) != NULL;
}

int variants_drop(struct path_list *dropped, struct file_source *source, bool has_pickles)
{
    struct variant_scan scan = {0};
    int rc = find_variants(&scan, source_list(source), has_pickles);
    if (rc == CKPT_OK)
        rc = source_drop(dropped, source, is_variant, &scan.variants);
    map_free(&scan.folders);
    map_free(&scan.stems);
    map_free(&scan.variants);
    arena_free(&scan.arena);
    return rc;
}
