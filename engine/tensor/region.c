/* Building and encoding regions, and stepping through the bytes that two of them share. */
#include "engine/tensor/region.h"

#include <inttypes.h>
#include <string.h>

void region_byte_shape(int64_t *shape, const ckpt_entry *entry)
{
    for (uint32_t d = 0; d < entry->ndim; d++)
        shape[d] = entry->shape[d];
    if (entry->ndim > 0)
        shape[entry->ndim - 1] = shape[entry->ndim - 1] * ckpt_dtype_bits(entry->dtype) / 8;
}

static bool fills_bytes(const ckpt_entry *entry, int64_t elements)
{
    return elements * ckpt_dtype_bits(entry->dtype) % 8 == 0;
}

static bool lies_within(int64_t offset, int64_t extent, int64_t size)
{
    return offset >= 0 && extent >= 0 && offset <= size && extent <= size - offset;
}

/* Finds where a box starts and how much it holds, and says whether that is one range. */
static bool measure_box(uint64_t *start, uint64_t *size, uint32_t ndim, const int64_t *shape,
                        const int64_t *offset, const int64_t *extent)
{
    bool contiguous = true;
    *start = 0;
    *size = 1;
    for (uint32_t d = 0; d < ndim; d++) {
        contiguous &= *size == 1 || extent[d] == shape[d];
        *start = *start * (uint64_t)shape[d] + (uint64_t)offset[d];
        *size *= (uint64_t)extent[d];
    }
    return contiguous;
}

static int range_of_elements(struct region *out, const ckpt_entry *entry, int64_t first,
                             int64_t count)
{
    uint64_t bits = ckpt_dtype_bits(entry->dtype);
    if (count == 0)
        return CKPT_OK;
    if (!lies_within(first, count, (int64_t)(entry->size * 8 / bits)))
        return fail(CKPT_EINVAL, "%" PRId64 " elements from %" PRId64 " lie outside the shape %s",
                    count, first, shape_label(entry->ndim, entry->shape).text);
    if (!fills_bytes(entry, first) || !fills_bytes(entry, count))
        return fail(CKPT_EINVAL, "a piece of %s must start and end on whole bytes",
                    ckpt_dtype_name(entry->dtype));
    *out = (struct region){.start = (uint64_t)first * bits / 8, .size = (uint64_t)count * bits / 8};
    return CKPT_OK;
}

static int box_of_elements(struct region *out, const ckpt_entry *entry, const int64_t *offset,
                           const int64_t *extent, struct arena *arena)
{
    uint32_t ndim = entry->ndim;
    for (uint32_t d = 0; d < ndim; d++)
        if (extent[d] == 0)
            return CKPT_OK; /* frameworks give empty shards any offset */
    for (uint32_t d = 0; d < ndim; d++)
        if (!lies_within(offset[d], extent[d], entry->shape[d]))
            return fail(CKPT_EINVAL, "the box of %s at %s lies outside the shape %s",
                        shape_label(ndim, extent).text, shape_label(ndim, offset).text,
                        shape_label(ndim, entry->shape).text);
    uint64_t first, count;
    if (measure_box(&first, &count, ndim, entry->shape, offset, extent))
        return range_of_elements(out, entry, (int64_t)first, (int64_t)count);

    uint32_t last = ndim - 1;
    if (!fills_bytes(entry, entry->shape[last]) || !fills_bytes(entry, offset[last]) ||
        !fills_bytes(entry, extent[last]))
        return fail(CKPT_EINVAL, "the rows of a box of %s must start and end on whole bytes",
                    ckpt_dtype_name(entry->dtype));
    int64_t *box = arena_alloc(arena, 2 * (size_t)ndim, sizeof *box);
    if (!box)
        return CKPT_ENOMEM;
    int64_t bits = ckpt_dtype_bits(entry->dtype);
    for (uint32_t d = 0; d < ndim; d++) {
        box[d] = d == last ? offset[d] * bits / 8 : offset[d];
        box[ndim + d] = d == last ? extent[d] * bits / 8 : extent[d];
    }
    *out = (struct region){first * (uint64_t)bits / 8, count * (uint64_t)bits / 8, box, box + ndim};
    return CKPT_OK;
}

