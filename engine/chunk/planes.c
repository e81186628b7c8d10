/* Splitting and merging in portable C. It defines the result, and finishes what SIMD leaves. */
#include "engine/chunk/planes.h"

#include <string.h>

/* Inlined with a constant width, which lets the compiler vectorise the loops for any CPU. */
#define KERNEL static inline __attribute__((always_inline))

KERNEL void split(uint8_t *const *planes, const uint8_t *restrict elements, size_t first,
                  size_t count, unsigned width, bool rotate)
{
    for (unsigned p = 0; p < width - 2; p++) {
        uint8_t *restrict plane = planes[p];
        for (size_t i = first; i < count; i++)
            plane[i] = elements[i * width + p];
    }
    uint8_t *restrict low = planes[width - 2], *restrict high = planes[width - 1];
    for (size_t i = first; i < count; i++) {
        unsigned top = elements[i * width + width - 2] | elements[i * width + width - 1] << 8;
        top = rotate ? top << 1 | top >> 15 : top;
        low[i] = (uint8_t)top;
        high[i] = (uint8_t)(top >> 8);
    }
}

KERNEL void merge(uint8_t *restrict elements, const uint8_t *const *planes, size_t first,
                  size_t count, unsigned width, bool rotate)
{
    const uint8_t *low = planes[width - 2], *high = planes[width - 1];
    for (size_t i = first; i < count; i++) {
#pragma GCC unroll 8
        for (unsigned p = 0; p < width - 2; p++)
            elements[i * width + p] = planes[p][i];
        unsigned top = low[i] | high[i] << 8;
        top = rotate ? top >> 1 | top << 15 : top;
        elements[i * width + width - 2] = (uint8_t)top;
        elements[i * width + width - 1] = (uint8_t)(top >> 8);
    }
}

void planes_split_portable(uint8_t *const *planes, const uint8_t *elements, size_t first,
                           size_t count, struct planes_layout layout)
{
    if (layout.width == 1)
        memcpy(planes[0] + first, elements + first, count - first);
    else if (layout.width == 2)
        split(planes, elements, first, count, 2, layout.rotate);
    else if (layout.width == 4)
        split(planes, elements, first, count, 4, layout.rotate);
    else
        split(planes, elements, first, count, 8, layout.rotate);
}

void planes_merge_portable(uint8_t *elements, const uint8_t *const *planes, size_t first,
                           size_t count, struct planes_layout layout)
{
    if (layout.width == 1)
        memcpy(elements + first, planes[0] + first, count - first);
    else if (layout.width == 2)
        merge(elements, planes, first, count, 2, layout.rotate);
    else if (layout.width == 4)
        merge(elements, planes, first, count, 4, layout.rotate);
    else
        merge(elements, planes, first, count, 8, layout.rotate);
}

void planes_split(uint8_t *const *planes, const uint8_t *elements, size_t count,
                  struct planes_layout layout)
{
    size_t done = planes_split_avx2(planes, elements, count, layout);
    planes_split_portable(planes, elements, done, count, layout);
}

void planes_merge(uint8_t *elements, const uint8_t *const *planes, size_t count,
                  struct planes_layout layout)
{
    size_t done = planes_merge_avx2(elements, planes, count, layout);
    planes_merge_portable(elements, planes, done, count, layout);
}
