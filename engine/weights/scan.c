/* What a source holds. Everything is checked here, before the store is touched. */
#include "engine/weights/scan.h"

#include "engine/formats/json.h"
#include "engine/store/warnings.h"
#include "engine/weights/names.h"
#include "engine/weights/precedence.h"
#include "engine/weights/pytorch_files.h"
#include "engine/weights/pytorch_scan.h"
#include "engine/weights/variants.h"

#include <inttypes.h>
#include <string.h>

enum {
    LARGEST_POINTER_BYTES = 200 /* of Git LFS */
};

static const char *root_of(const struct weights_scan *scan)
{
    return source_list(scan->source)->root;
}

const struct source_file *weights_scan_parsed(const struct weights_scan *scan, const char *path)
{
    return map_get(&scan->parsed, path, strlen(path));
}

int weights_scan_claim(const struct source_file **claimed, struct weights_scan *scan,
                       const struct source_file *file)
{
    *claimed = arena_copy(&scan->layout.arena, file, sizeof *file);
    return *claimed ? map_put(&scan->parsed, file->path, strlen(file->path), *claimed)
                    : CKPT_ENOMEM;
}

static int read_text(const char **text, struct weights_scan *scan, const struct source_file *file,
                     uint64_t offset, size_t size)
{
    TRY(cancel_check(scan->cancel));
    scan->text_bytes += size;
    if (scan->text_bytes > LAYOUT_MAX_BYTES)
        return fail(CKPT_ELIMIT, "%s%s takes the headers and indexes past their limit of 128 MB",
                    root_of(scan), file->path);
    char *room = arena_alloc(&scan->layout.arena, size, 1);
    *text = room;
    return room ? source_read_start(file, offset, room, size) : CKPT_ENOMEM;
}

static int refuse_stand_in(const struct weights_scan *scan, const struct source_file *file,
                           const void *start)
{
    const char *problem = safetensors_stand_in(start, file->size);
    return problem ? fail(CKPT_EINVAL, "%s%s %s", root_of(scan), file->path, problem) : CKPT_OK;
}

int weights_scan_refuse(const struct weights_scan *scan, const struct source_file *file)
{
    char start[SAFETENSORS_SNIFF_BYTES] = "";
    TRY(source_read_start(file, 0, start, min_u64(file->size, sizeof start)));
    TRY(refuse_stand_in(scan, file, start));
    return fail(CKPT_EUNSUPPORTED, "%s%s is neither safetensors nor a file that torch.save wrote",
                root_of(scan), file->path);
}

static int in_file(int rc, const struct weights_scan *scan, const char *path)
{
    return rc == CKPT_OK ? rc : fail_within(rc, "%s%s", root_of(scan), path);
}

static int read_shard(struct layout_shard *shard, struct weights_scan *scan,
                      const struct source_file *file)
{
    char start[SAFETENSORS_SNIFF_BYTES];
    TRY(weights_scan_claim(&file, scan, file));
    TRY(source_read_start(file, 0, start, min_u64(file->size, sizeof start)));
    shard->path = file->path;
    int rc = safetensors_header_size(&shard->json_size, start, file->size);
    if (rc != CKPT_OK) {
        TRY(refuse_stand_in(scan, file, start));
        return in_file(rc, scan, file->path);
    }
    TRY(read_text(&shard->json, scan, file, SAFETENSORS_LENGTH_BYTES, shard->json_size));
    rc = safetensors_parse(&shard->header, &scan->layout.arena, shard->json, shard->json_size);
    if (rc == CKPT_OK)
        rc = safetensors_check_size(&shard->header, shard->json_size, file->size);
    scan->tensor_count += shard->header.tensors.count;
    return in_file(rc, scan, file->path);
}

/* The set is the layout's from the start, so that it is freed after a failure. */
static int new_set(struct weight_set **set, struct weights_scan *scan, struct weight_set start,
                   size_t shard_count)
{
    start.shards = arena_alloc(&scan->layout.arena, shard_count, sizeof *start.shards);
    start.shard_count = shard_count;
    TRY(start.shards ? VEC_PUSH(&scan->layout.sets, start) : CKPT_ENOMEM);
    *set = &scan->layout.sets.items[scan->layout.sets.count - 1];
    return CKPT_OK;
}

static int add_unsharded(struct weights_scan *scan, const struct source_file *file)
{
    struct weight_set *set;
    TRY(new_set(&set, scan, (struct weight_set){.prefix = "", .index_path = ""}, 1));
    return read_shard(set->shards, scan, file);
}

