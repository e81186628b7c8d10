/* The files of an export. A file whose tensors all come back unchanged gets its imported header,
 * and so its imported bytes; any other gets a new one. Each index is placed after its shards. */
#include "engine/export/plan.h"

#include "base/text.h"
#include "engine/export/average.h"
#include "engine/export/file_endings.h"
#include "engine/export/nans.h"
#include "engine/export/side_files.h"
#include "engine/formats/shard_index.h"
#include "engine/load/checkpoint.h"
#include "engine/store/warnings.h"

#include <string.h>

#define DEFAULT_SHARD_BYTES UINT64_C(5000000000)

/* Neighbours in an export_tensors. */
struct span {
    struct export_tensor *items;
    size_t count;
};

/* One safetensors file to be written. */
struct output {
    const char *path;
    struct span tensors;
    const struct layout_shard *original; /* the imported file that it may turn out to equal */
};

struct output_list {
    VEC_MEMBERS(struct output);
};

static ckpt_store *store_of(const struct export_plan *plan)
{
    return checkpoint_store(plan->request->checkpoint);
}

static int add_file(struct export_plan *plan, const char *path, uint64_t size)
{
    if (!path)
        return CKPT_ENOMEM;
    if (path_is_safetensors_or_index(path)) {
        const char *stem = path_stem(&plan->arena, path);
        TRY(stem ? map_mark(&plan->stems, stem, strlen(stem)) : CKPT_ENOMEM);
    }
    return VEC_PUSH(&plan->files, (struct destination_file){.path = path, .size = size});
}

/* These two add to the file that comes next. */
static int add_text(struct export_plan *plan, const char *text, size_t size, bool is_header)
{
    struct export_text added = {plan->files.count, text, size, is_header};
    return text ? VEC_PUSH(&plan->texts, added) : CKPT_ENOMEM;
}

static int add_part(struct export_plan *plan, struct export_part part)
{
    part.file = plan->files.count;
    return VEC_PUSH(&plan->parts, part);
}

/* ---- One safetensors file ---- */

static bool is_unchanged(const struct output *file)
{
    if (!file->original || file->tensors.count != file->original->header.tensors.count)
        return false;
    for (size_t i = 0; i < file->tensors.count; i++) {
        const struct header_tensor *tensor = &file->tensors.items[i].written;
        const struct header_tensor *then = &file->original->header.tensors.items[i];
        if (file->tensors.items[i].shard != file->original ||
            strcmp(tensor->name, then->name) != 0 || tensor->dtype != then->dtype ||
            tensor->ndim != then->ndim ||
            (tensor->ndim &&
             memcmp(tensor->shape, then->shape, tensor->ndim * sizeof *tensor->shape) != 0))
            return false;
    }
    return true;
}

static int merge_notes(struct safetensors_header *header, struct map *known,
                       const struct export_plan *plan, const struct layout_shard *shard)
{
    VEC_EACH (note, &shard->header.notes) {
        const struct header_note *first = map_get(known, note->key, strlen(note->key));
        if (!first) {
            TRY(map_put(known, note->key, strlen(note->key), note));
            TRY(VEC_PUSH(&header->notes, *note));
        } else if (first->quoted_size != note->quoted_size ||
                   memcmp(first->quoted, note->quoted, note->quoted_size) != 0) {
            store_warn(store_of(plan),
                       "left out the metadata '%s' of %s: an earlier file's differs", note->key,
                       shard->path);
        }
    }
    return CKPT_OK;
}

static int gather_notes(struct safetensors_header *header, const struct export_plan *plan,
                        struct span tensors)
{
    struct map known = {0};
    const struct layout_shard *last = NULL;
    int rc = CKPT_OK;
    for (size_t i = 0; i < tensors.count && rc == CKPT_OK; i++) {
        const struct layout_shard *shard = tensors.items[i].shard;
        if (shard && shard != last)
            rc = merge_notes(header, &known, plan, last = shard);
    }
    map_free(&known);
    /* Many releases of transformers refuse a file without this. */
    if (rc == CKPT_OK && !last)
        rc = VEC_PUSH(&header->notes, (struct header_note){"format", "\"pt\"", strlen("\"pt\"")});
    return rc;
}

