/* The check of a tiling, against counting how often each byte is covered. */
#include "engine/tensor/tiling.h"

#include "tests/support/fixture.h"

enum {
    SIDE = 8,
    BYTES = SIDE * SIDE * SIDE,
    MOST_BOXES = 12
};

static int compare_starts(const void *a, const void *b)
{
    return COMPARE(((const struct tile *)a)->region.start, ((const struct tile *)b)->region.start);
}

/* Returns whether it covers a byte that was covered before. */
static bool add_box(struct tile *out, bool *covered, const ckpt_entry *entry, uint64_t *seed,
                    struct arena *arena)
{
    int64_t offset[3], extent[3];
    for (size_t d = 0; d < 3; d++) {
        extent[d] = 1 + (int64_t)(fixture_random(seed) % 3);
        offset[d] = (int64_t)(fixture_random(seed) % (uint64_t)(SIDE + 1 - extent[d]));
    }
    ckpt_piece box = {.offset = offset, .extent = extent};
    expect_ok(region_of_piece(&out->region, entry, &box, arena));
    bool overlaps = false;
    for (int64_t x = offset[0]; x < offset[0] + extent[0]; x++)
        for (int64_t y = offset[1]; y < offset[1] + extent[1]; y++)
            for (int64_t z = offset[2]; z < offset[2] + extent[2]; z++) {
                overlaps |= covered[(x * SIDE + y) * SIDE + z];
                covered[(x * SIDE + y) * SIDE + z] = true;
            }
    return overlaps;
}

Test(tiling, a_single_overlap_among_scattered_boxes_is_found)
{
    ckpt_entry entry = {
        .name = "w", .dtype = CKPT_U8, .ndim = 3, .shape = (const int64_t[]){SIDE, SIDE, SIDE}};
    expect_ok(entry_validate(&entry));
    uint64_t seed = 1;
    for (int round = 0; round < 5000; round++) {
        struct arena memory = {0};
        struct tile tiles[MOST_BOXES] = {0};
        bool covered[BYTES] = {0}, overlaps = false;
        size_t count = 0;
        while (count < MOST_BOXES && !overlaps)
            overlaps = add_box(&tiles[count++], covered, &entry, &seed, &memory);
        sort_items(tiles, count, sizeof *tiles, compare_starts);
        expect_error(tiling_check(&entry, tiles, count), CKPT_EINVAL,
                     overlaps ? "overlap" : "a gap");
        arena_free(&memory);
    }
}
