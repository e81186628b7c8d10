/* A comparison is a load, whose every chunk is held against the piece's own bytes. So it also shows
 * that the stored copy can be read. */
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

static int add_piece(struct comparison *self, const ckpt_piece *piece)
{
    ckpt_entry key = {.name = piece->name, .kind = piece->kind, .rank = CKPT_SHARED};
    const ckpt_entry *entry = ckpt_checkpoint_find(self->stored, key.kind, key.name, key.rank);
    if (!entry)
        return fail(CKPT_EEXISTS, "the store lacks %s", entry_label(&key).text);
    if (!has_same_type(entry, piece))
        return fail(CKPT_EEXISTS, "%s has another size or type", entry_label(entry).text);
    struct view *given = arena_alloc(&self->memory, 1, sizeof *given);
    if (!given)
        return CKPT_ENOMEM;
    TRY(view_of_piece(given, entry, &(struct region){.size = entry->size}, piece, &self->memory));
    ckpt_piece load = tensor_source_piece(entry);
    load.stream = compare_bytes;
    load.stream_arg = given;
    TRY(map_mark(&self->matched, &(uintptr_t){(uintptr_t)entry}, sizeof(uintptr_t)));
    return VEC_PUSH(&self->loads, load);
}

int comparison_add(struct comparison *self, const ckpt_piece *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        ckpt_piece piece;
        TRY(piece_read(&piece, pieces, i));
        TRY(add_piece(self, &piece));
    }
    return CKPT_OK;
}

int comparison_finish(struct comparison *self, ckpt_op *op)
{
    const ckpt_entry *origin =
        ckpt_checkpoint_find(self->stored, CKPT_BLOB, ORIGIN_BLOB, CKPT_SHARED);
    for (size_t i = 0; i < ckpt_checkpoint_count(self->stored); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(self->stored, i);
        if (entry != origin &&
            !map_get(&self->matched, &(uintptr_t){(uintptr_t)entry}, sizeof(uintptr_t)))
            return fail(CKPT_EEXISTS, "the folder lacks %s", entry_label(entry).text);
    }
    return tensor_source_load(&(struct tensor_source){.checkpoint = self->stored},
                              self->loads.items, self->loads.count, op);
}

void comparison_free(struct comparison *self)
{
    VEC_FREE(&self->loads);
    map_free(&self->matched);
    arena_free(&self->memory);
}
