/* A tier with AVX2: a group is one vector, and each word of its codes is a mask. */
#include "engine/chunk/tier.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,popcnt")))

/* Inlined with a constant number of bits. */
#define KERNEL static inline __attribute__((always_inline)) AVX2
#define UNROLLED _Pragma("GCC unroll 4")

KERNEL __m256i in_both_lanes(const uint8_t *table)
{
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
}

KERNEL __m128i load_eight(const void *bytes)
{
    return _mm_loadl_epi64(bytes);
}

KERNEL size_t encode_bits(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                          const struct tier *tier, int bits)
{
    struct tier_lookup lookup = tier_lookup_of(tier);
    __m256i values = in_both_lanes(lookup.values), code_of = in_both_lanes(lookup.codes);
    uint8_t *next = escaped;
    for (; groups > 0; groups--, bytes += TIER_GROUP) {
        __m256i group = _mm256_loadu_si256((const void *)bytes);
        __m256i low = _mm256_and_si256(group, _mm256_set1_epi8(15));
        __m256i code = _mm256_and_si256(_mm256_shuffle_epi8(code_of, low),
                                        _mm256_cmpeq_epi8(_mm256_shuffle_epi8(values, low), group));
        uint32_t escapes = UINT32_MAX;
        UNROLLED
        for (int bit = 0; bit < bits; bit++, codes += TIER_WORD_BYTES) {
            uint32_t word = (uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16(code, 7 - bit));
            memcpy(codes, &word, sizeof word);
            escapes &= ~word;
        }
        UNROLLED
        for (size_t i = 0; i < TIER_GROUP; i += 8) {
            uint8_t mask = (uint8_t)(escapes >> i);
            _mm_storel_epi64((void *)next, _mm_shuffle_epi8(load_eight(bytes + i),
                                                            load_eight(&tier_packing[mask])));
            next += __builtin_popcountll(mask);
        }
    }
    return (size_t)(next - escaped);
}

KERNEL size_t decode_bits(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped,
                          size_t groups, const struct tier *tier, int bits)
{
    __m256i values = _mm256_broadcastq_epi64(load_eight(tier->values));
    __m256i own_byte =
        _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    __m256i own_bit = _mm256_set1_epi64x((long long)0x8040201008040201);
    const uint8_t *next = escaped;
    for (; groups > 0; groups--, bytes += TIER_GROUP, codes += (size_t)bits * TIER_WORD_BYTES) {
        __m256i code = _mm256_setzero_si256();
        uint32_t escapes = UINT32_MAX;
        UNROLLED
        for (size_t bit = (size_t)bits; bit-- > 0;) {
            uint32_t word;
            memcpy(&word, codes + bit * TIER_WORD_BYTES, sizeof word);
            escapes &= ~word;
            __m256i spread = _mm256_shuffle_epi8(_mm256_set1_epi32((int)word), own_byte);
            __m256i minus_bit = _mm256_cmpeq_epi8(_mm256_and_si256(spread, own_bit), own_bit);
            code = _mm256_sub_epi8(_mm256_add_epi8(code, code), minus_bit);
        }
        __m128i eights[TIER_GROUP / 8];
        UNROLLED
        for (size_t i = 0; i < TIER_GROUP; i += 8) {
            uint8_t mask = (uint8_t)(escapes >> i);
            eights[i / 8] = _mm_shuffle_epi8(load_eight(next), load_eight(&tier_unpacking[mask]));
            next += __builtin_popcountll(mask);
        }
        __m256i others = _mm256_set_m128i(_mm_unpacklo_epi64(eights[2], eights[3]),
                                          _mm_unpacklo_epi64(eights[0], eights[1]));
        _mm256_storeu_si256((void *)bytes,
                            _mm256_or_si256(_mm256_shuffle_epi8(values, code), others));
    }
    return (size_t)(next - escaped);
}

static AVX2 size_t encode(uint8_t *codes, uint8_t *escaped, const uint8_t *bytes, size_t groups,
                          const struct tier *tier)
{
    if (tier->bits == 1)
        return encode_bits(codes, escaped, bytes, groups, tier, 1);
    return tier->bits == 2 ? encode_bits(codes, escaped, bytes, groups, tier, 2)
                           : encode_bits(codes, escaped, bytes, groups, tier, 3);
}

static AVX2 size_t decode(uint8_t *bytes, const uint8_t *codes, const uint8_t *escaped,
                          size_t groups, const struct tier *tier)
{
    if (tier->bits == 1)
        return decode_bits(bytes, codes, escaped, groups, tier, 1);
    return tier->bits == 2 ? decode_bits(bytes, codes, escaped, groups, tier, 2)
                           : decode_bits(bytes, codes, escaped, groups, tier, 3);
}

const struct tier_kernel *tier_kernel_avx2(void)
{
    static const struct tier_kernel kernel = {encode, decode};
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("popcnt") ? &kernel : NULL;
}

#else

const struct tier_kernel *tier_kernel_avx2(void)
{
    return NULL;
}

#endif
