/* Reading objects ahead of a reader that takes them in order, a chunk at a time.
 *
 * Small reads are merged into blocks, and several blocks are in flight, so the reader does not wait
 * for a round trip each time. A block is freed once each of its bytes has been read. */
#ifndef ENGINE_FILES_READ_AHEAD_H
#define ENGINE_FILES_READ_AHEAD_H

#include "engine/files/objects.h"

enum {
    READ_AHEAD_BLOCK_BYTES = 8 << 20
};

struct read_ahead;
struct read_ahead_span;

int read_ahead_new(struct read_ahead **out, struct storage *storage);
void read_ahead_free(struct read_ahead *read_ahead);

/* Queues an object from `offset` on. All must be added before the first read. `key` is borrowed. */
int read_ahead_add(struct read_ahead_span **out, struct read_ahead *read_ahead, const char *key,
                   uint64_t size, uint64_t offset);

/* From any thread. Bytes that were not queued, or were read before, are fetched on the spot. */
int read_ahead_read(struct read_ahead *read_ahead, const struct read_ahead_span *span,
                    uint64_t offset, void *bytes, size_t size, const cancel_flag *cancel);

#endif
