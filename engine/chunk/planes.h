/* Byte planes: plane p holds byte p of every element, so that bytes alike in kind lie together. */
#ifndef ENGINE_CHUNK_PLANES_H
#define ENGINE_CHUNK_PLANES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PLANES_MAX = 8
};

struct planes_layout {
    unsigned width; /* bytes in an element, and so planes: 1, 2, 4 or 8 */
    /* Rotate each element's top 16 bits left by one, which gives the exponent of a bf16 or an f32
     * the top plane to itself. Lower bytes stay as they are, so those of an upcast bf16 stay zero.
     * Needs a width of 2 or more. */
    bool rotate;
};

/* From its stored bytes. Returns whether they are valid. */
static inline bool planes_layout_read(struct planes_layout *out, unsigned width, unsigned rotate)
{
    *out = (struct planes_layout){.width = width, .rotate = rotate == 1};
    return (width == 1 || width == 2 || width == 4 || width == 8) && rotate <= (width > 1);
}

/* These take `count` elements at any alignment, and use SIMD where the CPU has it. */
void planes_split(uint8_t *const *planes, const uint8_t *elements, size_t count,
                  struct planes_layout layout);
void planes_merge(uint8_t *elements, const uint8_t *const *planes, size_t count,
                  struct planes_layout layout);

/* The portable twins, for elements `first` up to `count`. */
void planes_split_portable(uint8_t *const *planes, const uint8_t *elements, size_t first,
                           size_t count, struct planes_layout layout);
void planes_merge_portable(uint8_t *elements, const uint8_t *const *planes, size_t first,
                           size_t count, struct planes_layout layout);

/* These return how many leading elements they did: whole vectors, or none without AVX2. */
size_t planes_split_avx2(uint8_t *const *planes, const uint8_t *elements, size_t count,
                         struct planes_layout layout);
size_t planes_merge_avx2(uint8_t *elements, const uint8_t *const *planes, size_t count,
                         struct planes_layout layout);

#endif
