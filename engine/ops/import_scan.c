/* What a source holds. Everything is checked here, before the store is touched.
 *
 * Tensors keep their names. Where that could put two under one name, a whole weight set gets a
 * prefix: its folder, if the weights lie in several, and its file's name, if it shares a tensor
 * name with another set there and is not the one that from_pretrained would open. */
#include "engine/ops/import_scan.h"

#include "engine/formats/copies.h"
#include "engine/formats/index.h"
#include "engine/ops/inline.h"

#include <inttypes.h>
#include <string.h>

enum {
    LARGEST_POINTER_BYTES = 200 /* of Git LFS */
};

static const char *root_of(const import_scan *scan)
{
    return source_list(scan->source)->root;
}

const source_file *import_scan_parsed(const import_scan *scan, const char *path)
{
    return map_get(&scan->parsed, path, strlen(path));
}

/* Gives a copy that stays where it is when the listing grows. */
static int claim(const source_file **claimed, import_scan *scan, const source_file *file)
{
    *claimed = arena_copy(&scan->layout.memory, file, sizeof *file);
    return *claimed ? map_put(&scan->parsed, file->path, strlen(file->path), *claimed)
                    : CKPT_ENOMEM;
}

static int read_text(const char **text, import_scan *scan, const source_file *file, uint64_t offset,
                     size_t size)
{
    TRY(cancel_check(scan->cancel));
    scan->text_bytes += size;
    if (scan->text_bytes > LAYOUT_MAX_BYTES)
        return fail(CKPT_ELIMIT, "%s%s takes the headers and indexes past their limit of 128 MB",
                    root_of(scan), file->path);
    char *room = arena_alloc(&scan->layout.memory, size, 1);
    *text = room;
    return room ? source_read_start(file, offset, room, size) : CKPT_ENOMEM;
}

static int refuse_stand_in(const import_scan *scan, const source_file *file, const void *start)
{
    const char *problem = safetensors_stand_in(start, file->size);
    return problem ? fail(CKPT_EINVAL, "%s%s %s", root_of(scan), file->path, problem) : CKPT_OK;
}

static int in_file(int rc, const import_scan *scan, const char *path)
{
    return rc == CKPT_OK ? rc : fail_within(rc, "%s%s", root_of(scan), path);
}

static int read_shard(layout_shard *shard, import_scan *scan, const source_file *file)
{
    char start[SAFETENSORS_SNIFF_BYTES];
    TRY(claim(&file, scan, file));
    TRY(source_read_start(file, 0, start, min_u64(file->size, sizeof start)));
    shard->path = file->path;
    int rc = safetensors_header_size(&shard->json_size, start, file->size);
    if (rc != CKPT_OK) {
        TRY(refuse_stand_in(scan, file, start));
        return in_file(rc, scan, file->path);
    }
    TRY(read_text(&shard->json, scan, file, SAFETENSORS_LENGTH_BYTES, shard->json_size));
    rc = safetensors_parse(&shard->header, &scan->layout.memory, shard->json, shard->json_size);
    if (rc == CKPT_OK)
        rc = safetensors_check_size(&shard->header, shard->json_size, file->size);
    scan->tensor_count += shard->header.tensors.count;
    return in_file(rc, scan, file->path);
}

/* The set is the layout's from the start, so that it is freed after a failure. */
static int new_set(weight_set **set, import_scan *scan, weight_set start, size_t shard_count)
{
    start.shards = arena_alloc(&scan->layout.memory, shard_count, sizeof *start.shards);
    start.shard_count = shard_count;
    TRY(start.shards ? VEC_PUSH(&scan->layout.sets, start) : CKPT_ENOMEM);
    *set = &scan->layout.sets.items[scan->layout.sets.count - 1];
    return CKPT_OK;
}

static int add_unsharded(import_scan *scan, const source_file *file)
{
    weight_set *set;
    TRY(new_set(&set, scan, (weight_set){.prefix = "", .index_path = ""}, 1));
    return read_shard(set->shards, scan, file);
}

/* ---- Sharded models ---- */

static int compare_rows(const void *a, const void *b)
{
    return strcmp(((const index_row *)a)->shard, ((const index_row *)b)->shard);
}

static bool starts_shard(const index_rows *rows, const index_row *row)
{
    return row == rows->items || compare_rows(row - 1, row) != 0;
}

