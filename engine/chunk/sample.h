/* Samples of a chunk's byte planes, from which the writer chooses their stored forms. */
#ifndef ENGINE_CHUNK_SAMPLE_H
#define ENGINE_CHUNK_SAMPLE_H

#include "engine/chunk/planes.h"

enum {
    SAMPLE_WINDOW = 32, /* elements in a row */
    SAMPLE_MOST = 64 * SAMPLE_WINDOW
};

struct sample {
    uint16_t counts[256]; /* of each value */
    unsigned total;
    float runs; /* the share of windows that hold one repeated byte */
};

/* One for each plane of `count` elements, which are at least 1. */
void sample_planes(struct sample *samples, const uint8_t *elements, size_t count,
                   struct planes_layout layout);

/* The entropy of a byte, in bits. If that is `enough` or more, the result may be any such number.
 */
float sample_entropy(const struct sample *sample, float enough);

bool bytes_are_constant(const uint8_t *bytes, size_t size);

#endif