/* ---- Sharded models ---- */

static int compare_rows(const void *a, const void *b)
{
    return strcmp(((const struct shard_index_row *)a)->shard,
                  ((const struct shard_index_row *)b)->shard);
}

static bool starts_shard(const struct shard_index_rows *rows, const struct shard_index_row *row)
{
    return row == rows->items || compare_rows(row - 1, row) != 0;
}

int weights_scan_find_shard(const struct source_file **file, struct weights_scan *scan,
                            const char *index, const char *name)
{
    const char *path =
        arena_format(&scan->layout.arena, "%.*s%s", path_folder_size(index), index, name);
    if (!path)
        return CKPT_ENOMEM;
    if (weights_scan_parsed(scan, path))
        return fail(CKPT_EINVAL, "%s%s names shard '%s', which belongs to another index",
                    root_of(scan), index, name);
    TRY(source_find(file, scan->source, path));
    return *file ? CKPT_OK
                 : fail(CKPT_ENOTFOUND, "%s%s names shard '%s', which is missing", root_of(scan),
                        index, name);
}

/* Maps each tensor's name to its shard. */
static int map_shard(struct map *homes, const struct weights_scan *scan,
                     const struct layout_shard *shard)
{
    VEC_EACH (tensor, &shard->header.tensors) {
        size_t size = strlen(tensor->name);
        const struct layout_shard *other = map_get(homes, tensor->name, size);
        if (other)
            return fail(CKPT_EINVAL, "%s%s: tensor '%s' is also in shard %s", root_of(scan),
                        shard->path, tensor->name, other->path);
        TRY(map_put(homes, tensor->name, size, shard));
    }
    return CKPT_OK;
}

static int read_shards(struct weights_scan *scan, struct weight_set start,
                       struct shard_index_rows *rows, struct map *homes)
{
    size_t count = 0;
    VEC_EACH (row, rows)
        count += starts_shard(rows, row);
    struct weight_set *set;
    TRY(new_set(&set, scan, start, count));
    struct layout_shard *shard = NULL;
    VEC_EACH (row, rows) {
        if (starts_shard(rows, row)) {
            shard = shard ? shard + 1 : set->shards;
            const struct source_file *file;
            TRY(weights_scan_find_shard(&file, scan, set->index_path, row->shard));
            TRY(read_shard(shard, scan, file));
            TRY(map_shard(homes, scan, shard));
        }
        if (map_get(homes, row->tensor, strlen(row->tensor)) != shard)
            return fail(CKPT_EINVAL, "%s%s puts tensor '%s' in shard '%s', which lacks it",
                        root_of(scan), set->index_path, row->tensor, row->shard);
    }
    return CKPT_OK;
}

static int read_index(struct weight_set *set, struct weights_scan *scan,
                      const struct source_file *file)
{
    if (file->size > SAFETENSORS_MAX_HEADER_BYTES)
        return fail(CKPT_ELIMIT, "%s%s: an index of %" PRIu64 " bytes is past the limit of 100 MB",
                    root_of(scan), file->path, file->size);
    TRY(read_text(&set->index, scan, file, 0, file->size));
    /* The mark does not come back on export: transformers cannot read past one. */
    size_t mark_size = json_mark_size(set->index, file->size);
    set->index += mark_size;
    set->index_size = file->size - mark_size;
    return CKPT_OK;
}

int weights_scan_index(struct shard_index_rows *rows, struct arena *names, struct weight_set *set,
                       struct weights_scan *scan, const struct source_file *file)
{
    TRY(weights_scan_claim(&file, scan, file));
    TRY(read_index(set, scan, file));
    int rc = in_file(shard_index_parse(rows, names, set->index, set->index_size), scan, file->path);
    if (rc != CKPT_OK)
        TRY(refuse_stand_in(scan, file, set->index - (file->size - set->index_size)));
    VEC_SORT(rows, compare_rows);
    return rc;
}

static int add_sharded(struct weights_scan *scan, const struct source_file *file)
{
    struct weight_set set = {.prefix = "", .index_path = file->path};
    struct shard_index_rows rows = {0};
    struct arena names = {0};
    struct map homes = {0};
    int rc = weights_scan_index(&rows, &names, &set, scan, file);
    if (rc == CKPT_OK)
        rc = read_shards(scan, set, &rows, &homes);
    map_free(&homes);
    arena_free(&names);
    VEC_FREE(&rows);
    return rc;
}