/* Wider dtypes go first, so that every tensor is aligned for a reader that maps the file. */
static int place_tensors(struct safetensors_header *header, struct span tensors)
{
    for (unsigned width = 16; width > 0; width /= 2) {
        for (size_t i = 0; i < tensors.count; i++) {
            struct header_tensor *tensor = &tensors.items[i].written;
            if (round_up(ckpt_dtype_bits(tensor->dtype), 8) / 8 != width)
                continue;
            tensor->offset = header->data_size;
            header->data_size += tensor->size;
            TRY(VEC_PUSH(&header->tensors, *tensor));
        }
    }
    return CKPT_OK;
}

static int add_new_header(struct export_plan *plan, struct span tensors)
{
    struct safetensors_header header = {0};
    struct buffer json = {0};
    int rc = gather_notes(&header, plan, tensors);
    if (rc == CKPT_OK)
        rc = place_tensors(&header, tensors);
    if (rc == CKPT_OK)
        rc = safetensors_encode(&json, &header);
    if (rc == CKPT_OK)
        rc = add_text(plan, arena_copy(&plan->arena, json.data, json.size), json.size, true);
    buffer_free(&json);
    safetensors_header_free(&header);
    return rc;
}

static uint64_t data_size(struct span tensors)
{
    uint64_t size = 0;
    for (size_t i = 0; i < tensors.count; i++)
        size += tensors.items[i].written.size;
    return size;
}

/* Where a tensor is written. */
struct place {
    struct export_plan *plan;
    ckpt_dtype dtype;
    uint64_t offset;
};

static int add_range(void *arg, const struct stored_range *range)
{
    const struct place *place = arg;
    return add_part(place->plan, (struct export_part){
                                     .entry = range->entry,
                                     .source = range->source,
                                     .first = range->first,
                                     .count = range->count,
                                     .dtype = place->dtype,
                                     .via = range->via,
                                     .held = range->held,
                                     .offset = place->offset +
                                               range->start * ckpt_dtype_bits(place->dtype) / 8});
}

static int add_safetensors(struct export_plan *plan, const struct output *file)
{
    if (is_unchanged(file))
        TRY(add_text(plan, file->original->json, file->original->json_size, true));
    else
        TRY(add_new_header(plan, file->tensors));
    uint64_t start = SAFETENSORS_LENGTH_BYTES + plan->texts.items[plan->texts.count - 1].size;
    for (size_t i = 0; i < file->tensors.count; i++) {
        const struct export_tensor *tensor = &file->tensors.items[i];
        struct place place = {plan, tensor->written.dtype, start + tensor->written.offset};
        struct export_part whole = {.entry = tensor->entry,
                                    .blend = tensor->blend,
                                    .count = export_tensor_count(tensor),
                                    .dtype = place.dtype,
                                    .offset = place.offset};
        TRY(tensor->blend ? add_part(plan, whole)
                          : export_tensor_ranges(tensor, plan->request->own, add_range, &place));
    }
    return add_file(plan, file->path, start + data_size(file->tensors));
}

/* ---- One weight set ---- */

static int encode_index(struct buffer *json, struct shard_index_rows *rows, const char *path,
                        const struct output_list *shards)
{
    uint64_t total = 0;
    VEC_EACH (shard, shards) {
        const char *name = shard->path + path_folder_size(path);
        if (!text_is_utf8(name))
            return fail(CKPT_EINVAL, "an index cannot name '%s', which is not UTF-8", name);
        total += data_size(shard->tensors);
        for (size_t i = 0; i < shard->tensors.count; i++)
            TRY(VEC_PUSH(rows,
                         (struct shard_index_row){shard->tensors.items[i].written.name, name}));
    }
    return shard_index_encode(json, rows, total);
}

static int add_new_index(struct export_plan *plan, const char *path,
                         const struct output_list *shards)
{
    struct shard_index_rows rows = {0};
    struct buffer json = {0};
    int rc = path ? encode_index(&json, &rows, path, shards) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        rc = add_text(plan, arena_copy(&plan->arena, json.data, json.size), json.size, false);
    if (rc == CKPT_OK)
        rc = add_file(plan, path, json.size);
    buffer_free(&json);
    VEC_FREE(&rows);
    return rc;
}

