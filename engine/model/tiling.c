/* Tiles that lie inside a tensor and do not overlap cover it exactly when their sizes add up. */
#include "engine/model/tiling.h"

#include <inttypes.h>

static bool share_a_byte(const ckpt_entry *entry, const region *a, const region *b)
{
    if (!region_may_meet(entry, a, b))
        return false;
    walker from, to;
    walker_init(&from, entry, a);
    walker_init(&to, entry, b);
    overlap shared = overlap_begin(&from, 0, a->size, &to);
    return overlap_next(&shared);
}

static int fail_overlap(const ckpt_entry *entry, uint32_t a, uint32_t b)
{
    if (a == b)
        return fail(CKPT_EINVAL, "%s: two pieces from rank %" PRIu32 " overlap",
                    entry_label(entry).text, a);
    return fail(CKPT_EINVAL, "%s: the pieces from ranks %" PRIu32 " and %" PRIu32 " overlap",
                entry_label(entry).text, a, b);
}

int tiling_check(const ckpt_entry *entry, const tile *tiles, size_t count)
{
    uint64_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        const region *area = &tiles[i].area;
        uint64_t end = region_end(entry, area);
        for (size_t j = i + 1; j < count && tiles[j].area.start < end; j++)
            if (share_a_byte(entry, area, &tiles[j].area))
                return fail_overlap(entry, tiles[i].rank, tiles[j].rank);
        covered += area->size;
    }
    if (covered != entry->size)
        return fail(CKPT_EINVAL,
                    "%s: the pieces leave a gap, covering %" PRIu64 " of the %" PRIu64
                    " bytes of the shape %s",
                    entry_label(entry).text, covered, entry->size,
                    shape_label(entry->ndim, entry->shape).text);
    return CKPT_OK;
}