int region_of_piece(struct region *out, const ckpt_entry *entry, const ckpt_piece *given,
                    struct arena *arena)
{
    static const int64_t origin[CKPT_MAX_DIMS];
    *out = (struct region){0};
    if (given->flags & CKPT_PIECE_FLAT) {
        if (given->offset || given->extent)
            return fail(CKPT_EINVAL, "a piece is a box or a flat range, not both");
        return range_of_elements(out, entry, given->first, given->count);
    }
    if (given->first != 0 || given->count != 0)
        return fail(CKPT_EINVAL, "`first` and `count` need the flag CKPT_PIECE_FLAT");
    if (given->extent && given->ndim != 0 && given->ndim != entry->ndim)
        return fail(CKPT_EINVAL, "a box of %" PRIu32 " dimensions does not fit the shape %s",
                    given->ndim, shape_label(entry->ndim, entry->shape).text);
    if (given->extent)
        return box_of_elements(out, entry, given->offset ? given->offset : origin, given->extent,
                               arena);
    if (given->offset && entry->ndim > 0)
        return fail(CKPT_EINVAL, "a box needs an extent beside its offset");
    out->size = entry->size;
    return CKPT_OK;
}

int region_keep(struct region *region, const ckpt_entry *entry, struct arena *arena)
{
    if (!region->extent)
        return CKPT_OK;
    region->offset = arena_copy(arena, region->offset, entry->ndim * sizeof *region->offset);
    region->extent = arena_copy(arena, region->extent, entry->ndim * sizeof *region->extent);
    return region->offset && region->extent ? CKPT_OK : CKPT_ENOMEM;
}

bool region_equal(const ckpt_entry *entry, const struct region *a, const struct region *b)
{
    if (a->start != b->start || a->size != b->size || !a->extent != !b->extent)
        return false;
    return !a->extent || memcmp(a->extent, b->extent, entry->ndim * sizeof *a->extent) == 0;
}

uint64_t region_end(const ckpt_entry *entry, const struct region *region)
{
    if (!region->extent)
        return region->start + region->size;
    int64_t shape[CKPT_MAX_DIMS];
    region_byte_shape(shape, entry);
    int64_t last = 0;
    for (uint32_t d = 0; d < entry->ndim; d++)
        last = last * shape[d] + region->offset[d] + region->extent[d] - 1;
    return (uint64_t)last + 1;
}

bool region_may_meet(const ckpt_entry *entry, const struct region *a, const struct region *b)
{
    if (a->size == 0 || b->size == 0)
        return false;
    if (!a->extent || !b->extent)
        return a->start < region_end(entry, b) && b->start < region_end(entry, a);
    for (uint32_t d = 0; d < entry->ndim; d++)
        if (a->offset[d] >= b->offset[d] + b->extent[d] ||
            b->offset[d] >= a->offset[d] + a->extent[d])
            return false;
    return true;
}

void region_encode(struct buffer *out, const ckpt_entry *entry, const struct region *region)
{
    buffer_put_varint(out, region->extent != NULL);
    if (!region->extent) {
        buffer_put_varint(out, region->start);
        buffer_put_varint(out, region->size);
        return;
    }
    for (uint32_t d = 0; d < entry->ndim; d++) {
        buffer_put_varint(out, (uint64_t)region->offset[d]);
        buffer_put_varint(out, (uint64_t)region->extent[d]);
    }
}