static int read_named_shard(layout_shard *shard, import_scan *scan, const char *index,
                            const char *name)
{
    const char *path =
        arena_format(&scan->layout.memory, "%.*s%s", path_folder_size(index), index, name);
    if (!path)
        return CKPT_ENOMEM;
    if (import_scan_parsed(scan, path))
        return fail(CKPT_EINVAL, "%s%s names shard '%s', which belongs to another index",
                    root_of(scan), index, name);
    const source_file *file;
    TRY(source_find(&file, scan->source, path));
    if (!file)
        return fail(CKPT_ENOTFOUND, "%s%s names shard '%s', which is missing", root_of(scan), index,
                    name);
    return read_shard(shard, scan, file);
}

/* Maps each tensor's name to its shard. */
static int map_shard(map *homes, const import_scan *scan, const layout_shard *shard)
{
    VEC_EACH (tensor, &shard->header.tensors) {
        size_t size = strlen(tensor->name);
        const layout_shard *other = map_get(homes, tensor->name, size);
        if (other)
            return fail(CKPT_EINVAL, "%s%s: tensor '%s' is also in shard %s", root_of(scan),
                        shard->path, tensor->name, other->path);
        TRY(map_put(homes, tensor->name, size, shard));
    }
    return CKPT_OK;
}

static int read_shards(import_scan *scan, weight_set start, index_rows *rows, map *homes)
{
    VEC_SORT(rows, compare_rows);
    size_t count = 0;
    VEC_EACH (row, rows)
        count += starts_shard(rows, row);
    weight_set *set;
    TRY(new_set(&set, scan, start, count));
    layout_shard *shard = NULL;
    VEC_EACH (row, rows) {
        if (starts_shard(rows, row)) {
            shard = shard ? shard + 1 : set->shards;
            TRY(read_named_shard(shard, scan, set->index_path, row->shard));
            TRY(map_shard(homes, scan, shard));
        }
        if (map_get(homes, row->tensor, strlen(row->tensor)) != shard)
            return fail(CKPT_EINVAL, "%s%s puts tensor '%s' in shard '%s', which lacks it",
                        root_of(scan), set->index_path, row->tensor, row->shard);
    }
    return CKPT_OK;
}

static int read_index(weight_set *set, import_scan *scan, const source_file *file)
{
    if (file->size > SAFETENSORS_MAX_HEADER_BYTES)
        return fail(CKPT_ELIMIT, "%s%s: an index of %" PRIu64 " bytes is past the limit of 100 MB",
                    root_of(scan), file->path, file->size);
    TRY(read_text(&set->index, scan, file, 0, file->size));
    /* The mark does not come back on export: transformers cannot read past one. */
    size_t mark_size = index_mark_size(set->index, file->size);
    set->index += mark_size;
    set->index_size = file->size - mark_size;
    return CKPT_OK;
}

static int add_sharded(import_scan *scan, const source_file *file)
{
    weight_set set = {.prefix = "", .index_path = file->path};
    TRY(claim(&file, scan, file));
    TRY(read_index(&set, scan, file));
    index_rows rows = {0};
    arena names = {0};
    map homes = {0};
    int rc = in_file(index_parse(&rows, &names, set.index, set.index_size), scan, file->path);
    if (rc == CKPT_OK)
        rc = read_shards(scan, set, &rows, &homes);
    else if (refuse_stand_in(scan, file, set.index - (file->size - set.index_size)) != CKPT_OK)
        rc = CKPT_EINVAL;
    map_free(&homes);
    arena_free(&names);
    VEC_FREE(&rows);
    return rc;
}

/* ---- Names ---- */

static int folder_size_of(const weight_set *set)
{
    return path_folder_size(weight_set_path(set));
}

static int compare_folders(const weight_set *a, const weight_set *b)
{
    int a_size = folder_size_of(a), b_size = folder_size_of(b);
    return a_size != b_size ? COMPARE(a_size, b_size)
                            : memcmp(weight_set_path(a), weight_set_path(b), (size_t)a_size);
}

/* In the order in which from_pretrained looks. */
static size_t precedence_of_path(const char *path)
{
    static const char *const names[] = {"model.safetensors", "model.safetensors.index.json",
                                        "diffusion_pytorch_model.safetensors.index.json",
                                        "diffusion_pytorch_model.safetensors",
                                        "adapter_model.safetensors"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcasecmp(path_name(path), names[i]) == 0)
            return i;
    return SIZE_MAX;
}

