/* A delta: how the elements of a chunk differ from those of an earlier version, as integers. It is
 * itself stored as a chunk, whose two byte planes are then the gaps and the differences. See
 * "Deltas" in docs/format.md. */
#ifndef ENGINE_CHUNK_DELTA_H
#define ENGINE_CHUNK_DELTA_H

#include <chunkpoint/backend.h>
#include <stdbool.h>

enum {
    DELTA_EMPTY_BYTES = 2,       /* of one that changes nothing */
    DELTA_SLACK_BYTES = 32 << 10 /* that making one may write past its limit */
};

/* Both have `size` bytes, in elements of `width`: 1, 2, 4 or 8. */
struct delta_versions {
    const uint8_t *before, *after;
    size_t size, width;
};

/* Returns the delta's size, or 0 as soon as it looks like passing `limit`. */
size_t delta_make(uint8_t *delta, size_t limit, struct delta_versions versions);

/* `delta` is untrusted, and these return whether it is well formed. The second undoes the first. */
bool delta_apply(uint8_t *bytes, size_t size, ckpt_bytes delta);
bool delta_revert(uint8_t *bytes, size_t size, ckpt_bytes delta);

#endif
