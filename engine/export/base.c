/* Opening the chain of bases below a checkpoint, nearest first, until every frozen tensor is
 * found. */
#include "engine/export/base.h"

#include "base/text.h"
#include "engine/formats/cast.h"
#include "engine/load/checkpoint.h"
#include "engine/store/op.h"
#include "engine/tensor/entry.h"
#include "engine/weights/digest.h"

#include <string.h>

#define FILE_BASE_BLOB "chunkpoint/base"

enum {
    FILE_BASE_MAX_BYTES = 1000000
};

/* ---- Opening ---- */

static int check_digest(const char *path, const char *saved, ckpt_op *op)
{
    char now[DIGEST_TEXT_SIZE];
    TRY(digest_weights(now, path, &op_meter(op)->cancel));
    return strcmp(now, saved) == 0
               ? CKPT_OK
               : fail(CKPT_EINVAL, "its weights have changed since the checkpoint was saved");
}

/* Gives the base of this key. If it is new, `*added` is the same, and has yet to be opened. */
static int find_or_add(const struct tensor_source **base, struct tensor_source **added,
                       struct export_bases *bases, const char *key)
{
    *added = NULL;
    if (!key)
        return CKPT_ENOMEM;
    if ((*base = map_get(&bases->by_address, key, strlen(key))))
        return CKPT_OK;
    *base = *added = arena_alloc(&bases->arena, 1, sizeof **added);
    TRY(*added ? VEC_PUSH(&bases->opened, *added) : CKPT_ENOMEM);
    return map_put(&bases->by_address, key, strlen(key), *added);
}

int export_bases_open_weights(const struct tensor_source **base, struct export_bases *bases,
                              const char *address, const char *sha256, ckpt_op *op)
{
    struct tensor_source *added;
    TRY(find_or_add(base, &added, bases,
                    arena_format(&bases->arena, "files %s %s", sha256 ? sha256 : "", address)));
    if (!added)
        return CKPT_OK;
    int rc = ckpt_weights_open(&added->weights, address, NULL);
    if (rc == CKPT_OK)
        rc = sha256 ? check_digest(address, sha256, op) : tensor_source_download(added, op);
    return rc == CKPT_OK ? rc : fail_within(rc, "the base %s", address);
}

int export_bases_read_file(struct file_base *base, struct arena *arena, ckpt_checkpoint *user,
                           ckpt_op *op)
{
    const ckpt_entry *blob = ckpt_checkpoint_find(user, CKPT_BLOB, FILE_BASE_BLOB, CKPT_SHARED);
    *base = (struct file_base){0};
    if (!blob)
        return CKPT_OK;
    char *text;
    TRY(tensor_source_read(&text, arena, user, blob, FILE_BASE_MAX_BYTES, op));
    json_t *note = json_loadb(text, blob->size, 0, NULL);
    const char *path = json_string_value(json_object_get(note, "path"));
    const char *sha256 = json_string_value(json_object_get(note, "sha256"));
    bool is_whole = path && *path == '/' && sha256;
    if (is_whole)
        *base = (struct file_base){arena_strdup(arena, path), arena_strdup(arena, sha256)};
    json_decref(note);
    if (!is_whole)
        return fail_notes("base");
    return base->path && base->sha256 ? CKPT_OK : CKPT_ENOMEM;
}

int export_bases_open(const struct tensor_source **base, struct export_bases *bases,
                      ckpt_checkpoint *user, ckpt_op *op)
{
    const char *address = ckpt_checkpoint_info(user)->base;
    struct file_base files;
    *base = NULL;
    TRY(export_bases_read_file(&files, &bases->arena, user, op));
    if (files.path)
        return export_bases_open_weights(base, bases, files.path, files.sha256, op);
    if (!address)
        return CKPT_OK;
    ckpt_store *store = checkpoint_store(user);
    struct tensor_source *added;
    TRY(find_or_add(base, &added, bases,
                    arena_format(&bases->arena, "%p %s", (void *)store, address)));
    if (!added)
        return CKPT_OK;
    int rc = ckpt_checkpoint_open(&added->checkpoint, store, address);
    return rc == CKPT_OK ? rc : fail_within(rc, "the base %s", address);
}

void export_bases_close(struct export_bases *bases)
{
    VEC_EACH (base, &bases->opened) {
        ckpt_checkpoint_close((*base)->checkpoint);
        ckpt_weights_close((*base)->weights);
    }
    VEC_FREE(&bases->opened);
    map_free(&bases->by_address);
    arena_free(&bases->arena);
}

/* ---- Finding ---- */

static bool names_base(const ckpt_checkpoint *checkpoint)
{
    return ckpt_checkpoint_info(checkpoint)->base ||
           ckpt_checkpoint_find(checkpoint, CKPT_BLOB, FILE_BASE_BLOB, CKPT_SHARED);
}