static size_t precedence(const weight_set *set)
{
    return precedence_of_path(weight_set_path(set));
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
static int common_folder_size(const layout *found)
{
    const char *first = weight_set_path(found->sets.items);
    int size = path_folder_size(first);
    VEC_EACH (set, &found->sets)
        while (size > 0 &&
               (first[size - 1] != '/' || strncmp(first, weight_set_path(set), (size_t)size) != 0))
            size--;
    return size;
}

/* Notes the set's names in `owners`, and sets the flags of the sets that it shares one with. */
static int find_clashes(map *owners, const weight_set *set, bool *clashes)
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

static int prefix_folder(import_scan *scan, weight_set *sets, size_t count, int common_size)
{
    bool *clashes = arena_alloc(&scan->layout.memory, count, sizeof *clashes);
    if (!clashes)
        return CKPT_ENOMEM;
    map owners = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; count > 1 && i < count && rc == CKPT_OK; i++)
        rc = find_clashes(&owners, &sets[i], &clashes[i]);
    map_free(&owners);
    TRY(rc);
    clashes[0] &= precedence(&sets[0]) == SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        const char *path = weight_set_path(&sets[i]), *below = path + common_size;
        sets[i].prefix =
            clashes[i] ? arena_format(&scan->layout.memory, "%s/", below)
                       : arena_format(&scan->layout.memory, "%.*s", path_folder_size(below), below);
        if (!sets[i].prefix)
            return CKPT_ENOMEM;
        if (clashes[i] && scan->store)
            store_warn(scan->store,
                       "%s%s shares tensor names with a file beside it, so its own start with '%s'",
                       root_of(scan), path, sets[i].prefix);
    }
    return CKPT_OK;
}

static int assign_prefixes(import_scan *scan)
{
    layout *found = &scan->layout;
    if (found->sets.count < 2)
        return CKPT_OK;
    VEC_SORT(&found->sets, compare_sets);
    int common_size = common_folder_size(found);
    weight_set *sets = found->sets.items;
    for (size_t first = 0, end = 0; first < found->sets.count; first = end) {
        while (end < found->sets.count && compare_folders(&sets[first], &sets[end]) == 0)
            end++;
        TRY(prefix_folder(scan, sets + first, end - first, common_size));
    }
    return CKPT_OK;
}

/* ---- The whole source ---- */

static bool may_be_stand_in(const source_file *file)
{
    return path_is_other_weights(file->path) || file->size <= LARGEST_POINTER_BYTES;
}

/* People fetch only the safetensors of a repository, and leave its other weights as pointers. So a
 * stand-in is an error only where it could be the weights themselves. */
static int check_other_file(import_scan *scan, const source_file *file)
{
    bool weights = path_is_other_weights(file->path);
    if (!may_be_stand_in(file))
        return CKPT_OK;
    char start[SAFETENSORS_SNIFF_BYTES] = "";
    TRY(cancel_check(scan->cancel));
    TRY(source_read_start(file, 0, start, min_u64(file->size, sizeof start)));
    int rc = weights || safetensors_is_pointer(start, file->size)
                 ? refuse_stand_in(scan, file, start)
                 : CKPT_OK;
    if (rc == CKPT_OK || (weights && scan->layout.sets.count == 0))
        return rc;
    store_warn(scan->store, "%s", ckpt_error_message());
    return CKPT_OK;
}

static bool is_weights(const void *arg, const source_file *file)
{
    (void)arg;
    return path_is_safetensors(file->path) || path_is_index(file->path);
}

static bool is_looked_into(const void *arg, const source_file *file)
{
    return is_weights(arg, file) || may_be_stand_in(file);
}

/* Indexes go first, to claim their shards. Reading one may add to the listing, and move it. */
static int find_sets(import_scan *scan)
{
    const source_listing *listing = source_list(scan->source);
    for (size_t i = 0, count = listing->files.count; i < count; i++) {
        const source_file *file = &listing->files.items[i];
        if (path_is_index(file->path) && !import_scan_parsed(scan, file->path))
            TRY(add_sharded(scan, file));
    }
    VEC_EACH (file, &listing->files)
        if (path_is_safetensors(file->path) && !import_scan_parsed(scan, file->path))
            TRY(add_unsharded(scan, file));
    return CKPT_OK;
}

static bool is_unavailable_extra(const void *arg, const source_file *file)
{
    return file->unavailable && !is_weights(arg, file) && !path_is_other_weights(file->path);
}

static void warn_left_out(const import_scan *scan, const path_list *paths, const char *why)
{
    if (paths->count == 1)
        store_warn(scan->store, "left out %s%s: %s", root_of(scan), paths->items[0], why);
    else if (paths->count > 1)
        store_warn(scan->store, "left out %s%s and %zu more: %s", root_of(scan), paths->items[0],
                   paths->count - 1, why);
}

