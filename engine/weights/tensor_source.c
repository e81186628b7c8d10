/* Reading tensors through one interface, from a checkpoint or from safetensors files. */
#include "engine/weights/tensor_source.h"

#include "engine/load/load.h"
#include "engine/store/op.h"
#include "engine/tensor/entry.h"
#include "engine/weights/weights.h"

#include <inttypes.h>

enum {
    CANCEL_POLL_MS = 50
};

size_t tensor_source_count(const struct tensor_source *source)
{
    return source->weights ? ckpt_weights_count(source->weights)
                           : ckpt_checkpoint_count(source->checkpoint);
}

const ckpt_entry *tensor_source_entry(const struct tensor_source *source, size_t index)
{
    return source->weights ? ckpt_weights_entry(source->weights, index)
                           : ckpt_checkpoint_entry(source->checkpoint, index);
}

const ckpt_entry *tensor_source_find(const struct tensor_source *source, const char *name)
{
    return source->weights
               ? ckpt_weights_find(source->weights, name)
               : ckpt_checkpoint_find(source->checkpoint, CKPT_TENSOR, name, CKPT_SHARED);
}

ckpt_piece tensor_source_piece(const ckpt_entry *entry)
{
    ckpt_piece piece = CKPT_PIECE_INIT;
    piece.name = entry->name;
    piece.kind = entry->kind;
    piece.flags = entry->rank == CKPT_SHARED ? 0 : CKPT_PIECE_PER_RANK;
    piece.rank = entry->rank == CKPT_SHARED ? 0 : (uint32_t)entry->rank;
    piece.ndim = entry->ndim;
    piece.shape = entry->shape;
    return piece;
}

static int load_weights(ckpt_weights *weights, const ckpt_piece *pieces, size_t count, ckpt_op *op)
{
    ckpt_op *inner;
    TRY(ckpt_weights_load(&inner, weights, pieces, count));
    int rc;
    while ((rc = ckpt_op_wait(inner, CANCEL_POLL_MS)) == CKPT_EPENDING)
        if (op_meter(op)->cancel)
            ckpt_op_cancel(inner);
    op_meter(op)->total_bytes += op_meter(inner)->total_bytes;
    op_meter(op)->done_bytes += op_meter(inner)->done_bytes;
    ckpt_op_close(inner);
    return rc;
}

int tensor_source_load(const struct tensor_source *source, const ckpt_piece *pieces, size_t count,
                       ckpt_op *op)
{
    if (source->weights)
        return load_weights(source->weights, pieces, count, op);
    ckpt_load *load;
    TRY(ckpt_load_begin(&load, source->checkpoint));
    int rc = ckpt_load_add(load, pieces, count);
    if (rc == CKPT_OK)
        return load_run_inline(load, op);
    ckpt_load_discard(load);
    return rc;
}

int tensor_source_download(const struct tensor_source *source, ckpt_op *op)
{
    struct meter *meter = op_meter(op);
    return source_download(
        source->weights->shards.items, source->weights->shards.count,
        &(struct source_meter){&meter->done_bytes, &meter->total_bytes, &meter->cancel});
}

int tensor_source_read(char **text, struct arena *arena, ckpt_checkpoint *checkpoint,
                       const ckpt_entry *entry, uint64_t most_bytes, ckpt_op *op)
{
    if (entry->size > most_bytes)
        return fail(CKPT_ELIMIT, "%s is past the limit of %" PRIu64 " MB", entry_label(entry).text,
                    most_bytes / 1000000);
    ckpt_piece piece = tensor_source_piece(entry);
    piece.data = *text = arena_alloc(arena, entry->size + 1, 1);
    if (!piece.data)
        return CKPT_ENOMEM;
    return tensor_source_load(&(struct tensor_source){.checkpoint = checkpoint}, &piece, 1, op);
}

int tensor_source_read_layout(struct layout *imported, struct arena *arena,
                              ckpt_checkpoint *checkpoint, ckpt_op *op)
{
    const ckpt_entry *entry = ckpt_checkpoint_find(checkpoint, CKPT_BLOB, LAYOUT_BLOB, CKPT_SHARED);
    if (!entry)
        return CKPT_OK;
    char *bytes;
    TRY(tensor_source_read(&bytes, arena, checkpoint, entry, LAYOUT_MAX_BYTES, op));
    int rc = layout_decode(imported, bytes, entry->size);
    return rc == CKPT_OK ? rc : fail_within(rc, "blob '" LAYOUT_BLOB "'");
}
