/* Splitting and merging 32 elements at a time with AVX2.
 *
 * Parting even bytes from odd ones, log2(width) times over, turns `width` vectors of elements into
 * one vector of each plane; interleaving undoes it. AVX2 shuffles stay within 128-bit lanes, so the
 * low lanes carry the first 16 elements and the high lanes the other 16. */
#include "engine/chunk/planes.h"

#ifdef __x86_64__

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* Inlined with a constant width and unrolled, so that the arrays of vectors live in registers. */
#define KERNEL static inline __attribute__((always_inline)) AVX2
#define UNROLLED _Pragma("GCC unroll 8")

enum {
    LANE = 16,
    VECTOR = 32
};

KERNEL void deinterleave(__m256i *v, size_t width)
{
    __m256i parted[PLANES_MAX], even = _mm256_set1_epi16(0xff);
    UNROLLED
    for (size_t i = 0; i < width / 2; i++) {
        __m256i a = v[2 * i], b = v[2 * i + 1];
        parted[i] = _mm256_packus_epi16(_mm256_and_si256(a, even), _mm256_and_si256(b, even));
        parted[width / 2 + i] =
            _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8));
    }
    UNROLLED
    for (size_t i = 0; i < width; i++)
        v[i] = parted[i];
}

KERNEL void interleave(__m256i *v, size_t width)
{
    __m256i mixed[PLANES_MAX];
    UNROLLED
    for (size_t i = 0; i < width / 2; i++) {
        mixed[2 * i] = _mm256_unpacklo_epi8(v[i], v[width / 2 + i]);
        mixed[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[width / 2 + i]);
    }
    UNROLLED
    for (size_t i = 0; i < width; i++)
        v[i] = mixed[i];
}

/* Shifts each byte left by one, bringing in the top bit of its partner. */
KERNEL __m256i shift_left(__m256i bytes, __m256i partner)
{
    __m256i minus_carry = _mm256_cmpgt_epi8(_mm256_setzero_si256(), partner);
    return _mm256_sub_epi8(_mm256_add_epi8(bytes, bytes), minus_carry);
}

/* Shifts each byte right by one, bringing in the bottom bit of its partner. */
KERNEL __m256i shift_right(__m256i bytes, __m256i partner)
{
    __m256i kept = _mm256_set1_epi8(0x7f);
    return _mm256_or_si256(_mm256_and_si256(kept, _mm256_srli_epi16(bytes, 1)),
                           _mm256_andnot_si256(kept, _mm256_slli_epi16(partner, 7)));
}

KERNEL size_t split(uint8_t *const *restrict planes, const uint8_t *elements, size_t count,
                    size_t width, bool rotate)
{
    size_t done = 0;
    for (; count - done >= VECTOR; done += VECTOR) {
        const uint8_t *from = elements + done * width;
        __m256i v[PLANES_MAX];
        UNROLLED
        for (size_t i = 0; i < width; i++) {
            __m128i low = _mm_loadu_si128((const void *)(from + i * LANE));
            __m128i high = _mm_loadu_si128((const void *)(from + (width + i) * LANE));
            v[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
        }
        UNROLLED
        for (size_t parts = 1; parts < width; parts *= 2)
            deinterleave(v, width);
        if (rotate) {
            __m256i low = v[width - 2], high = v[width - 1];
            v[width - 2] = shift_left(low, high);
            v[width - 1] = shift_left(high, low);
        }
        UNROLLED
        for (size_t p = 0; p < width; p++)
            _mm256_storeu_si256((void *)(planes[p] + done), v[p]);
    }
    return done;
}

KERNEL size_t merge(uint8_t *restrict elements, const uint8_t *const *planes, size_t count,
                    size_t width, bool rotate)
{
    size_t done = 0;
    for (; count - done >= VECTOR; done += VECTOR) {
        uint8_t *to = elements + done * width;
        __m256i v[PLANES_MAX];
        UNROLLED
        for (size_t p = 0; p < width; p++)
            v[p] = _mm256_loadu_si256((const void *)(planes[p] + done));
        if (rotate) {
            __m256i low = v[width - 2], high = v[width - 1];
            v[width - 2] = shift_right(low, high);
            v[width - 1] = shift_right(high, low);
        }
        UNROLLED
        for (size_t parts = 1; parts < width; parts *= 2)
            interleave(v, width);
        UNROLLED
        for (size_t i = 0; i < width; i += 2)
            _mm256_storeu_si256((void *)(to + i * LANE),
                                _mm256_permute2x128_si256(v[i], v[i + 1], 0x20));
        UNROLLED
        for (size_t i = 0; i < width; i += 2)
            _mm256_storeu_si256((void *)(to + (width + i) * LANE),
                                _mm256_permute2x128_si256(v[i], v[i + 1], 0x31));
    }
    return done;
}

static AVX2 size_t split_any(uint8_t *const *planes, const uint8_t *elements, size_t count,
                             struct planes_layout layout)
{
    if (layout.width == 2)
        return split(planes, elements, count, 2, layout.rotate);
    if (layout.width == 4)
        return split(planes, elements, count, 4, layout.rotate);
    return layout.width == 8 ? split(planes, elements, count, 8, layout.rotate) : 0;
}

static AVX2 size_t merge_any(uint8_t *elements, const uint8_t *const *planes, size_t count,
                             struct planes_layout layout)
{
    if (layout.width == 2)
        return merge(elements, planes, count, 2, layout.rotate);
    if (layout.width == 4)
        return merge(elements, planes, count, 4, layout.rotate);
    return layout.width == 8 ? merge(elements, planes, count, 8, layout.rotate) : 0;
}

size_t planes_split_avx2(uint8_t *const *planes, const uint8_t *elements, size_t count,
                         struct planes_layout layout)
{
    return __builtin_cpu_supports("avx2") ? split_any(planes, elements, count, layout) : 0;
}

size_t planes_merge_avx2(uint8_t *elements, const uint8_t *const *planes, size_t count,
                         struct planes_layout layout)
{
    return __builtin_cpu_supports("avx2") ? merge_any(elements, planes, count, layout) : 0;
}

#else

size_t planes_split_avx2(uint8_t *const *planes, const uint8_t *elements, size_t count,
                         struct planes_layout layout)
{
    (void)planes, (void)elements, (void)count, (void)layout;
    return 0;
}

size_t planes_merge_avx2(uint8_t *elements, const uint8_t *const *planes, size_t count,
                         struct planes_layout layout)
{
    (void)elements, (void)planes, (void)count, (void)layout;
    return 0;
}

#endif
