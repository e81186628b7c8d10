/* Tiles that lie inside a tensor and do not overlap cover it exactly when their sizes add up. */
#include "engine/tensor/tiling.h"

#include <inttypes.h>

static bool share_a_byte(const ckpt_entry *entry, const struct region *a, const struct region *b)
{
    if (!region_may_meet(entry, a, b))
        return false;
    struct walker from, to;
    walker_init(&from, entry, a);
    walker_init(&to, entry, b);
    struct overlap overlap = overlap_begin(&from, 0, a->size, &to);
    return overlap_next(&overlap);
}

static int fail_overlap(const ckpt_entry *entry, uint32_t a, uint32_t b)
{
    if (a == b)
        return fail(CKPT_EINVAL, "%s: two pieces from rank %" PRIu32 " overlap",
                    entry_label(entry).text, a);
    return fail(CKPT_EINVAL, "%s: the pieces from ranks %" PRIu32 " and %" PRIu32 " overlap",
                entry_label(entry).text, a, b);
}

size_t tiling_count_before(const struct tile *tiles, size_t count, uint64_t position)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (tiles[middle].region.start < position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* If one box lies beyond another in some dimension, so does every later one that starts at the same
 * offsets in the dimensions before it. Returns the position where those end. */
static uint64_t end_of_those_beyond(const ckpt_entry *entry, const struct region *box,
                                    const struct region *later)
{
    int64_t shape[CKPT_MAX_DIMS];
    region_byte_shape(shape, entry);
    uint64_t unit = 1, end = later->start + 1;
    for (uint32_t d = entry->ndim; d-- > 0;) {
        unit *= (uint64_t)shape[d];
        if (later->offset[d] >= box->offset[d] + box->extent[d])
            end = round_up(later->start + 1, unit);
    }
    return end;
}

/* Columns all start within the first row, so without a skip each would be met with every other. */
static size_t next_to_check(const ckpt_entry *entry, const struct tile *tiles, size_t count,
                            const struct region *box, size_t checked)
{
    uint64_t end = end_of_those_beyond(entry, box, &tiles[checked].region);
    return tiling_count_before(tiles, count, end);
}

int tiling_check(const ckpt_entry *entry, const struct tile *tiles, size_t count)
{
    bool all_boxes = true;
    for (size_t i = 0; i < count; i++)
        all_boxes &= tiles[i].region.extent != NULL;
    uint64_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        const struct region *region = &tiles[i].region;
        uint64_t end = region_end(entry, region);
        for (size_t j = i + 1; j < count && tiles[j].region.start < end;
             j = all_boxes ? next_to_check(entry, tiles, count, region, j) : j + 1)
            if (share_a_byte(entry, region, &tiles[j].region))
                return fail_overlap(entry, tiles[i].rank, tiles[j].rank);
        covered += region->size;
    }
    if (covered != entry->size)
        return fail(CKPT_EINVAL,
                    "%s: the pieces leave a gap, covering %" PRIu64 " of the %" PRIu64
                    " bytes of the shape %s",
                    entry_label(entry).text, covered, entry->size,
                    shape_label(entry->ndim, entry->shape).text);
    return CKPT_OK;
}
