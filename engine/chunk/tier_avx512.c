/* A tier with AVX-512 VBMI2, which packs and unpacks bytes by a mask in one instruction. A vector
 * holds two groups, so a mask holds a word of each. */
#include "engine/chunk/tier.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <string.h>

#define AVX512 __attribute__((target("avx512bw,avx512vbmi2,popcnt")))

/* Inlined with a constant number of bits, and of groups. */
#define KERNEL static inline __attribute__((always_inline)) AVX512
#define UNROLLED _Pragma("GCC unroll 4")

KERNEL __m512i in_all_lanes(const uint8_t *table)
{
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
}

KERNEL uint64_t lanes_of(size_t groups)
{
    return groups == 2 ? UINT64_MAX : UINT32_MAX;
}

KERNEL size_t encode_vector(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                            __m512i values, __m512i code_of, size_t bits)
{
    __m512i vector = _mm512_maskz_loadu_epi8(lanes_of(groups), bytes);
    __m512i low = _mm512_and_si512(vector, _mm512_set1_epi8(15));
    __m512i code = _mm512_maskz_shuffle_epi8(
        _mm512_cmpeq_epi8_mask(_mm512_shuffle_epi8(values, low), vector), code_of, low);
    UNROLLED
    for (size_t bit = 0; bit < bits; bit++) {
        uint64_t words = _mm512_test_epi8_mask(code, _mm512_set1_epi8((char)(1 << bit)));
        UNROLLED
        for (size_t group = 0; group < groups; group++) {
            uint32_t word = (uint32_t)(words >> group * TIER_GROUP);
            memcpy(codes + (group * bits + bit) * TIER_WORD_BYTES, &word, sizeof word);
        }
    }
    uint64_t escapes = _mm512_mask_testn_epi8_mask(lanes_of(groups), code, code);
    _mm512_mask_storeu_epi8(escaped, lanes_of(groups),
                            _mm512_mask_compress_epi8(vector, escapes, vector));
    return (size_t)__builtin_popcountll(escapes);
}

KERNEL size_t decode_vector(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped,
                            size_t groups, __m512i values, size_t bits)
{
    __m512i code = _mm512_setzero_si512();
    uint64_t escapes = lanes_of(groups);
    UNROLLED
    for (size_t bit = 0; bit < bits; bit++) {
        uint64_t words = 0;
        UNROLLED
        for (size_t group = 0; group < groups; group++) {
            uint32_t word;
            memcpy(&word, codes + (group * bits + bit) * TIER_WORD_BYTES, sizeof word);
            words |= (uint64_t)word << group * TIER_GROUP;
        }
        escapes &= ~words;
        code = _mm512_mask_add_epi8(code, words, code, _mm512_set1_epi8((char)(1 << bit)));
    }
    _mm512_mask_storeu_epi8(
        bytes, lanes_of(groups),
        _mm512_mask_expand_epi8(_mm512_shuffle_epi8(values, code), escapes,
                                _mm512_maskz_loadu_epi8(lanes_of(groups), escaped)));
    return (size_t)__builtin_popcountll(escapes);
}

KERNEL size_t encode_bits(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                          const struct tier *tier, size_t bits)
{
    struct tier_lookup lookup = tier_lookup_of(tier);
    __m512i values = in_all_lanes(lookup.values), code_of = in_all_lanes(lookup.codes);
    size_t count = 0, at = 0;
    for (; at + 2 <= groups; at += 2)
        count += encode_vector(codes + at * bits * TIER_WORD_BYTES, escaped + count,
                               bytes + at * TIER_GROUP, 2, values, code_of, bits);
    if (at < groups)
        count += encode_vector(codes + at * bits * TIER_WORD_BYTES, escaped + count,
                               bytes + at * TIER_GROUP, 1, values, code_of, bits);
    return count;
}

KERNEL size_t decode_bits(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped,
                          size_t groups, const struct tier *tier, size_t bits)
{
    __m512i values = _mm512_broadcastq_epi64(_mm_loadl_epi64((const void *)tier->values));
    size_t count = 0, at = 0;
    for (; at + 2 <= groups; at += 2)
        count += decode_vector(bytes + at * TIER_GROUP, codes + at * bits * TIER_WORD_BYTES,
                               escaped + count, 2, values, bits);
    if (at < groups)
        count += decode_vector(bytes + at * TIER_GROUP, codes + at * bits * TIER_WORD_BYTES,
                               escaped + count, 1, values, bits);
    return count;
}

static AVX512 size_t encode(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                            const struct tier *tier)
{
    if (tier->bits == 1)
        return encode_bits(codes, escaped, bytes, groups, tier, 1);
    return tier->bits == 2 ? encode_bits(codes, escaped, bytes, groups, tier, 2)
                           : encode_bits(codes, escaped, bytes, groups, tier, 3);
}

static AVX512 size_t decode(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped,
                            size_t groups, const struct tier *tier)
{
    if (tier->bits == 1)
        return decode_bits(bytes, codes, escaped, groups, tier, 1);
    return tier->bits == 2 ? decode_bits(bytes, codes, escaped, groups, tier, 2)
                           : decode_bits(bytes, codes, escaped, groups, tier, 3);
}

const struct tier_kernel *tier_kernel_avx512(void)
{
    static const struct tier_kernel kernel = {encode, decode};
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2") ? &kernel
                                                                                       : NULL;
}

#else

const struct tier_kernel *tier_kernel_avx512(void)
{
    return NULL;
}

#endif
