/* Path arithmetic, and the file names that transformers, diffusers and PEFT use. */
#include "engine/formats/paths.h"

#include "base/text.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#define ENDING ".safetensors"
#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

static const char *const standard_stems[] = {"model", "diffusion_pytorch_model", "adapter_model"};

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

int path_folder_size(const char *path)
{
    return (int)(path_name(path) - path);
}

int path_shared_folder_size(const char *path, int size, const char *other)
{
    while (size > 0 && (path[size - 1] != '/' || strncmp(path, other, (size_t)size) != 0))
        size--;
    return size;
}

const char *path_ending(const char *path)
{
    const char *dot = strrchr(path_name(path), '.');
    return dot ? dot : "";
}

bool path_has_ending(const char *path, const char *ending)
{
    return strcasecmp(path_ending(path), ending) == 0;
}

bool path_is_contained(const char *path)
{
    for (;; path++) {
        size_t size = strcspn(path, "/");
        if (size <= 2 && strspn(path, ".") == size)
            return false;
        path += size;
        if (!*path)
            return true;
    }
}

/* macOS leaves "._NAME" beside each file that it copies to a foreign disk or an archive. */
bool path_name_matches(const char *path, const char *pattern)
{
    const char *name = path_name(path);
    return !text_starts_with(name, "._") && fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

bool path_is_safetensors(const char *path)
{
    return path_name_matches(path, "*" ENDING);
}

bool path_is_index(const char *path)
{
    return path_name_matches(path, "*" ENDING ".index.json") ||
           path_name_matches(path, "*" ENDING ".index.*.json") ||
           path_name_matches(path, "*" ENDING ".*.index.json");
}

bool path_is_safetensors_or_index(const char *path)
{
    return path_is_safetensors(path) || path_is_index(path);
}

bool path_is_adapter(const char *path)
{
    return path_name_matches(path, "adapter_model*");
}

bool path_is_other_weights(const char *path)
{
    static const char *const endings[] = {".bin",  ".pt",   ".pth", ".ckpt",    ".distcp",
                                          ".gguf", ".onnx", ".h5",  ".msgpack", ".npz"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (path_has_ending(path, endings[i]))
            return true;
    return false;
}

static char *stem_of_index(struct arena *arena, const char *path)
{
    const char *ending = strcasestr(path_name(path), ENDING ".");
    const char *rest = ending + strlen(ENDING);
    bool index_first = strncasecmp(rest, ".index.", strlen(".index.")) == 0;
    const char *variant = index_first ? rest + strlen(".index") : rest;
    int variant_size = (int)strlen(rest) - (int)strlen(".index.json");
    return arena_format(arena, "%.*s%.*s", (int)(ending - path), path, variant_size, variant);
}

char *path_stem(struct arena *arena, const char *path)
{
    if (path_is_index(path))
        return stem_of_index(arena, path);
    size_t size = strlen(path);
    if (path_name_matches(path, "*-" NUMBER "-of-" NUMBER ENDING))
        size -= strlen("-00001-of-00002" ENDING);
    else if (path_name_matches(path,
                               "*-" NUMBER "-of-" NUMBER "[0-9]" ENDING)) /* as DeepSeek's are */
        size -= strlen("-00001-of-000002" ENDING);
    else if (path_is_safetensors(path))
        size -= strlen(ENDING);
    return arena_format(arena, "%.*s", (int)size, path);
}

char *path_of_shard(struct arena *arena, const char *stem, size_t number, size_t count)
{
    if (count == 1)
        return arena_format(arena, "%s" ENDING, stem);
    return arena_format(arena, "%s-%05zu-of-%05zu" ENDING, stem, number, count);
}

/* What follows a standard stem: "" or a variant such as ".fp16". NULL for other stems. */
static const char *variant_of(const char *stem)
{
    const char *name = path_name(stem);
    size_t size = strcspn(name, ".");
    for (size_t i = 0; i < COUNT_OF(standard_stems); i++)
        if (strlen(standard_stems[i]) == size && strncasecmp(name, standard_stems[i], size) == 0)
            return name + size;
    return NULL;
}

char *path_of_index(struct arena *arena, const char *stem)
{
    const char *variant = variant_of(stem);
    if (!variant)
        variant = stem + strlen(stem);
    return arena_format(arena, "%.*s" ENDING ".index%s.json", (int)(variant - stem), stem, variant);
}

bool path_stem_is_standard(const char *stem)
{
    const char *variant = variant_of(stem);
    return variant && !*variant;
}
