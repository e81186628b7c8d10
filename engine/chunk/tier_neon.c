/* A tier with NEON: a group is two vectors. There is no instruction that makes a mask, so each code
 * bit is weighted by its place among eight, and neighbours are added three times over. */
#include "engine/chunk/tier.h"

#ifdef __aarch64__

#include <arm_neon.h>
#include <string.h>

/* Inlined with a constant number of bits. */
#define KERNEL static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")

KERNEL uint8x16_t own_bits(void)
{
    return vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
}

/* Byte i of the result counts the bits that are set in the bytes of `word` up to i. */
KERNEL uint32_t running_counts(uint32_t word)
{
    return vget_lane_u32(vreinterpret_u32_u8(vcnt_u8(vcreate_u8(word))), 0) * 0x01010101;
}

KERNEL uint32_t word_of(const uint8x16_t code[2], unsigned bit)
{
    uint8x16_t tested = vdupq_n_u8((uint8_t)(1 << bit));
    uint8x16_t sums = vpaddq_u8(vandq_u8(vtstq_u8(code[0], tested), own_bits()),
                                vandq_u8(vtstq_u8(code[1], tested), own_bits()));
    sums = vpaddq_u8(sums, sums);
    return vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(sums, sums)), 0);
}

KERNEL size_t encode_bits(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                          const struct tier *tier, unsigned bits)
{
    struct tier_lookup lookup = tier_lookup_of(tier);
    uint8x16_t values = vld1q_u8(lookup.values), code_of = vld1q_u8(lookup.codes);
    uint8_t *next = escaped;
    for (; groups > 0; groups--, bytes += TIER_GROUP) {
        uint8x16_t code[2];
        UNROLLED
        for (size_t half = 0; half < 2; half++) {
            uint8x16_t group = vld1q_u8(bytes + 16 * half), low = vandq_u8(group, vdupq_n_u8(15));
            code[half] =
                vandq_u8(vqtbl1q_u8(code_of, low), vceqq_u8(vqtbl1q_u8(values, low), group));
        }
        uint32_t escapes = UINT32_MAX;
        UNROLLED
        for (unsigned bit = 0; bit < bits; bit++, codes += TIER_WORD_BYTES) {
            uint32_t word = word_of(code, bit);
            memcpy(codes, &word, sizeof word);
            escapes &= ~word;
        }
        uint32_t counts = running_counts(escapes);
        UNROLLED
        for (size_t i = 0; i < TIER_GROUP; i += 8)
            vst1_u8(
                next + (uint8_t)(counts << 8 >> i),
                vtbl1_u8(vld1_u8(bytes + i), vcreate_u8(tier_packing[(uint8_t)(escapes >> i)])));
        next += counts >> 24;
    }
    return (size_t)(next - escaped);
}

KERNEL size_t decode_bits(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped,
                          size_t groups, const struct tier *tier, unsigned bits)
{
    uint8x8_t values = vld1_u8(tier->values);
    const uint8_t *next = escaped;
    for (; groups > 0; groups--, bytes += TIER_GROUP, codes += (size_t)bits * TIER_WORD_BYTES) {
        uint32_t escapes = UINT32_MAX;
        UNROLLED
        for (size_t bit = 0; bit < bits; bit++) {
            uint32_t word;
            memcpy(&word, codes + bit * TIER_WORD_BYTES, sizeof word);
            escapes &= ~word;
        }
        uint32_t counts = running_counts(escapes);
        UNROLLED
        for (size_t i = 0; i < TIER_GROUP; i += 8) {
            uint8x8_t code = vdup_n_u8(0);
            UNROLLED
            for (size_t bit = bits; bit-- > 0;)
                code = vsub_u8(vadd_u8(code, code),
                               vtst_u8(vld1_dup_u8(codes + bit * TIER_WORD_BYTES + i / 8),
                                       vget_low_u8(own_bits())));
            uint8x8_t others = vld1_u8(next + (uint8_t)(counts << 8 >> i));
            vst1_u8(bytes + i, vtbx1_u8(vtbl1_u8(values, code), others,
                                        vcreate_u8(tier_unpacking[(uint8_t)(escapes >> i)])));
        }
        next += counts >> 24;
    }
    return (size_t)(next - escaped);
}

static size_t encode(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                     const struct tier *tier)
{
    if (tier->bits == 1)
        return encode_bits(codes, escaped, bytes, groups, tier, 1);
    return tier->bits == 2 ? encode_bits(codes, escaped, bytes, groups, tier, 2)
                           : encode_bits(codes, escaped, bytes, groups, tier, 3);
}

static size_t decode(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped, size_t groups,
                     const struct tier *tier)
{
    if (tier->bits == 1)
        return decode_bits(bytes, codes, escaped, groups, tier, 1);
    return tier->bits == 2 ? decode_bits(bytes, codes, escaped, groups, tier, 2)
                           : decode_bits(bytes, codes, escaped, groups, tier, 3);
}

const struct tier_kernel *tier_kernel_neon(void)
{
    static const struct tier_kernel kernel = {encode, decode};
    return &kernel;
}

#else

const struct tier_kernel *tier_kernel_neon(void)
{
    return NULL;
}

#endif