static int find_lost_shard(bool *is_lost, struct weights_scan *scan, const struct source_file *file,
                           struct arena *arena)
{
    struct shard_index_rows rows = {0};
    char *text = arena_alloc(arena, file->size, 1);
    TRY(text ? source_read_start(file, 0, text, file->size) : CKPT_ENOMEM);
    size_t mark_size = json_mark_size(text, file->size);
    int rc = shard_index_parse(&rows, arena, text + mark_size, file->size - mark_size);
    *is_lost = rc == CKPT_EINVAL;
    for (size_t i = 0; i < rows.count && rc == CKPT_OK && !*is_lost; i++) {
        const struct source_file *shard = NULL;
        const char *path = arena_format(arena, "%.*s%s", path_folder_size(file->path), file->path,
                                        rows.items[i].shard);
        rc = path ? source_find(&shard, scan->source, path) : CKPT_ENOMEM;
        *is_lost = rc == CKPT_OK && !shard;
    }
    VEC_FREE(&rows);
    return *is_lost ? CKPT_OK : rc;
}

/* transformers removes the shards of an earlier save and leaves their index. An index that has lost
 * its shards stays a file, if from_pretrained opens other weights. */
static int check_stale(bool *is_stale, struct weights_scan *scan, const struct source_file *file)
{
    *is_stale = false;
    const struct source_file *opened = precedence_first_beside(scan, file->path);
    if (!source_list(scan->source)->is_folder || !opened || opened == file ||
        path_is_adapter(opened->path) || file->size == 0 ||
        file->size > SAFETENSORS_MAX_HEADER_BYTES)
        return CKPT_OK;
    struct arena arena = {0};
    int rc = find_lost_shard(is_stale, scan, file, &arena);
    arena_free(&arena);
    if (*is_stale && scan->store)
        store_warn(scan->store, "%s%s has lost its shards, and stays a file: the weights are in %s",
                   root_of(scan), file->path, opened->path);
    return rc;
}

/* ---- The whole source ---- */

static bool may_be_stand_in(const struct source_file *file)
{
    return path_is_other_weights(file->path) || file->size <= LARGEST_POINTER_BYTES;
}

/* People fetch only the safetensors of a repository, and leave its other weights as pointers. So a
 * stand-in is an error only where it could be the weights themselves. */
static int check_other_file(struct weights_scan *scan, const struct source_file *file)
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
    if (rc == CKPT_OK || (weights && scan->layout.sets.count + scan->pickles.count == 0))
        return rc;
    store_warn(scan->store, "%s", ckpt_error_message());
    return CKPT_OK;
}

static bool is_weights(const void *arg, const struct source_file *file)
{
    (void)arg;
    return path_is_safetensors_or_index(file->path);
}

static bool is_looked_into(const void *arg, const struct source_file *file)
{
    return is_weights(arg, file) || may_be_stand_in(file);
}

/* Indexes go first, to claim their shards. Reading one may add to the listing, and move it. */
int weights_scan_safetensors(struct weights_scan *scan)
{
    const struct source_listing *listing = source_list(scan->source);
    for (size_t i = 0, count = listing->files.count; i < count; i++) {
        const struct source_file *file = &listing->files.items[i];
        if (!path_is_index(file->path) || weights_scan_parsed(scan, file->path))
            continue;
        bool is_stale;
        TRY(check_stale(&is_stale, scan, file));
        if (!is_stale)
            TRY(add_sharded(scan, file));
    }
    VEC_EACH (file, &listing->files)
        if (path_is_safetensors(file->path) && !weights_scan_parsed(scan, file->path))
            TRY(add_unsharded(scan, file));
    return CKPT_OK;
}

static bool is_unavailable_extra(const void *arg, const struct source_file *file)
{
    return file->unavailable && !is_weights(arg, file) && !path_is_other_weights(file->path);
}

static void warn_left_out(const struct weights_scan *scan, const struct path_list *paths,
                          const char *why)
{
    if (paths->count == 1)
        store_warn(scan->store, "left out %s%s: %s", root_of(scan), paths->items[0], why);
    else if (paths->count > 1)
        store_warn(scan->store, "left out %s%s and %zu more: %s", root_of(scan), paths->items[0],
                   paths->count - 1, why);
}

