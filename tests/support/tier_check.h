/* Checking a tier's kernel against the format's definition. It needs nothing but libc, so that it
 * also builds for another CPU. */
#ifndef TESTS_SUPPORT_TIER_CHECK_H
#define TESTS_SUPPORT_TIER_CHECK_H

#include "engine/chunk/tier.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static inline struct tier random_tier(unsigned bits)
{
    struct tier tier = {.bits = bits};
    long first = random(), stride = random() | 1;
    for (unsigned code = 1; code < 1U << bits; code++)
        tier.values[code] = (uint8_t)((random() & 0xf0) | ((first + code * stride) & 15));
    return tier;
}

static inline size_t define_codes(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes,
                                  size_t size, const struct tier *tier)
{
    size_t count = 0;
    for (size_t i = 0; i < size; i++) {
        unsigned code = (1U << tier->bits) - 1;
        while (code > 0 && tier->values[code] != bytes[i])
            code--;
        for (size_t bit = 0; bit < tier->bits; bit++)
            codes[(i / 32 * tier->bits + bit) * 4 + i % 32 / 8] |= (code >> bit & 1) << i % 8;
        if (code == 0)
            escaped[count++] = bytes[i];
    }
    return count;
}

/* Each buffer has the least size that a kernel may ask for, so that a sanitizer sees an overrun. */
static inline bool kernel_is_right_once(const struct tier_kernel *kernel, unsigned bits,
                                        size_t groups, long percent_common)
{
    struct tier tier = random_tier(bits);
    size_t size = groups * TIER_GROUP, codes_size = size / 8 * bits;
    uint8_t *bytes = malloc(size), *back = malloc(size), *escaped = calloc(size, 1);
    uint8_t *codes = malloc(codes_size), *right_codes = calloc(codes_size, 1);
    uint8_t *right_escaped = calloc(size, 1);
    for (size_t i = 0; i < size; i++)
        bytes[i] = random() % 100 < percent_common ? tier.values[1 + random() % ((1 << bits) - 1)]
                                                   : (uint8_t)random();
    size_t count = define_codes(right_codes, right_escaped, bytes, size, &tier);
    bool is_right = kernel->encode(codes, escaped, bytes, groups, &tier) == count &&
                    memcmp(codes, right_codes, codes_size) == 0 &&
                    memcmp(escaped, right_escaped, count) == 0 &&
                    kernel->decode(back, codes, escaped, groups, &tier) == count &&
                    memcmp(back, bytes, size) == 0;
    void *all[] = {bytes, back, escaped, codes, right_codes, right_escaped};
    for (size_t i = 0; i < sizeof all / sizeof(void *); i++)
        free(all[i]);
    return is_right;
}

static inline unsigned kernel_mistakes(const struct tier_kernel *kernel)
{
    unsigned mistakes = 0;
    for (unsigned bits = 1; bits <= TIER_MOST_BITS; bits++)
        for (size_t groups = 1; groups <= 512; groups += 1 + groups / 2)
            for (long percent = 0; percent <= 100; percent += 10)
                mistakes += !kernel_is_right_once(kernel, bits, groups, percent);
    return mistakes;
}

#endif