/* Takes the leading tensors that came from `set` and, unless it is NULL, from `shard`. */
static struct span take_leading(struct span *rest, const struct weight_set *set,
                                const struct layout_shard *shard)
{
    struct span span = {rest->items, 0};
    while (span.count < rest->count && rest->items[span.count].set == set &&
           (!shard || rest->items[span.count].shard == shard))
        span.count++;
    if (span.count > 0)
        *rest = (struct span){rest->items + span.count, rest->count - span.count};
    return span;
}

/* Leaves the list empty if a shard would be: its siblings' numbers would then mislead. */
static int cut_as_imported(struct output_list *shards, const struct weight_set *set,
                           struct span tensors)
{
    for (size_t i = 0; i < set->shard_count; i++) {
        const struct layout_shard *shard = &set->shards[i];
        struct output file = {shard->path, take_leading(&tensors, set, shard), shard};
        if (file.tensors.count == 0 && shard->header.tensors.count > 0) {
            shards->count = 0;
            break;
        }
        TRY(VEC_PUSH(shards, file));
    }
    return CKPT_OK;
}

static int add_imported_shards(struct export_plan *plan, const struct weight_set *set,
                               struct output_list *shards)
{
    bool unchanged = true;
    VEC_EACH (shard, shards) {
        unchanged &= is_unchanged(shard);
        if (plan->request->layout.lone_file) {
            const char *stem = export_stem(plan->request, set, &plan->arena);
            shard->path = stem ? path_of_shard(&plan->arena, stem, 1, 1) : NULL;
        }
        TRY(add_safetensors(plan, shard));
    }
    if (!*set->index_path)
        return CKPT_OK;
    if (!unchanged)
        return add_new_index(plan, set->index_path, shards);
    TRY(add_text(plan, set->index, set->index_size, false));
    return add_file(plan, set->index_path, set->index_size);
}

/* A tensor above the limit gets a shard of its own. A shard also ends when its header is full. */
static int cut_by_size(struct output_list *shards, struct span tensors, uint64_t limit)
{
    uint64_t filled = 0;
    struct header_counts listed = {0};
    for (size_t i = 0; i < tensors.count; i++) {
        struct export_tensor *next = &tensors.items[i];
        uint64_t size = next->written.size;
        if (i == 0 || !header_counts_add(&listed, &next->written) ||
            (filled > 0 && size > 0 && filled + size > limit)) {
            TRY(VEC_PUSH(shards, (struct output){.tensors = {next, 0}, .original = next->shard}));
            filled = 0;
            listed = (struct header_counts){0};
            header_counts_add(&listed, &next->written);
        }
        shards->items[shards->count - 1].tensors.count++;
        filled += size;
    }
    return CKPT_OK;
}

static int add_new_shards(struct export_plan *plan, const char *stem, struct span tensors,
                          struct output_list *shards)
{
    uint64_t limit = plan->request->options->max_shard_bytes;
    if (!stem)
        return CKPT_ENOMEM;
    if (plan->request->view.is_adapter &&
        strcmp(stem, DEFAULT_STEM) != 0) /* PEFT reads no shards */
        TRY(VEC_PUSH(shards, (struct output){.tensors = tensors}));
    else
        TRY(cut_by_size(shards, tensors, limit ? limit : DEFAULT_SHARD_BYTES));
    for (size_t i = 0; i < shards->count; i++) {
        shards->items[i].path = path_of_shard(&plan->arena, stem, i + 1, shards->count);
        TRY(add_safetensors(plan, &shards->items[i]));
    }
    return shards->count > 1 ? add_new_index(plan, path_of_index(&plan->arena, stem), shards)
                             : CKPT_OK;
}

static int add_set(struct export_plan *plan, const struct weight_set *set, struct span tensors)
{
    struct output_list shards = {0};
    int rc = CKPT_OK;
    if (tensors.count == 0 && plan->request->options->only_count > 0)
        return CKPT_OK;
    if (set && (!plan->request->options->max_shard_bytes || tensors.count == 0))
        rc = cut_as_imported(&shards, set, tensors);
    if (rc == CKPT_OK)
        rc = shards.count > 0 ? add_imported_shards(plan, set, &shards)
                              : add_new_shards(plan, export_stem(plan->request, set, &plan->arena),
                                               tensors, &shards);
    VEC_FREE(&shards);
    return rc;
}

