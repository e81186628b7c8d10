/* Opening the chain of bases below a checkpoint, nearest first, until every frozen tensor is
 * found. */
#include "engine/export/base.h"

#include "base/text.h"
#include "engine/load/checkpoint.h"
#include "engine/store/op.h"
#include "engine/tensor/entry.h"
#include "engine/weights/digest.h"

#include <string.h>

#define FILE_BASE_BLOB "chunkpoint/base"

enum {
    FILE_BASE_MAX_BYTES = 1000000,
    LONGEST_CHAIN = 1000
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

static int open_files(struct tensor_source *base, struct arena *arena, ckpt_checkpoint *user,
                      const ckpt_entry *blob, ckpt_op *op)
{
    char *text;
    TRY(tensor_source_read(&text, arena, user, blob, FILE_BASE_MAX_BYTES, op));
    json_t *note = json_loadb(text, blob->size, 0, NULL);
    const char *path = json_string_value(json_object_get(note, "path"));
    const char *sha256 = json_string_value(json_object_get(note, "sha256"));
    int rc = path && *path == '/' && sha256 ? CKPT_OK : fail_notes("base");
    if (rc == CKPT_OK) {
        rc = ckpt_weights_open(&base->weights, path, NULL);
        if (rc == CKPT_OK)
            rc = check_digest(path, sha256, op);
        if (rc != CKPT_OK)
            error_prefix("the base %s", path);
    }
    json_decref(note);
    return rc;
}

/* Gives NULL if `user` has no base. */
static int open_base(struct tensor_source **out, struct export_bases *bases, ckpt_checkpoint *user,
                     ckpt_op *op)
{
    const char *address = ckpt_checkpoint_info(user)->base;
    const ckpt_entry *blob = ckpt_checkpoint_find(user, CKPT_BLOB, FILE_BASE_BLOB, CKPT_SHARED);
    *out = NULL;
    if ((!address && !blob) || bases->opened.count == LONGEST_CHAIN)
        return CKPT_OK;
    struct tensor_source *base = *out = arena_alloc(&bases->arena, 1, sizeof *base);
    TRY(base ? VEC_PUSH(&bases->opened, base) : CKPT_ENOMEM);
    if (blob)
        return open_files(base, &bases->arena, user, blob, op);
    int rc = ckpt_checkpoint_open(&base->checkpoint, checkpoint_store(user), address);
    return rc == CKPT_OK ? rc : fail_within(rc, "the base %s", address);
}

void export_bases_close(struct export_bases *bases)
{
    VEC_EACH (base, &bases->opened) {
        ckpt_checkpoint_close((*base)->checkpoint);
        ckpt_weights_close((*base)->weights);
    }
    VEC_FREE(&bases->opened);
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

int export_bases_fill(struct export_bases *bases, struct export_tensors *tensors,
                      ckpt_checkpoint *checkpoint, const struct model_notes *notes, ckpt_op *op)
{
    struct base_search search = {
        tensors, notes, arena_alloc(&bases->arena, notes->frozen.count, sizeof *search.matches),
        arena_alloc(&bases->arena, notes->frozen.count, sizeof *search.wanted), &bases->arena};
    if (!search.matches || !search.wanted)
        return CKPT_ENOMEM;
    VEC_EACH (tensor, tensors)
        if (tensor->frozen)
            search.wanted[tensor->frozen - notes->frozen.items] = true;
    const struct frozen_tensor *first = NULL;
    size_t count;
    for (ckpt_checkpoint *user = checkpoint; (count = count_lacking(&first, &search)) > 0;) {
        struct tensor_source *base = NULL;
        if (user && !json_is_false(first->base))
            TRY(open_base(&base, bases, user, op));
        if (!base)
            return fail_lacking(first, count, names_base(checkpoint));
        TRY(search_base(&search, base, (unsigned)bases->opened.count - 1));
        user = base->checkpoint;
    }
    return CKPT_OK;
}
