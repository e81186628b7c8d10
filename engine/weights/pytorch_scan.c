/* Which of a source's PyTorch files are its weights. They are stored as tensors and come back as
 * safetensors, so the choice is narrow: a folder gives at most one set, and the rest stay files. */
#include "engine/weights/pytorch_scan.h"

#include "base/table.h"
#include "base/text.h"
#include "engine/formats/json.h"
#include "engine/pipeline/plan.h"
#include "engine/weights/precedence.h"
#include "engine/weights/pytorch_files.h"

#include <string.h>

/* In the order in which from_pretrained looks, with the stem of the safetensors that it prefers. */
static const struct standard_weights {
    const char *name, *stem;
} standard[] = {{"pytorch_model.bin", "model"},
                {"pytorch_model.bin.index.json", "model"},
                {"diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model"},
                {"diffusion_pytorch_model.bin", "diffusion_pytorch_model"},
                {"adapter_model.bin", "adapter_model"},
                {"*.distcp", NULL}};

static size_t precedence(const char *path)
{
    size_t rank = 0;
    while (rank < COUNT_OF(standard) && !path_name_matches(path, standard[rank].name))
        rank++;
    return rank;
}

static const char *root_of(const struct weights_scan *scan)
{
    return source_list(scan->source)->root;
}

static bool share_folder(const char *a, const char *b)
{
    int size = path_folder_size(a);
    return size == path_folder_size(b) && memcmp(a, b, (size_t)size) == 0;
}

/* ---- One set, named by the path `set` ---- */

static int add_file(struct weights_scan *scan, const char *set, const struct source_file *file,
                    const char *names)
{
    TRY(weights_scan_claim(&file, scan, file));
    return VEC_PUSH(&scan->pickles,
                    (struct pytorch_file){.file = file, .set = set, .prefix = "", .names = names});
}

/* Other programs use these endings too, so a file that is no pickle is left as it is. */
static int add_unsharded(struct weights_scan *scan, const struct source_file *file)
{
    bool is_pickle = false;
    TRY(pytorch_file_sniff(&is_pickle, file, scan->cancel));
    return is_pickle ? add_file(scan, file->path, file, NULL) : CKPT_OK;
}

static const char *list_names(struct arena *arena, const struct shard_index_row *rows, size_t count)
{
    struct buffer json = {0};
    for (size_t i = 0; i < count; i++) {
        buffer_printf(&json, i ? "," : "[");
        json_put_quoted(&json, rows[i].tensor);
    }
    buffer_printf(&json, "]");
    const char *kept =
        buffer_status(&json) == CKPT_OK ? arena_strdup(arena, buffer_text(&json)) : NULL;
    buffer_free(&json);
    return kept;
}

/* `rows` are all those of one shard. */
static int add_shard(struct weights_scan *scan, const char *index,
                     const struct shard_index_row *rows, size_t count)
{
    const struct source_file *file;
    bool is_pickle = false;
    TRY(weights_scan_find_shard(&file, scan, index, rows->shard));
    TRY(pytorch_file_sniff(&is_pickle, file, scan->cancel));
    if (!is_pickle)
        return weights_scan_refuse(scan, file);
    const char *names = list_names(&scan->layout.arena, rows, count);
    return names ? add_file(scan, index, file, names) : CKPT_ENOMEM;
}

static int add_sharded(struct weights_scan *scan, const struct source_file *file)
{
    struct weight_set index = {.index_path = file->path};
    struct shard_index_rows rows = {0};
    struct arena names = {0};
    int rc = weights_scan_index(&rows, &names, &index, scan, file);
    for (size_t first = 0, end = 0; first < rows.count && rc == CKPT_OK; first = end) {
        while (end < rows.count && strcmp(rows.items[first].shard, rows.items[end].shard) == 0)
            end++;
        rc = add_shard(scan, index.index_path, rows.items + first, end - first);
    }
    arena_free(&names);
    VEC_FREE(&rows);
    return rc;
}

