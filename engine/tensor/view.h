/* Views: where the caller keeps a piece's bytes, whether row-major, strided or behind a callback.
 */
#ifndef ENGINE_TENSOR_VIEW_H
#define ENGINE_TENSOR_VIEW_H

#include "engine/tensor/region.h"

struct view {
    uint8_t *data;
    bool on_device; /* so only a copy batch can reach it */
    ckpt_stream_fn stream;
    void *stream_arg;
    const char *stream_label; /* of the entry, for the message of a stream that fails */
    /* Strided memory is runs of `unit` bytes on a grid, innermost dimension first. */
    uint32_t ndim;
    uint64_t unit;
    const int64_t *extent, *stride;
};

/* `region` is the piece's region, from region_of_piece. */
int view_of_piece(struct view *out, const ckpt_entry *entry, const struct region *region,
                  const ckpt_piece *given, struct arena *arena);

/* Whether several elements share one address, so that the view cannot take a load. */
bool view_repeats(const struct view *view);

/* The region and the view of a piece that is to take a load, checked against the stored entry. */
int view_of_destination(struct view *out, struct region *region, const ckpt_entry *entry,
                        const ckpt_piece *given, struct arena *arena);

/* The address of a local offset if the view is row-major host memory, else NULL. */
uint8_t *view_direct(const struct view *view, uint64_t local);

/* The address of a local offset in any memory, and how many of `size` bytes follow on from it. */
uint8_t *view_run(size_t *run, const struct view *view, uint64_t local, size_t size);

/* For views that are not on a device. */
int view_read(const struct view *view, uint64_t local, void *bytes, size_t size);
int view_write(const struct view *view, uint64_t local, const void *bytes, size_t size);

#endif
