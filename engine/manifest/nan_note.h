/* What a save notes of the tensors that hold NaN. The root marks all of them, and the log has this.
 */
#ifndef ENGINE_MANIFEST_NAN_NOTE_H
#define ENGINE_MANIFEST_NAN_NOTE_H

#include "base/buffer.h"

#include <chunkpoint/chunkpoint.h>

/* Zero is a checkpoint that was not looked at, as in format 1. */
struct nan_note {
    bool is_known;
    uint64_t count;
    const char **names; /* the first few, in order, and each once */
    size_t name_count;
};

/* It counts one tensor more, and keeps the name, not a copy, if that is among the first. */
int nan_note_add(struct nan_note *note, const char *name, struct arena *arena);

/* For the shares of one checkpoint, which may each have a part of one tensor. Names are copied. */
int nan_note_merge(struct nan_note *into, const struct nan_note *share, struct arena *arena);

void nan_note_encode(struct buffer *out, const struct nan_note *note);
struct nan_note nan_note_decode(struct cursor *in, struct arena *arena);

#endif
