/* Naming imported tensors. They keep their own names. Where that could put two under one name, a
 * whole weight set gets a prefix: its folder, if the weights lie in several, and its file's name,
 * if it shares a tensor name with another set there and is not the one that from_pretrained would
 * open. So does a set that is superseded, whose names would otherwise pass for the model's. */
#include "engine/weights/names.h"

#include "engine/store/warnings.h"
#include "engine/weights/precedence.h"

#include <string.h>

static int folder_size_of(const struct weight_set *set)
{
    return path_folder_size(weight_set_path(set));
}

static int compare_folders(const struct weight_set *a, const struct weight_set *b)
{
    int a_size = folder_size_of(a), b_size = folder_size_of(b);
    return a_size != b_size ? COMPARE(a_size, b_size)
                            : memcmp(weight_set_path(a), weight_set_path(b), (size_t)a_size);
}

static size_t precedence(const struct weight_set *set)
{
    return precedence_of(NULL, weight_set_path(set));
}

static int compare_sets(const void *a, const void *b)
{
    if (compare_folders(a, b) != 0)
        return compare_folders(a, b);
    if (precedence(a) != precedence(b))
        return COMPARE(precedence(a), precedence(b));
    return strcmp(weight_set_path(a), weight_set_path(b));
}

/* The size of the deepest folder that holds all the sets. */
static int common_folder_size(const struct layout *layout)
{
    const char *first = weight_set_path(layout->sets.items);
    int size = path_folder_size(first);
    VEC_EACH (set, &layout->sets)
        size = path_shared_folder_size(first, size, weight_set_path(set));
    return size;
}

/* Notes the set's names in `owners`, and sets the flags of the sets that it shares one with. */
static int find_clashes(struct map *owners, const struct weight_set *set, bool *clashes)
{
    for (size_t i = 0; i < set->shard_count; i++) {
        VEC_EACH (tensor, &set->shards[i].header.tensors) {
            size_t size = strlen(tensor->name);
            bool *other = map_get(owners, tensor->name, size);
            if (other)
                *other = *clashes = true;
            else
                TRY(map_put(owners, tensor->name, size, clashes));
        }
    }
    return CKPT_OK;
}

static int prefix_folder(struct weights_scan *scan, struct weight_set *sets, size_t count,
                         int common_size)
{
    bool *clashes = arena_alloc(&scan->layout.arena, count, sizeof *clashes);
    if (!clashes)
        return CKPT_ENOMEM;
    struct map owners = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; count > 1 && i < count && rc == CKPT_OK; i++)
        rc = find_clashes(&owners, &sets[i], &clashes[i]);
    map_free(&owners);
    TRY(rc);
    const struct source_file *file = precedence_first_beside(scan, weight_set_path(sets));
    for (size_t i = 0; i < count; i++) {
        const char *path = weight_set_path(&sets[i]), *below = path + common_size;
        if (scan->named && strcmp(path, scan->named) == 0)
            continue;
        clashes[i] &= !file || strcmp(path, file->path) != 0;
        clashes[i] |=
            precedence_is_superseded(scan, path) || (scan->named && path_folder_size(below) == 0);
        sets[i].prefix =
            clashes[i] ? arena_format(&scan->layout.arena, "%s/", below)
                       : arena_format(&scan->layout.arena, "%.*s", path_folder_size(below), below);
        if (!sets[i].prefix)
            return CKPT_ENOMEM;
        if (clashes[i] && scan->store)
            store_warn(scan->store,
                       "%s%s shares tensor names with a file beside it, so its own start with '%s'",
                       source_list(scan->source)->root, path, sets[i].prefix);
    }
    return CKPT_OK;
}

int weights_names_assign(struct weights_scan *scan)
{
    struct layout *layout = &scan->layout;
    if (layout->sets.count < 2)
        return CKPT_OK;
    VEC_SORT(&layout->sets, compare_sets);
    int common_size = common_folder_size(layout);
    struct weight_set *sets = layout->sets.items;
    for (size_t first = 0, end = 0; first < layout->sets.count; first = end) {
        while (end < layout->sets.count && compare_folders(&sets[first], &sets[end]) == 0)
            end++;
        TRY(prefix_folder(scan, sets + first, end - first, common_size));
    }
    return CKPT_OK;
}