static int add_dcp(struct weights_scan *scan, const char *set)
{
    bool described = false;
    VEC_EACH (file, &source_list(scan->source)->files) {
        bool is_metadata = pytorch_file_is_dcp_metadata(file->path);
        if (!share_folder(file->path, set) ||
            !(is_metadata || pytorch_file_is_dcp_data(file->path)))
            continue;
        described |= is_metadata;
        TRY(add_file(scan, set, file, NULL));
    }
    return described ? CKPT_OK
                     : fail(CKPT_EINVAL,
                            "%s%.*s has .distcp files but no .metadata: its save did not finish, "
                            "or a copy left out hidden files",
                            root_of(scan), path_folder_size(set), set);
}

static int add_set(struct weights_scan *scan, const struct source_file *file)
{
    if (pytorch_file_is_dcp_data(file->path))
        return add_dcp(scan, file->path);
    return pytorch_file_is_index(file->path) ? add_sharded(scan, file) : add_unsharded(scan, file);
}

/* ---- A folder ---- */

/* Maps each folder to its standard weights. */
static int find_standard(struct map *best, const struct source_listing *listing)
{
    VEC_EACH (file, &listing->files) {
        size_t rank = precedence(file->path), size = (size_t)path_folder_size(file->path);
        const struct source_file *other =
            rank < COUNT_OF(standard) ? map_get(best, file->path, size) : NULL;
        if (rank < (other ? precedence(other->path) : COUNT_OF(standard)))
            TRY(map_put(best, file->path, size, file));
    }
    return CKPT_OK;
}

/* A training loop of one's own names its file as it likes. Of several, none is preferred. */
static const struct source_file *only_candidate(const struct weights_scan *scan)
{
    const struct source_file *only = NULL;
    size_t count = 0;
    VEC_EACH (file, &source_list(scan->source)->files) {
        if (path_folder_size(file->path) == 0 && pytorch_file_has_ending(file->path) &&
            !pytorch_file_is_trainer_state(file->path) && file->size > 0) {
            only = file;
            count++;
        }
    }
    return count == 1 ? only : NULL;
}

/* The first file of the source's only folder of ZeRO's states, if those can be made whole. */
static const struct source_file *only_zero(const struct weights_scan *scan)
{
    const struct source_file *first = NULL;
    VEC_EACH (file, &source_list(scan->source)->files) {
        if (pytorch_file_keeps_zero_unread(file->path) ||
            (first && pytorch_file_is_first_zero(file->path)))
            return NULL;
        first = pytorch_file_is_first_zero(file->path) ? file : first;
    }
    return first;
}

static int add_zero(struct weights_scan *scan, const struct source_file *first)
{
    bool is_pickle = false;
    TRY(pytorch_file_sniff(&is_pickle, first, scan->cancel));
    VEC_EACH (file, &source_list(scan->source)->files)
        if (is_pickle && share_folder(file->path, first->path) && pytorch_file_is_zero(file->path))
            TRY(add_file(scan, first->path, file, NULL));
    return CKPT_OK;
}

/* As for safetensors: each set's folder, less what all of them share. */
static int assign_prefixes(struct weights_scan *scan)
{
    if (scan->pickles.count == 0)
        return CKPT_OK;
    const char *first = scan->pickles.items[0].set;
    int common = path_folder_size(first);
    VEC_EACH (file, &scan->pickles)
        common = path_shared_folder_size(first, common, file->set);
    VEC_EACH (file, &scan->pickles) {
        const char *below = file->set + common;
        file->prefix = arena_format(&scan->layout.arena, "%.*s", path_folder_size(below), below);
        if (!file->prefix)
            return CKPT_ENOMEM;
    }
    return CKPT_OK;
}

