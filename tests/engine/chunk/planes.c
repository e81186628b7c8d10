/* SIMD and portable byte planes agree with each other and with the format. */
#include "engine/chunk/planes.h"

#include "base/memory.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST = 130, /* elements: four vectors and a bit */
    ROOM = (MOST + 8) * PLANES_MAX,
    UNTOUCHED = 0xa5
};

static const struct planes_layout layouts[] = {{1, false}, {2, false}, {2, true}, {4, false},
                                               {4, true},  {8, false}, {8, true}};

static bool twins_agree(const uint8_t *input, size_t count, size_t shift,
                        struct planes_layout layout)
{
    uint8_t fast[PLANES_MAX][MOST + 48], plain[PLANES_MAX][MOST + 48];
    uint8_t *fast_planes[PLANES_MAX], *plain_planes[PLANES_MAX];
    memset(fast, UNTOUCHED, sizeof fast);
    memset(plain, UNTOUCHED, sizeof plain);
    for (size_t p = 0; p < PLANES_MAX; p++) {
        fast_planes[p] = fast[p] + (shift + 3 * p) % 32;
        plain_planes[p] = plain[p] + (shift + 3 * p) % 32;
    }
    planes_split(fast_planes, input + shift, count, layout);
    planes_split_portable(plain_planes, input + shift, 0, count, layout);

    uint8_t wanted[ROOM], merged[ROOM], merged_plain[ROOM];
    memset(wanted, UNTOUCHED, ROOM);
    memset(merged, UNTOUCHED, ROOM);
    memset(merged_plain, UNTOUCHED, ROOM);
    memcpy(wanted + shift, input + shift, count * layout.width);
    planes_merge(merged + shift, (const uint8_t *const *)fast_planes, count, layout);
    planes_merge_portable(merged_plain + shift, (const uint8_t *const *)plain_planes, 0, count,
                          layout);
    return memcmp(fast, plain, sizeof fast) == 0 && memcmp(merged, wanted, ROOM) == 0 &&
           memcmp(merged_plain, wanted, ROOM) == 0;
}

Test(planes, simd_matches_the_portable_twin_at_every_size_and_alignment)
{
    uint8_t input[ROOM];
    for (size_t l = 0; l < COUNT_OF(layouts); l++) {
        for (size_t count = 0; count <= MOST; count++) {
            for (size_t i = 0; i < ROOM; i++)
                input[i] = (uint8_t)random();
            size_t shift = 0;
            while (shift < 32 && twins_agree(input, count, shift, layouts[l]))
                shift++;
            cr_assert_eq(shift, 32, "layout %zu, %zu elements, shift %zu", l, count, shift);
        }
    }
}

Test(planes, the_exponent_of_a_float_fills_the_top_plane)
{
    /* The sign is 1, the exponent 0x81, and the mantissa 0x201234. */
    const uint8_t element[4] = {0x34, 0x12, 0xa0, 0xc0}, wanted[4] = {0x34, 0x12, 0x41, 0x81};
    uint8_t got[4];
    planes_split((uint8_t *[]){got, got + 1, got + 2, got + 3}, element, 1,
                 (struct planes_layout){.width = 4, .rotate = true});
    cr_assert_arr_eq(got, wanted, sizeof got);
}

#ifdef __x86_64__
Test(planes, avx2_is_used_where_the_cpu_has_it)
{
    uint8_t elements[2 * 70] = {0}, low[70], high[70];
    size_t wanted = __builtin_cpu_supports("avx2") ? 64 : 0;
    cr_assert_eq(planes_split_avx2((uint8_t *[]){low, high}, elements, 70, layouts[2]), wanted);
    cr_assert_eq(planes_merge_avx2(elements, (const uint8_t *[]){low, high}, 70, layouts[2]),
                 wanted);
}
#endif