/* Whoever names a repository wants its model once. A folder of one's own is taken as it is. */
static int thin_out_repository(struct weights_scan *scan)
{
    struct path_list variants = {0}, uncached = {0};
    int rc = variants_drop(&variants, scan->source, scan->pickles.count > 0);
    if (rc == CKPT_OK)
        rc = source_drop(&uncached, scan->source, is_unavailable_extra, NULL);
    warn_left_out(scan, &variants, "other forms of the weights; a raw import keeps them");
    warn_left_out(scan, &uncached, "not in the cache, and HF_HUB_OFFLINE is set");
    VEC_FREE(&variants);
    VEC_FREE(&uncached);
    if (rc == CKPT_OK && source_list(scan->source)->files.count == 0)
        return fail(CKPT_ENOTFOUND, "%s is not in the cache, and HF_HUB_OFFLINE is set: unset it",
                    root_of(scan));
    return rc;
}

static int find_weights(struct weights_scan *scan)
{
    const struct source_listing *listing = source_list(scan->source);
    TRY(precedence_read_config(scan));
    TRY(pytorch_scan_find(scan, false));
    if (listing->is_hub && listing->is_folder)
        TRY(thin_out_repository(scan));
    TRY(source_prefetch_headers(scan->source, is_looked_into, NULL));
    if (scan->pickles.count == 0)
        TRY(weights_scan_safetensors(scan));
    VEC_EACH (file, &listing->files)
        if (!weights_scan_parsed(scan, file->path))
            TRY(check_other_file(scan, file));
    if (scan->tensor_count + listing->files.count >= CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "%s: its tensors and files are past the limit of %d",
                    listing->name, CKPT_MAX_ENTRIES);
    return weights_names_assign(scan);
}

int weights_scan_source(struct weights_scan *scan, bool raw)
{
    const struct source_listing *listing = source_list(scan->source);
    struct layout *layout = &scan->layout;
    if (!raw)
        TRY(find_weights(scan));
    layout->lone_file = !listing->is_folder && listing->files.count == 1;
    VEC_EACH (file, &listing->files)
        if (file->executable)
            TRY(VEC_PUSH(&layout->executables, file->path));
    VEC_EACH (path, &listing->empty_folders)
        TRY(VEC_PUSH(&layout->empty_folders, *path));
    VEC_EACH (path, &listing->skipped)
        store_warn(scan->store, "left out %s%s: %s", listing->root, *path,
                   !raw && strcmp(path_name(*path), ".git") == 0 ? "a raw import keeps Git's files"
                                                                 : "it is the store");
    return CKPT_OK;
}

/* ---- The model alone ---- */

static int refuse_without_weights(const struct weights_scan *scan)
{
    const struct source_listing *listing = source_list(scan->source);
    VEC_EACH (file, &listing->files) {
        bool is_pickle = false;
        if (!path_is_other_weights(file->path))
            continue;
        TRY(pytorch_file_sniff(&is_pickle, file, scan->cancel));
        return is_pickle
                   ? fail(CKPT_EUNSUPPORTED,
                          "%s has no file that stands for the whole model: name one, as in %s%s",
                          listing->root, listing->root, file->path)
                   : weights_scan_refuse(scan, file);
    }
    return fail(CKPT_ENOTFOUND, "%s holds no safetensors or PyTorch files", listing->root);
}

static int find_all_sets(struct weights_scan *scan)
{
    struct path_list variants = {0};
    int rc = variants_drop(&variants, scan->source, false);
    VEC_FREE(&variants);
    TRY(rc);
    TRY(source_prefetch_headers(scan->source, is_weights, NULL));
    TRY(weights_scan_safetensors(scan));
    return scan->layout.sets.count > 0 ? weights_names_assign(scan) : refuse_without_weights(scan);
}

int weights_scan_model(struct weights_scan *scan)
{
    TRY(precedence_read_config(scan));
    TRY(pytorch_scan_find(scan, true));
    if (scan->pickles.count > 0)
        return CKPT_OK;
    const struct source_listing *listing = source_list(scan->source);
    const struct source_file *file =
        listing->is_folder ? precedence_first_beside(scan, "") : listing->files.items;
    if (!file)
        return find_all_sets(scan);
    if (path_is_other_weights(file->path))
        return refuse_without_weights(scan);
    /* Shards of other names are read all the same, only not ahead of time. */
    TRY(source_prefetch_headers(scan->source, precedence_is_part, file->path));
    return path_is_index(file->path) ? add_sharded(scan, file) : add_unsharded(scan, file);
}

void weights_scan_free(struct weights_scan *scan)
{
    map_free(&scan->parsed);
    VEC_FREE(&scan->pickles);
    layout_free(&scan->layout);
}