/* A model's own .bin gives way only to the safetensors that from_pretrained prefers to it. */
static bool yields_to_safetensors(const struct weights_scan *scan, const struct source_file *top)
{
    if (precedence_first_beside(scan, ""))
        return true;
    if (top && path_name_matches(top->path, "*pytorch_model.bin*"))
        return false;
    VEC_EACH (file, &source_list(scan->source)->files)
        if (path_is_safetensors_or_index(file->path) && (!top || path_folder_size(file->path) == 0))
            return true;
    return false;
}

static int search_folder(struct weights_scan *scan, struct map *best, bool model_only)
{
    const struct source_listing *listing = source_list(scan->source);
    TRY(find_standard(best, listing));
    const struct source_file *top = map_get(best, "", 0);
    if (yields_to_safetensors(scan, top))
        return CKPT_OK;
    if (top && model_only)
        return add_set(scan, top);
    VEC_EACH (file, &listing->files)
        if (map_get(best, file->path, (size_t)path_folder_size(file->path)) == file)
            TRY(add_set(scan, file));
    if (top || scan->pickles.count > 0)
        return assign_prefixes(scan);
    const struct source_file *zero = only_zero(scan), *only = only_candidate(scan);
    if (zero)
        return add_zero(scan, zero);
    return only ? add_unsharded(scan, only) : CKPT_OK;
}

/* A config can only name more safetensors to yield to, so leaving it unread misses nothing. */
int pytorch_scan_expect(bool *expected, struct file_source *folder)
{
    struct weights_scan scan = {.source = folder};
    struct map best = {0};
    int rc = find_standard(&best, source_list(folder));
    bool has_candidate = only_zero(&scan) || only_candidate(&scan);
    VEC_EACH (file, &source_list(folder)->files)
        has_candidate |= precedence(file->path) < COUNT_OF(standard);
    *expected =
        rc == CKPT_OK && has_candidate && !yields_to_safetensors(&scan, map_get(&best, "", 0));
    map_free(&best);
    return rc;
}

int pytorch_scan_find(struct weights_scan *scan, bool model_only)
{
    const struct source_listing *listing = source_list(scan->source);
    if (listing->is_folder) {
        struct map best = {0};
        int rc = search_folder(scan, &best, model_only);
        map_free(&best);
        return rc;
    }
    const struct source_file *file = listing->files.items;
    const char *path = file->path;
    if (model_only && (pytorch_file_is_dcp_data(path) || pytorch_file_is_dcp_metadata(path)))
        return fail(CKPT_EINVAL,
                    "%s%s is part of a torch.distributed.checkpoint folder: name the folder",
                    listing->root, path);
    bool may_be =
        pytorch_file_has_ending(path) || pytorch_file_is_index(path) ||
        (model_only && !path_is_safetensors_or_index(path) && !path_is_other_weights(path));
    return may_be ? add_set(scan, file) : CKPT_OK;
}

/* ---- To and from the reader ---- */

int pytorch_scan_fetch(struct pytorch_file *file, const struct source_meter *meter)
{
    return file->local ? CKPT_OK : source_fetch(&file->local, file->file, meter);
}

static const char *format_of(const struct pytorch_file *file)
{
    if (pytorch_file_is_dcp_data(file->set))
        return pytorch_file_is_dcp_data(file->file->path) ? "dcp.data" : "dcp.metadata";
    bool is_in_folder = source_list(file->file->owner)->is_folder;
    return is_in_folder && pytorch_file_is_first_zero(file->set) ? "zero" : "torch.save";
}

int pytorch_scan_table(ckpt_table **table, const struct weights_scan *scan)
{
    static const char *const columns[] = {"root", "path", "format", "prefix", "local", "names"};
    TRY(table_new(table, columns, COUNT_OF(columns)));
    VEC_EACH (file, &scan->pickles) {
        table_add_text(*table, root_of(scan));
        table_add_text(*table, file->file->path);
        table_add_text(*table, format_of(file));
        table_add_text(*table, file->prefix);
        table_add_text(*table, file->local);
        table_add_text(*table, file->names);
    }
    return table_finish(table, CKPT_OK);
}

