/* Regions: which bytes of a tensor a piece holds, and where two pieces meet.
 *
 * All geometry is in bytes, so it is the same for every dtype. A "position" counts into the whole
 * tensor's row-major bytes; a "local" offset counts into the region's own. */
#ifndef ENGINE_TENSOR_REGION_H
#define ENGINE_TENSOR_REGION_H

#include "engine/tensor/entry.h"

/* A range of the tensor's bytes, or a box whose last dimension counts bytes. A box that is
 * contiguous in the tensor is always held as a range, so equal sets of bytes have equal regions. */
struct region {
    uint64_t start, size;           /* `start` is the position of the first byte */
    const int64_t *offset, *extent; /* NULL for a range */
};

/* The region that a caller's piece describes, checked against the entry. */
int region_of_piece(struct region *out, const ckpt_entry *entry, const ckpt_piece *given,
                    struct arena *arena);

/* Moves a box's offset and extent into `arena`. */
int region_keep(struct region *region, const ckpt_entry *entry, struct arena *arena);

/* Sets `shape` to the entry's with its last dimension in bytes. */
void region_byte_shape(int64_t *shape, const ckpt_entry *entry);

bool region_equal(const ckpt_entry *entry, const struct region *a, const struct region *b);

/* One past the position of the region's last byte. */
uint64_t region_end(const ckpt_entry *entry, const struct region *region);

/* False only if the two share no byte. For two ranges or two boxes the answer is exact. */
bool region_may_meet(const ckpt_entry *entry, const struct region *a, const struct region *b);

void region_encode(struct buffer *out, const ckpt_entry *entry, const struct region *region);
void region_decode(struct cursor *in, struct region *region, const ckpt_entry *entry,
                   struct arena *arena);

/* A region prepared for stepping through its contiguous runs. */
struct walker {
    uint32_t ndim;
    uint64_t stride[CKPT_MAX_DIMS], offset[CKPT_MAX_DIMS], extent[CKPT_MAX_DIMS];
};

void walker_init(struct walker *walker, const ckpt_entry *entry, const struct region *region);

/* How many of the region's bytes lie before a position. */
uint64_t walker_count_before(const struct walker *walker, uint64_t position);

/* Steps through the bytes that part of one region shares with another. */
struct overlap {
    const struct walker *from, *to;
    uint64_t position, end;
    /* The current run: its local offset in each region, and its size. */
    uint64_t from_local, to_local, size;
};

/* Covers `size` (at least 1) bytes of `from`, starting at its local offset `local`. */
struct overlap overlap_begin(const struct walker *from, uint64_t local, uint64_t size,
                             const struct walker *to);
bool overlap_next(struct overlap *overlap);

#endif
