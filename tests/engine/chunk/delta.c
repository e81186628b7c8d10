/* Deltas give back every bit, and trust none of their own. */
#include "engine/chunk/delta.h"
#include "tests/support/fixture.h"

#include <string.h>

static size_t round_trip(const uint8_t *before, const uint8_t *after, size_t size, size_t width)
{
    uint8_t *room = fixture_alloc(4 * size + DELTA_SLACK_BYTES), *bytes = fixture_alloc(size);
    ckpt_bytes delta = {
        room, delta_make(room, 4 * size + 2, (struct delta_versions){before, after, size, width})};
    memcpy(bytes, before, size);
    cr_assert(delta_apply(bytes, size, delta) && memcmp(bytes, after, size) == 0, "width %zu",
              width);
    cr_assert(delta_revert(bytes, size, delta) && memcmp(bytes, before, size) == 0);
    return delta.size;
}

Test(delta, every_difference_of_two_bytes_comes_back_in_every_width)
{
    enum {
        COUNT = 1 << 16
    };
    uint16_t *before = fixture_alloc(COUNT * sizeof *before),
             *after = fixture_alloc(COUNT * sizeof *after);
    fixture_fill(before, COUNT * sizeof *before, 1);
    for (size_t i = 0; i < COUNT; i++)
        after[i] = (uint16_t)(before[i] + i);
    for (size_t width = 1; width <= 8; width *= 2)
        round_trip((uint8_t *)before, (uint8_t *)after, COUNT * sizeof *before, width);
}

Test(delta, changes_may_lie_any_distance_apart_and_at_either_end)
{
    uint64_t seed = 1;
    for (size_t trial = 0; trial < 200; trial++) {
        size_t width = (size_t)1 << trial % 4, size = width * (1 + fixture_random(&seed) % 5000);
        uint8_t *before = fixture_alloc(size), *after = fixture_alloc(size);
        fixture_fill(before, size, trial);
        memcpy(after, before, size);
        cr_assert_eq(round_trip(before, after, size, width), DELTA_EMPTY_BYTES);
        after[trial % 3 ? size - 1 : 0] ^= 0x80;
        for (size_t i = 0; (i += fixture_random(&seed) % (2 + 10 * trial)) < size;)
            after[i] += (uint8_t)fixture_random(&seed);
        round_trip(before, after, size, width);
    }
}

Test(delta, a_unit_across_a_carry_takes_one_pair)
{
    uint32_t before[] = {0xffff, 0, 7}, after[] = {0x10000, UINT32_MAX, 7};
    cr_assert_eq(round_trip((uint8_t *)before, (uint8_t *)after, sizeof before, 4),
                 DELTA_EMPTY_BYTES + 4);
}

Test(delta, one_that_would_pass_its_limit_is_given_up_within_its_slack)
{
    uint8_t *room = mem_alloc(KIB + DELTA_SLACK_BYTES, 1), *zeros = fixture_alloc(MIB),
            *late = fixture_alloc(MIB);
    fixture_fill(late + MIB - 8 * KIB, 8 * KIB, 1);
    for (size_t width = 1; width <= 8; width *= 2)
        cr_assert_eq(delta_make(room, KIB, (struct delta_versions){zeros, late, MIB, width}), 0);
    cr_assert_eq(delta_make(room, KIB, (struct delta_versions){zeros, zeros, 7, 2}), 0);
    mem_free(room);
}

Test(delta, malformed_ones_are_refused)
{
    static const ckpt_bytes bad[] = {
        {"", 0},         {"\2\0\1", 3},     {"\3\0", 2},           {"\2\1", 2},
        {"\2\0\4\1", 4}, {"\2\0\0\x80", 4}, {"\4\0\0\x80\1\1", 6}, {"\1\0\2\1\2\1\2\1\2\1", 10}};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        cr_assert(!delta_apply((uint8_t[8]){0}, 8, bad[i]), "number %zu", i);
}