/* The longest prefix wins, since one set's folder may lie in another's. */
static const char *set_of_tensor(const struct map *sets, const char *name)
{
    for (size_t size = strlen(name); size > 0; size--) {
        const char *set = name[size - 1] == '/' ? map_get(sets, name, size) : NULL;
        if (set)
            return set;
    }
    return map_get(sets, "", 0);
}

struct layout_builder {
    struct weights_scan *scan;
    const ckpt_piece *pieces;
    size_t count;
    struct map sets; /* by prefix */
};

static int describe_tensors(struct safetensors_header *header, const struct layout_builder *builder,
                            const struct pytorch_file *first)
{
    TRY(VEC_PUSH(&header->notes, (struct header_note){"format", "\"pt\"", strlen("\"pt\"")}));
    for (size_t i = 0; i < builder->count; i++) {
        ckpt_piece piece;
        TRY(piece_read(&piece, builder->pieces, i));
        if (piece.kind != CKPT_TENSOR || piece.dtype == CKPT_C128 ||
            set_of_tensor(&builder->sets, piece.name) != first->set)
            continue;
        uint64_t bits = ckpt_dtype_bits(piece.dtype);
        for (uint32_t axis = 0; axis < piece.ndim; axis++)
            bits *= (uint64_t)piece.shape[axis];
        const char *name = piece.name + strlen(first->prefix);
        TRY(VEC_PUSH(&header->tensors,
                     (struct header_tensor){name, piece.dtype, piece.ndim, piece.shape,
                                            header->data_size, bits / 8}));
        header->data_size += bits / 8;
    }
    return CKPT_OK;
}

static int add_layout_set(const struct layout_builder *builder, const struct pytorch_file *first,
                          const char *path)
{
    struct layout *out = &builder->scan->layout;
    struct safetensors_header header = {0};
    struct buffer json = {0};
    int rc = describe_tensors(&header, builder, first);
    if (rc == CKPT_OK)
        rc = safetensors_encode(&json, &header);
    if (rc == CKPT_OK) {
        struct layout_shard shard = {.path = path,
                                     .json = arena_copy(&out->arena, json.data, json.size),
                                     .json_size = json.size};
        struct weight_set set = {.prefix = first->prefix,
                                 .index_path = "",
                                 .shards = arena_copy(&out->arena, &shard, sizeof shard),
                                 .shard_count = 1};
        rc = shard.json && set.shards ? VEC_PUSH(&out->sets, set) : CKPT_ENOMEM;
    }
    buffer_free(&json);
    safetensors_header_free(&header);
    return rc;
}

static int lay_out_sets(struct layout_builder *builder)
{
    struct weights_scan *scan = builder->scan;
    VEC_EACH (file, &scan->pickles)
        TRY(map_put(&builder->sets, file->prefix, strlen(file->prefix), file->set));
    VEC_EACH (file, &scan->pickles) {
        size_t rank = precedence(file->set);
        if (rank == COUNT_OF(standard) || !standard[rank].stem ||
            (file != scan->pickles.items && file[-1].set == file->set))
            continue;
        const char *path =
            arena_format(&scan->layout.arena, "%.*s%s.safetensors", path_folder_size(file->set),
                         file->set, standard[rank].stem);
        if (!path)
            return CKPT_ENOMEM;
        /* Tensors without a set go there anyway, and are cut into shards if they are many. */
        if (strcmp(path, "model.safetensors") != 0)
            TRY(add_layout_set(builder, file, path));
    }
    return CKPT_OK;
}

int pytorch_scan_lay_out(struct weights_scan *scan, const ckpt_piece *pieces, size_t count)
{
    struct layout_builder builder = {scan, pieces, count, {0}};
    int rc = lay_out_sets(&builder);
    map_free(&builder.sets);
    return rc;
}
