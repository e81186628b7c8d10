/* One tier: it gives each byte a code of 1 to 3 bits, which names one of the commonest values or,
 * if it is 0, escapes to the next tier. A group of 32 codes is one 32-bit word for each bit. */
#ifndef ENGINE_CHUNK_TIER_H
#define ENGINE_CHUNK_TIER_H

#include <stddef.h>
#include <stdint.h>

enum {
    TIER_MOST_BITS = 3,
    TIER_GROUP = 32,
    TIER_WORD_BYTES = 4
};

struct tier {
    unsigned bits;
    uint8_t values[1 << TIER_MOST_BITS]; /* by code, with 0 for the escape */
};

/* Both work on whole groups, and return how many bytes escaped. `bytes` and `escaped` each have
 * room for all of the groups, and what follows the escaped bytes there may be overwritten or read.
 *
 * To encode, the tier's values must differ in their low four bits, by which SIMD looks them up. */
struct tier_kernel {
    size_t (*encode)(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                     const struct tier *tier);
    size_t (*decode)(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped, size_t groups,
                     const struct tier *tier);
};

/* The portable one defines the result. The others are NULL on a CPU that cannot run them. */
extern const struct tier_kernel tier_kernel_portable;
const struct tier_kernel *tier_kernel_avx512(void);
const struct tier_kernel *tier_kernel_avx2(void);
const struct tier_kernel *tier_kernel_neon(void);
const struct tier_kernel *tier_kernel_fastest(void);

/* For the kernels. By a byte's low four bits: the only value that it may have, and that one's code.
 */
struct tier_lookup {
    uint8_t values[16], codes[16];
};

static inline struct tier_lookup tier_lookup_of(const struct tier *tier)
{
    struct tier_lookup lookup = {0};
    for (unsigned code = 1; code < 1U << tier->bits; code++) {
        lookup.values[tier->values[code] & 15] = tier->values[code];
        lookup.codes[tier->values[code] & 15] = (uint8_t)code;
    }
    return lookup;
}

/* Shuffles of eight bytes, by a mask of those that escape. The first packs them at the front, and
 * the second puts them back in their places, with 0x80 for the others. */
extern const uint64_t tier_packing[256], tier_unpacking[256];

#endif
