/* Loading stored entries as a step of a longer operation. */
#include "engine/inspect/streaming.h"

#include "base/table.h"

ckpt_piece piece_for_entry(const ckpt_entry *entry)
{
    ckpt_piece piece = CKPT_PIECE_INIT;
    piece.name = entry->name;
    piece.ndim = entry->ndim;
    piece.shape = entry->shape;
    piece.size = entry->ndim == 0 ? entry->size : 0;
    piece.flags = entry->rank == CKPT_SHARED ? 0 : CKPT_PIECE_PER_RANK;
    piece.rank = entry->rank == CKPT_SHARED ? 0 : (uint32_t)entry->rank;
    return piece;
}

int stream_pieces(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count,
                  struct meter *meter)
{
    ckpt_load *load;
    TRY(ckpt_load_begin(&load, checkpoint));
    int rc = ckpt_load_add(load, pieces, count);
    VEC_EACH (target, &load->targets)
        meter->total_bytes -= target->region.size;
    if (rc == CKPT_OK)
        rc = load_fill(load, meter);
    ckpt_load_discard(load);
    return rc;
}

void table_add_entry(ckpt_table *table, const ckpt_entry *entry)
{
    table_add_text(table, entry->name);
    table_add_text(table, kind_name(entry->kind));
    if (entry->rank == CKPT_SHARED)
        table_add_null(table);
    else
        table_add_integer(table, entry->rank);
}
