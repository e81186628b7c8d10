/* An entry: the name, dtype and shape of one tensor, blob or file. */
#ifndef ENGINE_TENSOR_ENTRY_H
#define ENGINE_TENSOR_ENTRY_H

#include "engine/object/ids.h"

/* Checks the name, dtype and shape against the limits, and sets `size`. */
int entry_validate(ckpt_entry *entry);

/* Moves the name and shape into `arena`. */
int entry_keep(ckpt_entry *entry, struct arena *arena);

/* By kind, name and rank. Also orders anything that starts with a ckpt_entry. */
int entry_compare(const void *a, const void *b);
bool entry_same_shape(const ckpt_entry *entry, uint32_t ndim, const int64_t *shape);
bool entry_same_type(const ckpt_entry *a, const ckpt_entry *b);

/* For what two ranks say under one name. */
int entry_require_same_type(const ckpt_entry *a, uint32_t a_rank, const ckpt_entry *b,
                            uint32_t b_rank);
int entry_fail_differing(const char *name, uint32_t a_rank, uint32_t b_rank);

void entry_encode(struct buffer *out, const ckpt_entry *entry);
void entry_decode(struct cursor *in, ckpt_entry *entry, struct arena *arena);

/* Words for messages, cut short if need be. */
struct message_text {
    char text[320];
};

const char *kind_name(ckpt_kind kind);
struct message_text entry_label(const ckpt_entry *entry);             /* tensor "a.b" */
struct message_text shape_label(uint32_t ndim, const int64_t *shape); /* [2, 3] */

/* Blobs whose names start so describe the checkpoint, and are no part of the user's state. */
#define DESCRIPTION_PREFIX "chunkpoint/"

bool entry_is_description(const ckpt_entry *entry);

#endif