static int add_model(struct export_plan *plan, struct span tensors)
{
    for (size_t first = 0, end = 0; first < tensors.count; first = end) {
        const char *stem = tensors.items[first].stem;
        while (end < tensors.count && tensors.items[end].stem == stem)
            end++;
        struct output_list shards = {0};
        int rc =
            add_new_shards(plan, stem, (struct span){tensors.items + first, end - first}, &shards);
        VEC_FREE(&shards);
        TRY(rc);
    }
    return CKPT_OK;
}

/* ---- The whole export ---- */

typedef bool (*entry_filter)(const struct export_request *request, const ckpt_entry *entry);

static bool is_shared_file(const struct export_request *request, const ckpt_entry *entry)
{
    (void)request;
    return entry->kind == CKPT_FILE && entry->rank == CKPT_SHARED;
}

/* Blobs named like the layout are the library's own notes, which nobody would miss. */
static bool has_no_format(const struct export_request *request, const ckpt_entry *entry)
{
    if (entry->kind == CKPT_BLOB && text_starts_with(entry->name, "chunkpoint/"))
        return false;
    return (entry->kind == CKPT_BLOB || entry->rank != CKPT_SHARED) &&
           export_is_wanted(request->options, entry->name) &&
           (!request->view.node || text_starts_with(entry->name, request->view.prefix));
}

static size_t find_entries(const ckpt_entry **first, const struct export_plan *plan,
                           entry_filter matches)
{
    size_t count = 0;
    for (size_t i = 0; i < ckpt_checkpoint_count(plan->request->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(plan->request->checkpoint, i);
        if (matches(plan->request, entry) && count++ == 0)
            *first = entry;
    }
    return count;
}

static void warn_left_out(const struct export_plan *plan, entry_filter matches, const char *why)
{
    const ckpt_entry *first = NULL;
    size_t count = find_entries(&first, plan, matches);
    if (count == 1)
        store_warn(store_of(plan), "left out '%s': %s", first->name, why);
    else if (count > 1)
        store_warn(store_of(plan), "left out '%s' and %zu more: %s", first->name, count - 1, why);
}

static int add_stored_file(struct export_plan *plan, const ckpt_entry *entry, const char *path)
{
    TRY(add_part(plan, (struct export_part){.entry = entry,
                                            .source = plan->request->own,
                                            .count = entry->size,
                                            .dtype = entry->dtype}));
    return add_file(plan, path, entry->size);
}

static int mark_executables(struct export_plan *plan)
{
    struct map paths = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < plan->request->layout.executables.count && rc == CKPT_OK; i++) {
        const char *path = plan->request->layout.executables.items[i];
        rc = map_mark(&paths, path, strlen(path));
    }
    VEC_EACH (file, &plan->files)
        file->executable = map_get(&paths, file->path, strlen(file->path)) != NULL;
    map_free(&paths);
    return rc;
}

/* An index that an import kept as a file has lost its shards. It must not stand for new ones. */
static int is_outdated_index(bool *is_outdated, struct export_plan *plan, const char *path)
{
    *is_outdated = false;
    if (!plan->request->options->max_shard_bytes || !path_is_index(path))
        return CKPT_OK;
    const char *stem = path_stem(&plan->arena, path);
    VEC_EACH (set, &plan->request->layout.sets) {
        const char *other = path_stem(&plan->arena, weight_set_path(set));
        if (!stem || !other)
            return CKPT_ENOMEM;
        *is_outdated |= strcmp(stem, other) == 0;
    }
    return CKPT_OK;
}

static int add_side_file(struct export_plan *plan, const struct side_file *file)
{
    bool is_outdated;
    TRY(is_outdated_index(&is_outdated, plan, file->path));
    if (is_outdated)
        return CKPT_OK;
    if (file->entry)
        return add_stored_file(plan, file->entry, file->path);
    TRY(add_text(plan, file->text, file->size, false));
    return add_file(plan, file->path, file->size);
}

