/* Comparing a checkpoint with an import's pieces. It is a load, whose every chunk is compared with
 * the piece's own bytes. So it also shows that the stored copy can be read. */
#include "engine/import/compare.h"

#include "engine/pipeline/plan.h"
#include "engine/tensor/entry.h"
#include "engine/tensor/view.h"
#include "engine/weights/tensor_source.h"

#include <string.h>

/* The first release saved a hash of samples of the folder under this name. */
#define ORIGIN_BLOB "chunkpoint/origin"

static int compare_bytes(void *arg, uint64_t offset, void *stored, size_t size)
{
    void *given = mem_resize(NULL, size + 1);
    int rc = given ? view_read(arg, offset, given, size) : CKPT_ENOMEM;
    if (rc == CKPT_OK && memcmp(given, stored, size) != 0)
        rc = fail(CKPT_EEXISTS, "its bytes differ");
    mem_free(given);
    return rc;
}

static bool has_same_type(const ckpt_entry *entry, const ckpt_piece *piece)
{
    return entry->kind == CKPT_TENSOR
               ? entry->dtype == piece->dtype && entry_same_shape(entry, piece->ndim, piece->shape)
               : entry->size == piece->size;
}

static int add_piece(struct comparison *comparison, const ckpt_piece *piece)
{
    ckpt_entry key = {.name = piece->name, .kind = piece->kind, .rank = CKPT_SHARED};
    const ckpt_entry *entry =
        ckpt_checkpoint_find(comparison->stored, key.kind, key.name, key.rank);
    if (!entry)
        return fail(CKPT_EEXISTS, "the store lacks %s", entry_label(&key).text);
    if (!has_same_type(entry, piece))
        return fail(CKPT_EEXISTS, "%s has another size or type", entry_label(entry).text);
    struct view *view = arena_alloc(&comparison->arena, 1, sizeof *view);
    if (!view)
        return CKPT_ENOMEM;
    TRY(view_of_piece(view, entry, &(struct region){.size = entry->size}, piece,
                      &comparison->arena));
    ckpt_piece load = tensor_source_piece(entry);
    load.stream = compare_bytes;
    load.stream_arg = view;
    TRY(map_mark(&comparison->matched, &(uintptr_t){(uintptr_t)entry}, sizeof(uintptr_t)));
    return VEC_PUSH(&comparison->loads, load);
}

int comparison_add(struct comparison *comparison, const ckpt_piece *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        ckpt_piece piece;
        TRY(piece_read(&piece, pieces, i));
        TRY(add_piece(comparison, &piece));
    }
    return CKPT_OK;
}

int comparison_finish(struct comparison *comparison, ckpt_op *op)
{
    const ckpt_entry *origin =
        ckpt_checkpoint_find(comparison->stored, CKPT_BLOB, ORIGIN_BLOB, CKPT_SHARED);
    for (size_t i = 0; i < ckpt_checkpoint_count(comparison->stored); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(comparison->stored, i);
        if (entry != origin &&
            !map_get(&comparison->matched, &(uintptr_t){(uintptr_t)entry}, sizeof(uintptr_t)))
            return fail(CKPT_EEXISTS, "the folder lacks %s", entry_label(entry).text);
    }
    return tensor_source_load(&(struct tensor_source){.checkpoint = comparison->stored},
                              comparison->loads.items, comparison->loads.count, op);
}

void comparison_free(struct comparison *comparison)
{
    VEC_FREE(&comparison->loads);
    map_free(&comparison->matched);
    arena_free(&comparison->arena);
}