int export_bases_check(const ckpt_checkpoint *checkpoint)
{
    bool is_partial = names_base(checkpoint);
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        if (text_starts_with(entry->name, NOTES_PREFIX))
            return CKPT_OK;
        is_partial |= strcmp(path_name(entry->name), "adapter_config.json") == 0 ||
                      text_starts_with(entry->name, "base_model.model.");
    }
    return is_partial ? fail(CKPT_EINVAL,
                             "the checkpoint does not say which tensors it leaves to a base, as "
                             "one that was saved from Trainable(model) does: export it without the "
                             "base, or load both into the model and save that")
                      : CKPT_OK;
}

struct base_search {
    struct export_tensors *tensors;
    const struct model_notes *notes;
    struct base_match *matches; /* these two have an item for each frozen tensor */
    bool *wanted;
    struct arena *arena;
};

static size_t count_lacking(const struct frozen_tensor **first, const struct base_search *search)
{
    size_t count = 0;
    VEC_EACH (tensor, search->tensors)
        if (tensor->frozen && !tensor->match && count++ == 0)
            *first = tensor->frozen;
    return count;
}

static int search_base(const struct base_search *search, const struct tensor_source *base,
                       unsigned depth)
{
    size_t count = tensor_source_count(base);
    const ckpt_entry **entries = arena_alloc(search->arena, count, sizeof(void *));
    if (!entries)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++)
        entries[i] = tensor_source_entry(base, i);
    TRY(base_match_all(search->matches, search->notes, search->wanted,
                       &(struct base_contents){entries, count, depth}, search->arena));
    VEC_EACH (tensor, search->tensors) {
        if (!tensor->frozen || tensor->match)
            continue;
        const struct base_match *match =
            &search->matches[tensor->frozen - search->notes->frozen.items];
        if (match->mismatch)
            return fail(CKPT_EINVAL, "%s", match->mismatch);
        tensor->match = match->count ? match : NULL;
        tensor->source = base;
    }
    return CKPT_OK;
}

static int fail_lacking(const struct frozen_tensor *first, size_t count, bool has_base)
{
    const char *why = has_base ? "its base lacks" : "names no base to supply";
    if (has_base && json_is_false(first->base))
        why = "the job quantized or read its base by its own means, so only the job can make";
    return fail(CKPT_ENOTFOUND,
                "the checkpoint holds only what was trained, and %s '%s' (%zu lacking in all). The "
                "format safetensors, without the base, gives what it holds",
                why, first->entry.name, count);
}

int export_bases_fill(struct export_tensors *tensors, const struct export_request *request,
                      struct arena *arena)
{
    const struct model_notes *notes = &request->notes;
    struct base_search search = {
        tensors, notes, arena_alloc(arena, notes->frozen.count, sizeof *search.matches),
        arena_alloc(arena, notes->frozen.count, sizeof *search.wanted), arena};
    if (!search.matches || !search.wanted)
        return CKPT_ENOMEM;
    VEC_EACH (tensor, tensors)
        if (tensor->frozen)
            search.wanted[tensor->frozen - notes->frozen.items] = true;
    const struct frozen_tensor *first = NULL;
    size_t count;
    ckpt_checkpoint *user = request->checkpoint;
    for (unsigned depth = 0; (count = count_lacking(&first, &search)) > 0; depth++) {
        const struct tensor_source *base = depth == 0 ? request->base : NULL;
        if (!base && user && depth < LONGEST_CHAIN && !json_is_false(first->base))
            TRY(export_bases_open(&base, request->bases, user, request->op));
        if (!base)
            return fail_lacking(first, count, names_base(request->checkpoint));
        TRY(search_base(&search, base, depth));
        user = base->checkpoint;
    }
    return CKPT_OK;
}

/* ---- Reading ---- */

int export_tensor_ranges(const struct export_tensor *tensor, const struct tensor_source *own,
                         range_visit_fn visit, void *arg)
{
    uint64_t first = tensor->first, start = 0, end = first + export_tensor_count(tensor);
    if (!tensor->match)
        return visit(arg, &(struct stored_range){own, tensor->entry, first, .count = end - first});
    const char *via = json_string_value(json_object_get(tensor->frozen->base, "via"));
    for (size_t i = 0; i < tensor->match->count; i++) {
        const ckpt_entry *entry = tensor->match->entries[i];
        uint64_t count = entry->size * 8 / ckpt_dtype_bits(entry->dtype);
        uint64_t low = max_u64(start, first), high = min_u64(start + count, end);
        struct stored_range range = {.source = tensor->source,
                                     .entry = entry,
                                     .first = low - start,
                                     .count = high - low,
                                     .start = low - first,
                                     .via = ckpt_dtype_parse(via),
                                     .held = tensor->entry->dtype};
        if (via && !(cast_supports(range.via) && cast_supports(entry->dtype)))
            return fail_notes("dtype");
        if (low < high)
            TRY(visit(arg, &range));
        start += count;
    }
    return CKPT_OK;
}
