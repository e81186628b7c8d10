/* What the operations that read values through a callback share. */
#ifndef ENGINE_INSPECT_STREAMING_H
#define ENGINE_INSPECT_STREAMING_H

#include "engine/load/internal.h"

/* A piece for all of a stored entry, still without a destination. */
ckpt_piece piece_for_entry(const ckpt_entry *entry);

/* Loads on this thread and its workers, under the caller's meter, whose total it leaves alone. */
int stream_pieces(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count,
                  struct meter *meter);

/* Adds the cells name, kind and rank. */
void table_add_entry(ckpt_table *table, const ckpt_entry *entry);

#endif
