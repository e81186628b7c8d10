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
                           const int64_t *extent, struct arena *memory)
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
    int64_t *box = arena_alloc(memory, 2 * (size_t)ndim, sizeof *box);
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
                    struct arena *memory)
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
                               memory);
    if (given->offset && entry->ndim > 0)
        return fail(CKPT_EINVAL, "a box needs an extent beside its offset");
    out->size = entry->size;
    return CKPT_OK;
}

int region_keep(struct region *area, const ckpt_entry *entry, struct arena *memory)
{
    if (!area->extent)
        return CKPT_OK;
    area->offset = arena_copy(memory, area->offset, entry->ndim * sizeof *area->offset);
    area->extent = arena_copy(memory, area->extent, entry->ndim * sizeof *area->extent);
    return area->offset && area->extent ? CKPT_OK : CKPT_ENOMEM;
}

bool region_equal(const ckpt_entry *entry, const struct region *a, const struct region *b)
{
    if (a->start != b->start || a->size != b->size || !a->extent != !b->extent)
        return false;
    return !a->extent || memcmp(a->extent, b->extent, entry->ndim * sizeof *a->extent) == 0;
}

uint64_t region_end(const ckpt_entry *entry, const struct region *area)
{
    if (!area->extent)
        return area->start + area->size;
    int64_t shape[CKPT_MAX_DIMS];
    region_byte_shape(shape, entry);
    int64_t last = 0;
    for (uint32_t d = 0; d < entry->ndim; d++)
        last = last * shape[d] + area->offset[d] + area->extent[d] - 1;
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

void region_encode(struct buffer *out, const ckpt_entry *entry, const struct region *area)
{
    buffer_put_varint(out, area->extent != NULL);
    if (!area->extent) {
        buffer_put_varint(out, area->start);
        buffer_put_varint(out, area->size);
        return;
    }
    for (uint32_t d = 0; d < entry->ndim; d++) {
        buffer_put_varint(out, (uint64_t)area->offset[d]);
        buffer_put_varint(out, (uint64_t)area->extent[d]);
    }
}

void region_decode(struct cursor *in, struct region *area, const ckpt_entry *entry,
                   struct arena *memory)
{
    *area = (struct region){0};
    if (cursor_varint(in, 1) == 0) {
        area->start = cursor_varint(in, entry->size);
        area->size = cursor_varint(in, entry->size - area->start);
        return;
    }
    uint32_t ndim = entry->ndim;
    if (!cursor_require(in, ndim > 1 && fills_bytes(entry, entry->shape[ndim - 1])))
        return;
    int64_t *box = arena_alloc(memory, 2 * (size_t)ndim, sizeof *box);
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
    *area = (struct region){.offset = box, .extent = box + ndim};
    bool contiguous = measure_box(&area->start, &area->size, ndim, shape, box, box + ndim);
    cursor_require(in, !contiguous && area->size > 0);
}

void walker_init(struct walker *walk, const ckpt_entry *entry, const struct region *area)
{
    if (!area->extent) {
        walk->ndim = 1;
        walk->stride[0] = 1;
        walk->offset[0] = area->start;
        walk->extent[0] = area->size;
        return;
    }
    int64_t shape[CKPT_MAX_DIMS] = {0};
    region_byte_shape(shape, entry);
    /* Trailing dimensions that the box spans whole become part of its runs. */
    uint32_t last = entry->ndim - 1;
    uint64_t unit = 1;
    for (; last > 0 && area->extent[last] == shape[last]; last--)
        unit *= (uint64_t)shape[last];
    walk->ndim = last + 1;
    uint64_t stride = 1;
    for (uint32_t d = last + 1; d-- > 0; unit = 1) {
        walk->stride[d] = stride;
        walk->offset[d] = (uint64_t)area->offset[d] * unit;
        walk->extent[d] = (uint64_t)area->extent[d] * unit;
        stride *= (uint64_t)shape[d] * unit;
    }
}

static uint64_t position_of(const struct walker *walk, uint64_t local)
{
    uint64_t position = 0;
    for (uint32_t d = walk->ndim; d-- > 0; local /= walk->extent[d])
        position += (walk->offset[d] + local % walk->extent[d]) * walk->stride[d];
    return position;
}

struct span {
    uint64_t position, local, size;
};

uint64_t walker_count_before(const struct walker *walk, uint64_t position)
{
    uint64_t count = 0;
    bool inside = true;
    for (uint32_t d = 0; d < walk->ndim; d++) {
        count *= walk->extent[d];
        if (!inside)
            continue;
        uint64_t index = position / walk->stride[d];
        position %= walk->stride[d];
        inside = index >= walk->offset[d] && index < walk->offset[d] + walk->extent[d];
        if (index > walk->offset[d])
            count += min_u64(index - walk->offset[d], walk->extent[d]);
    }
    return count;
}

/* The rest of the first run that has a byte at or after `position`; of size 0 if there is none. */
static struct span seek(const struct walker *walk, uint64_t position)
{
    uint64_t local = walker_count_before(walk, position), total = 1;
    for (uint32_t d = 0; d < walk->ndim; d++)
        total *= walk->extent[d];
    if (local >= total)
        return (struct span){0};
    uint64_t row = walk->extent[walk->ndim - 1];
    return (struct span){position_of(walk, local), local, row - local % row};
}

struct overlap overlap_begin(const struct walker *from, uint64_t local, uint64_t size,
                             const struct walker *to)
{
    return (struct overlap){.from = from,
                            .to = to,
                            .position = position_of(from, local),
                            .end = position_of(from, local + size - 1) + 1};
}

bool overlap_next(struct overlap *shared)
{
    while (shared->position < shared->end) {
        struct span from = seek(shared->from, shared->position);
        struct span to = seek(shared->to, from.position);
        if (from.size == 0 || to.size == 0 || to.position >= shared->end)
            break;
        uint64_t from_end = min_u64(from.position + from.size, shared->end);
        shared->position = to.position;
        if (to.position >= from_end)
            continue;
        shared->from_local = from.local + (to.position - from.position);
        shared->to_local = to.local;
        shared->size = min_u64(from_end - to.position, to.size);
        shared->position += shared->size;
        return true;
    }
    return false;
}