/* Whoever names a repository wants its model once. A folder of one's own is taken as it is. */
static int thin_out_repository(import_scan *scan)
{
    path_list copies = {0}, uncached = {0};
    int rc = copies_drop(&copies, scan->source);
    if (rc == CKPT_OK)
        rc = source_drop(&uncached, scan->source, is_unavailable_extra, NULL);
    warn_left_out(scan, &copies, "other forms of the safetensors; a raw import keeps them");
    warn_left_out(scan, &uncached, "not in the cache, and HF_HUB_OFFLINE is set");
    VEC_FREE(&copies);
    VEC_FREE(&uncached);
    if (rc == CKPT_OK && source_list(scan->source)->files.count == 0)
        return fail(CKPT_ENOTFOUND, "%s is not in the cache, and HF_HUB_OFFLINE is set: unset it",
                    root_of(scan));
    return rc;
}

static int find_weights(import_scan *scan)
{
    const source_listing *listing = source_list(scan->source);
    if (listing->is_hub && listing->is_folder)
        TRY(thin_out_repository(scan));
    TRY(source_peek(scan->source, is_looked_into, NULL));
    TRY(find_sets(scan));
    VEC_EACH (file, &listing->files)
        if (!import_scan_parsed(scan, file->path))
            TRY(check_other_file(scan, file));
    if (scan->tensor_count + listing->files.count >= CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "%s: its tensors and files are past the limit of %d",
                    listing->name, CKPT_MAX_ENTRIES);
    return assign_prefixes(scan);
}

int import_scan_source(import_scan *scan, bool raw)
{
    const source_listing *listing = source_list(scan->source);
    layout *found = &scan->layout;
    if (!raw)
        TRY(find_weights(scan));
    found->lone_file = !listing->is_folder && listing->files.count == 1;
    VEC_EACH (file, &listing->files)
        if (file->executable)
            TRY(VEC_PUSH(&found->executables, file->path));
    VEC_EACH (path, &listing->empty_folders)
        TRY(VEC_PUSH(&found->empty_folders, *path));
    VEC_EACH (path, &listing->skipped)
        store_warn(scan->store, "left out %s%s: %s", listing->root, *path,
                   !raw && strcmp(path_name(*path), ".git") == 0 ? "a raw import keeps Git's files"
                                                                 : "it is the store");
    return CKPT_OK;
}

/* ---- The model alone ---- */

/* The weights at the top of a folder that from_pretrained would open, or NULL. */
static const source_file *find_usual_weights(const source_listing *listing)
{
    const source_file *best = NULL;
    size_t best_rank = SIZE_MAX;
    VEC_EACH (file, &listing->files) {
        size_t rank = path_folder_size(file->path) ? SIZE_MAX : precedence_of_path(file->path);
        if (rank < best_rank) {
            best = file;
            best_rank = rank;
        }
    }
    return best;
}

/* Shards as transformers names them. Others are read all the same, only not ahead of time. */
static bool is_file_or_its_shard(const void *path, const source_file *file)
{
    size_t stem_size = strcspn(path, ".");
    return strcmp(file->path, path) == 0 ||
           (path_is_index(path) && path_is_safetensors(file->path) &&
            strncmp(file->path, path, stem_size) == 0 && file->path[stem_size] == '-');
}

static int refuse_without_weights(const source_listing *listing)
{
    VEC_EACH (file, &listing->files)
        if (path_is_other_weights(file->path))
            return fail(CKPT_EUNSUPPORTED,
                        "%s%s is %s: only safetensors can be read without a store", listing->root,
                        file->path,
                        path_has_ending(file->path, ".distcp")
                            ? "part of a torch.distributed.checkpoint folder"
                            : "in another format");
    return fail(CKPT_ENOTFOUND, "%s holds no safetensors files", listing->root);
}

static int find_all_sets(import_scan *scan)
{
    path_list copies = {0};
    int rc = copies_drop(&copies, scan->source);
    VEC_FREE(&copies);
    TRY(rc);
    TRY(source_peek(scan->source, is_weights, NULL));
    TRY(find_sets(scan));
    return scan->layout.sets.count > 0 ? assign_prefixes(scan)
                                       : refuse_without_weights(source_list(scan->source));
}

int import_scan_model(import_scan *scan)
{
    const source_listing *listing = source_list(scan->source);
    const source_file *file =
        listing->is_folder ? find_usual_weights(listing) : listing->files.items;
    if (!file)
        return find_all_sets(scan);
    if (path_is_other_weights(file->path))
        return refuse_without_weights(listing);
    TRY(source_peek(scan->source, is_file_or_its_shard, file->path));
    return path_is_index(file->path) ? add_sharded(scan, file) : add_unsharded(scan, file);
}

void import_scan_free(import_scan *scan)
{
    map_free(&scan->parsed);
    layout_free(&scan->layout);
}
