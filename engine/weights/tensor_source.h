/* What an export reads from: its checkpoint, or the base of one that holds only what was trained.
 */
#ifndef ENGINE_WEIGHTS_TENSOR_SOURCE_H
#define ENGINE_WEIGHTS_TENSOR_SOURCE_H

#include "engine/formats/layout.h"
#include "engine/store/op.h"

/* One of the two is set. */
struct tensor_source {
    ckpt_checkpoint *checkpoint;
    ckpt_weights *weights;
};

size_t tensor_source_count(const struct tensor_source *source);
const ckpt_entry *tensor_source_entry(const struct tensor_source *source, size_t index);

/* A shared tensor, or NULL. */
const ckpt_entry *tensor_source_find(const struct tensor_source *source, const char *name);

/* A piece for all of an entry, without its memory. */
ckpt_piece tensor_source_piece(const ckpt_entry *entry);

/* Fills the pieces as a stage of `op`. */
int tensor_source_load(const struct tensor_source *source, const ckpt_piece *pieces, size_t count,
                       ckpt_op *op);

/* Brings a Hub model's files into the cache, where they are checked, for loads of parts of them. */
int tensor_source_download(const struct tensor_source *source, ckpt_op *op);

/* Reads a blob or file into `arena`, with a terminator after it. */
int tensor_source_read(char **text, struct arena *arena, ckpt_checkpoint *checkpoint,
                       const ckpt_entry *entry, uint64_t most_bytes, ckpt_op *op);

/* Leaves it empty unless the checkpoint was imported. It points into `arena`. */
int tensor_source_read_layout(struct layout *imported, struct arena *arena,
                              ckpt_checkpoint *checkpoint, ckpt_op *op);

#endif
