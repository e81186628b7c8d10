/* A copy batch queues copies on a device stream, joined into as few as it can: bytes that follow on
 * become one copy, and equal runs at even steps become the rows of one. Each call costs
 * microseconds, and small copies leave the bus idle. */
#ifndef ENGINE_GPU_COPY_BATCH_H
#define ENGINE_GPU_COPY_BATCH_H

#include "engine/gpu/stream.h"

/* Set `stream`, and leave the rest zero. It is for one thread. */
struct copy_batch {
    struct device_stream *stream;
    const void *owner; /* one copy cannot span two allocations, even adjacent ones */
    struct copy_rows pending;
};

/* Between a device view and pinned or device memory, which must be one block until a flush. */
int copy_batch_read(struct copy_batch *batch, const struct view *view, uint64_t local, uint8_t *to,
                    size_t size);
int copy_batch_write(struct copy_batch *batch, const struct view *view, uint64_t local,
                     const uint8_t *from, size_t size);

/* Between two blocks of the stream's own. */
int copy_batch_copy(struct copy_batch *batch, uint8_t *to, const uint8_t *from, size_t size);

/* Nothing is certain to be on the stream until this. */
int copy_batch_flush(struct copy_batch *batch);

#endif