void region_decode(struct cursor *in, struct region *region, const ckpt_entry *entry,
                   struct arena *arena)
{
    *region = (struct region){0};
    if (cursor_varint(in, 1) == 0) {
        region->start = cursor_varint(in, entry->size);
        region->size = cursor_varint(in, entry->size - region->start);
        return;
    }
    uint32_t ndim = entry->ndim;
    if (!cursor_require(in, ndim > 1 && fills_bytes(entry, entry->shape[ndim - 1])))
        return;
    int64_t *box = arena_alloc(arena, 2 * (size_t)ndim, sizeof *box);
    if (!box) {
        in->status = CKPT_ENOMEM;
        return;
    }
    int64_t shape[CKPT_MAX_DIMS];
    region_byte_shape(shape, entry);
    for (uint32_t d = 0; d < ndim; d++) {
        box[d] = (int64_t)cursor_varint(in, (uint64_t)shape[d]);
        box[ndim + d] = (int64_t)cursor_varint(in, (uint64_t)(shape[d] - box[d]));
    }
    *region = (struct region){.offset = box, .extent = box + ndim};
    bool contiguous = measure_box(&region->start, &region->size, ndim, shape, box, box + ndim);
    cursor_require(in, !contiguous && region->size > 0);
}

void walker_init(struct walker *walker, const ckpt_entry *entry, const struct region *region)
{
    if (!region->extent) {
        walker->ndim = 1;
        walker->stride[0] = 1;
        walker->offset[0] = region->start;
        walker->extent[0] = region->size;
        return;
    }
    int64_t shape[CKPT_MAX_DIMS] = {0};
    region_byte_shape(shape, entry);
    /* Trailing dimensions that the box spans whole become part of its runs. */
    uint32_t last = entry->ndim - 1;
    uint64_t unit = 1;
    for (; last > 0 && region->extent[last] == shape[last]; last--)
        unit *= (uint64_t)shape[last];
    walker->ndim = last + 1;
    uint64_t stride = 1;
    for (uint32_t d = last + 1; d-- > 0; unit = 1) {
        walker->stride[d] = stride;
        walker->offset[d] = (uint64_t)region->offset[d] * unit;
        walker->extent[d] = (uint64_t)region->extent[d] * unit;
        stride *= (uint64_t)shape[d] * unit;
    }
}

static uint64_t position_of(const struct walker *walker, uint64_t local)
{
    uint64_t position = 0;
    for (uint32_t d = walker->ndim; d-- > 0; local /= walker->extent[d])
        position += (walker->offset[d] + local % walker->extent[d]) * walker->stride[d];
    return position;
}

struct span {
    uint64_t position, local, size;
};

uint64_t walker_count_before(const struct walker *walker, uint64_t position)
{
    uint64_t count = 0;
    bool inside = true;
    for (uint32_t d = 0; d < walker->ndim; d++) {
        count *= walker->extent[d];
        if (!inside)
            continue;
        uint64_t index = position / walker->stride[d];
        position %= walker->stride[d];
        inside = index >= walker->offset[d] && index < walker->offset[d] + walker->extent[d];
        if (index > walker->offset[d])
            count += min_u64(index - walker->offset[d], walker->extent[d]);
    }
    return count;
}

/* The rest of the first run that has a byte at or after `position`; of size 0 if there is none. */
static struct span seek(const struct walker *walker, uint64_t position)
{
    uint64_t local = walker_count_before(walker, position), total = 1;
    for (uint32_t d = 0; d < walker->ndim; d++)
        total *= walker->extent[d];
    if (local >= total)
        return (struct span){0};
    uint64_t row = walker->extent[walker->ndim - 1];
    return (struct span){position_of(walker, local), local, row - local % row};
}

struct overlap overlap_begin(const struct walker *from, uint64_t local, uint64_t size,
                             const struct walker *to)
{
    return (struct overlap){.from = from,
                            .to = to,
                            .position = position_of(from, local),
                            .end = position_of(from, local + size - 1) + 1};
}

bool overlap_next(struct overlap *overlap)
{
    while (overlap->position < overlap->end) {
        struct span from = seek(overlap->from, overlap->position);
        struct span to = seek(overlap->to, from.position);
        if (from.size == 0 || to.size == 0 || to.position >= overlap->end)
            break;
        uint64_t from_end = min_u64(from.position + from.size, overlap->end);
        overlap->position = to.position;
        if (to.position >= from_end)
            continue;
        overlap->from_local = from.local + (to.position - from.position);
        overlap->to_local = to.local;
        overlap->size = min_u64(from_end - to.position, to.size);
        overlap->position += overlap->size;
        return true;
    }
    return false;
}
