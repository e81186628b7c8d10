/* A tier in portable C, and what its kernels share. */
#include "engine/chunk/tier.h"

#include <string.h>

#define ESCAPES(mask, i) ((mask) >> (i)&1)
#define ESCAPES_BEFORE(mask, i) __builtin_popcount((mask) & ((1U << (i)) - 1))
#define PACKED(mask, i) ((uint64_t)(ESCAPES(mask, i) * (i)) << 8 * ESCAPES_BEFORE(mask, i))
#define UNPACKED(mask, i) ((uint64_t)(ESCAPES(mask, i) ? ESCAPES_BEFORE(mask, i) : 0x80) << 8 * (i))

#define SHUFFLE(byte, m)                                                                        \
    (byte(m, 0) | byte(m, 1) | byte(m, 2) | byte(m, 3) | byte(m, 4) | byte(m, 5) | byte(m, 6) | \
     byte(m, 7))
#define SHUFFLES_4(byte, m) \
    SHUFFLE(byte, m), SHUFFLE(byte, (m) + 1), SHUFFLE(byte, (m) + 2), SHUFFLE(byte, (m) + 3)
#define SHUFFLES_16(byte, m)                                                   \
    SHUFFLES_4(byte, m), SHUFFLES_4(byte, (m) + 4), SHUFFLES_4(byte, (m) + 8), \
        SHUFFLES_4(byte, (m) + 12)
#define SHUFFLES_64(byte, m)                                                        \
    SHUFFLES_16(byte, m), SHUFFLES_16(byte, (m) + 16), SHUFFLES_16(byte, (m) + 32), \
        SHUFFLES_16(byte, (m) + 48)
#define SHUFFLES(byte) \
    SHUFFLES_64(byte, 0), SHUFFLES_64(byte, 64), SHUFFLES_64(byte, 128), SHUFFLES_64(byte, 192)

const uint64_t tier_packing[256] = {SHUFFLES(PACKED)};
const uint64_t tier_unpacking[256] = {SHUFFLES(UNPACKED)};

/* Eight codes are handled as the bytes of one number, and without a branch, which would be
 * mispredicted for every third byte. */
static const uint64_t LOW_BITS = 0x0101010101010101;

static size_t encode(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                     const struct tier *tier)
{
    uint8_t code_of[256] = {0};
    for (unsigned code = 1; code < 1U << tier->bits; code++)
        code_of[tier->values[code]] = (uint8_t)code;
    size_t count = 0, bits = tier->bits;
    for (size_t at = 0; at < groups * TIER_WORD_BYTES; at++, bytes += 8) {
        uint64_t eight = 0;
#pragma GCC unroll 8
        for (unsigned i = 0; i < 8; i++) {
            uint64_t code = code_of[bytes[i]];
            eight |= code << 8 * i;
            escaped[count] = bytes[i];
            count += code == 0;
        }
        uint8_t *to = codes + at / TIER_WORD_BYTES * TIER_WORD_BYTES * bits + at % TIER_WORD_BYTES;
        for (size_t bit = 0; bit < bits; bit++)
            to[bit * TIER_WORD_BYTES] =
                (uint8_t)((eight >> bit & LOW_BITS) * 0x0102040810204080 >> 56);
    }
    return count;
}

static size_t decode(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped, size_t groups,
                     const struct tier *tier)
{
    uint8_t values[sizeof tier->values];
    memcpy(values, tier->values, sizeof values);
    size_t count = 0, bits = tier->bits;
    for (size_t at = 0; at < groups * TIER_WORD_BYTES; at++, bytes += 8) {
        const uint8_t *from =
            codes + at / TIER_WORD_BYTES * TIER_WORD_BYTES * bits + at % TIER_WORD_BYTES;
        uint64_t eight = 0;
        for (size_t bit = 0; bit < bits; bit++)
            eight |= (~tier_unpacking[from[bit * TIER_WORD_BYTES]] >> 7 & LOW_BITS) << bit;
#pragma GCC unroll 8
        for (unsigned i = 0; i < 8; i++) {
            uint8_t code = (uint8_t)(eight >> 8 * i);
            bytes[i] = values[code] | (escaped[count] & -(code == 0));
            count += code == 0;
        }
    }
    return count;
}

const struct tier_kernel tier_kernel_portable = {encode, decode};

const struct tier_kernel *tier_kernel_fastest(void)
{
    const struct tier_kernel *kernel = tier_kernel_avx512();
    kernel = kernel ? kernel : tier_kernel_avx2();
    kernel = kernel ? kernel : tier_kernel_neon();
    return kernel ? kernel : &tier_kernel_portable;
}
