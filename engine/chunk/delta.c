/* Making and applying deltas. Most changes to a weight are one unit in its last place, so each is a
 * pair of bytes, and the rare large one is spelled out after its pair. */
#include "engine/chunk/delta.h"

#include "base/memory.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    GROUP = 64,
    BLOCK = 64 * GROUP,
    PREFETCH_AHEAD = 2048,
    LONGEST_GAP = 255,
    ESCAPE = 0x80,
    /* A stretch that changes more than the rest does not end the attempt, unless it is this long.
     */
    PATIENCE_BYTES = 64 << 10
};

/* Inlined with a constant width. */
#define KERNEL static inline __attribute__((always_inline))

KERNEL uint64_t load(const uint8_t *bytes, size_t width)
{
    uint64_t value = 0;
    memcpy(&value, bytes, width);
    return value;
}

/* A bit for each of up to GROUP bytes. */
KERNEL uint64_t differing(const uint8_t *a, const uint8_t *b, size_t size)
{
    uint64_t mask = 0;
#ifdef __SSE2__
    if (size == GROUP) {
#pragma GCC unroll 4
        for (size_t i = 0; i < GROUP; i += sizeof(__m128i))
            mask |=
                (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(_mm_loadu_si128((const void *)(a + i)),
                                                           _mm_loadu_si128((const void *)(b + i))))
                << i;
        return ~mask;
    }
#endif
    for (size_t word = 0; word < size; word += sizeof mask) {
        size_t end = min_u64(size, word + sizeof mask);
        if (end - word < sizeof mask || memcmp(a + word, b + word, sizeof mask) != 0)
            for (size_t i = word; i < end; i++)
                mask |= (uint64_t)(a[i] != b[i]) << i;
    }
    return mask;
}

KERNEL uint8_t *put_change(uint8_t *out, size_t gap, uint64_t difference, size_t width)
{
    for (; gap > LONGEST_GAP; gap -= LONGEST_GAP) {
        *out++ = LONGEST_GAP;
        *out++ = 0;
    }
    bool is_small =
        ((difference + INT8_MAX) & UINT64_MAX >> (64 - 8 * width)) <= 2 * (uint64_t)INT8_MAX;
    *out++ = (uint8_t)gap;
    *out++ = is_small ? (uint8_t)difference : ESCAPE;
    return is_small ? out : mempcpy(out, &difference, max_u64(width, 2));
}

struct changed_group {
    size_t first;
    uint64_t mask; /* a bit for the first byte of each element that differs */
};

/* Changes are scattered at random, so this does not branch on them. */
KERNEL size_t find_changes(struct changed_group *groups, struct delta_versions versions,
                           size_t first, size_t width)
{
    size_t count = 0;
    for (size_t end = min_u64(first + BLOCK, versions.size); first < end; first += GROUP) {
        __builtin_prefetch(versions.before + first + PREFETCH_AHEAD);
        __builtin_prefetch(versions.after + first + PREFETCH_AHEAD);
        uint64_t mask =
            differing(versions.before + first, versions.after + first, min_u64(GROUP, end - first));
        for (size_t half = width / 2; half > 0; half /= 2)
            mask |= mask >> half;
        groups[count] =
            (struct changed_group){first, mask & UINT64_MAX / ((UINT64_C(1) << width) - 1)};
        count += mask != 0;
    }
    return count;
}

KERNEL size_t make(uint8_t *delta, size_t limit, struct delta_versions versions, size_t width)
{
    uint8_t *out = delta;
    *out++ = (uint8_t)width;
    *out++ = 0;
    struct changed_group groups[BLOCK / GROUP];
    for (size_t first = 0, last = 0; first < versions.size; first += BLOCK) {
        size_t count = find_changes(groups, versions, first, width);
        for (struct changed_group *group = groups; group < groups + count;
             group += group->mask == 0) {
            size_t at = group->first + (size_t)__builtin_ctzll(group->mask);
            group->mask &= group->mask - 1;
            out = put_change(out, (at - last) / width,
                             load(versions.after + at, width) - load(versions.before + at, width),
                             width);
            last = at;
        }
        if ((size_t)(out - delta) * versions.size >
            limit * min_u64(first + PATIENCE_BYTES, versions.size))
            return 0;
    }
    return (size_t)(out - delta);
}

size_t delta_make(uint8_t *delta, size_t limit, struct delta_versions versions)
{
    if (versions.size % versions.width != 0)
        return 0;
    if (versions.width <= 2)
        return versions.width == 1 ? make(delta, limit, versions, 1)
                                   : make(delta, limit, versions, 2);
    return versions.width == 4 ? make(delta, limit, versions, 4) : make(delta, limit, versions, 8);
}

KERNEL void add_at(uint8_t *element, uint64_t difference, size_t width)
{
    uint64_t value = load(element, width) + difference;
    memcpy(element, &value, width);
}

/* Whether any of four pairs escapes. */
KERNEL bool has_escape(uint64_t pairs)
{
    const uint64_t ones = UINT64_MAX / UINT16_MAX;
    return (((pairs >> 8 & 0xff * ones) ^ ESCAPE * ones) - ones) & 0x8000 * ones;
}

KERNEL bool add_as(uint8_t *restrict bytes, size_t size, ckpt_bytes delta, uint64_t sign,
                   size_t width)
{
    const uint8_t *in = (const uint8_t *)delta.data + DELTA_EMPTY_BYTES,
                  *end = (const uint8_t *)delta.data + delta.size;
    for (size_t at = 0; in < end;) {
        if (end - in >= 8 && at + (4 * (size_t)LONGEST_GAP + 1) * width <= size &&
            !has_escape(load(in, 8))) {
            uint64_t pairs = load(in, 8);
#pragma GCC unroll 4
            for (size_t i = 0; i < 64; i += 16) {
                at += (uint8_t)(pairs >> i) * width;
                add_at(bytes + at, sign * (uint64_t)(int8_t)(pairs >> (i + 8)), width);
            }
            in += 8;
            continue;
        }
        at += in[0] * width;
        uint64_t difference = (uint64_t)(int8_t)in[1];
        in += 2;
        if (__builtin_expect(in[-1] == ESCAPE, 0)) {
            if ((size_t)(end - in) < max_u64(width, 2))
                return false;
            difference = load(in, width);
            in += max_u64(width, 2);
        }
        if (at + width > size)
            return false;
        add_at(bytes + at, sign * difference, width);
    }
    return true;
}

KERNEL bool add(uint8_t *bytes, size_t size, ckpt_bytes delta, uint64_t sign)
{
    if (delta.size < DELTA_EMPTY_BYTES || delta.size % 2 != 0)
        return false;
    switch (load(delta.data, DELTA_EMPTY_BYTES)) {
    case 1:
        return add_as(bytes, size, delta, sign, 1);
    case 2:
        return add_as(bytes, size, delta, sign, 2);
    case 4:
        return add_as(bytes, size, delta, sign, 4);
    case 8:
        return add_as(bytes, size, delta, sign, 8);
    default:
        return false;
    }
}

bool delta_apply(uint8_t *bytes, size_t size, ckpt_bytes delta)
{
    return add(bytes, size, delta, 1);
}

bool delta_revert(uint8_t *bytes, size_t size, ckpt_bytes delta)
{
    return add(bytes, size, delta, UINT64_MAX);
}