static int plan_folder(struct export_plan *plan, struct span tensors)
{
    TRY(file_endings_check(plan->request->destination, CKPT_FORMAT_SAFETENSORS));
    struct side_files others = {0};
    int rc = side_files_list(&others, plan->request, tensors.items, tensors.count, &plan->arena);
    for (size_t i = 0; i < others.count && rc == CKPT_OK; i++)
        rc = add_side_file(plan, &others.items[i]);
    VEC_FREE(&others);
    TRY(rc);
    if (plan->request->view.node)
        return add_model(plan, tensors);
    VEC_EACH (set, &plan->request->layout.sets)
        TRY(add_set(plan, set, take_leading(&tensors, set, NULL)));
    TRY(add_set(plan, NULL, tensors));
    if (plan->files.count == 0)
        return fail(CKPT_EINVAL,
                    "nothing to export: the checkpoint has no shared tensors or files");
    VEC_EACH (path, &plan->request->layout.empty_folders)
        TRY(VEC_PUSH(&plan->files, (struct destination_file){.path = *path, .is_folder = true}));
    return mark_executables(plan);
}

static int plan_one_safetensors(struct export_plan *plan, struct span tensors)
{
    const struct layout *imported = &plan->request->layout;
    if (plan->request->options->max_shard_bytes)
        return fail(CKPT_EINVAL, "%s is one file: export to a folder to get shards",
                    plan->request->destination);
    if (tensors.count == 0 && imported->sets.count == 0)
        return fail(CKPT_EINVAL, "the checkpoint has no tensors for %s: export it to a folder",
                    plan->request->destination);
    const struct layout_shard *original =
        tensors.count > 0 ? tensors.items[0].shard : imported->sets.items[0].shards;
    TRY(add_safetensors(plan, &(struct output){"", tensors, original}));
    warn_left_out(plan, is_shared_file, "export to a folder to get the checkpoint's files");
    return CKPT_OK;
}

/* The one unparsed file that was imported, if the destination is named like it. */
static const ckpt_entry *find_lone_file(const struct export_plan *plan)
{
    const ckpt_entry *file = NULL;
    if (!plan->request->layout.lone_file || find_entries(&file, plan, is_shared_file) != 1 ||
        destination_is_folder(plan->request->destination))
        return NULL;
    const char *ending = path_ending(file->name);
    bool alike = *ending ? path_has_ending(plan->request->destination, ending)
                         : strcmp(path_name(plan->request->destination), file->name) == 0;
    return alike ? file : NULL;
}

static int plan_files(struct export_plan *plan, struct span tensors)
{
    const ckpt_entry *lone = tensors.count == 0 ? find_lone_file(plan) : NULL;
    if (!lone)
        return plan->request->is_one_file ? plan_one_safetensors(plan, tensors)
                                          : plan_folder(plan, tensors);
    TRY(add_stored_file(plan, lone, ""));
    plan->files.items[0].executable = plan->request->layout.executables.count > 0;
    return CKPT_OK;
}

int export_plan_make(struct export_plan *plan)
{
    const struct export_request *request = plan->request;
    struct export_tensors tensors = {0};
    int rc = export_select(&tensors, request, &plan->arena);
    if (rc == CKPT_OK)
        rc = export_bases_fill(&tensors, request, &plan->arena);
    if (rc == CKPT_OK)
        rc = average_plan(&tensors, request, &plan->arena);
    if (rc == CKPT_OK)
        rc = plan_files(plan, (struct span){tensors.items, tensors.count});
    if (rc == CKPT_OK)
        rc = base_files_find(&plan->base_files, request);
    if (rc == CKPT_OK)
        export_warn_of_nan(&tensors, request);
    VEC_FREE(&tensors);
    if (rc == CKPT_OK)
        warn_left_out(plan, has_no_format, "blobs and per-rank entries are not exported");
    return rc;
}

void export_plan_free(struct export_plan *plan)
{
    VEC_FREE(&plan->files);
    VEC_FREE(&plan->parts);
    VEC_FREE(&plan->texts);
    map_free(&plan->stems);
    base_files_free(&plan->base_files);
    arena_free(&plan->arena);
}
