/* A sample has one window from each of several equal stretches. Its place in the stretch varies, or
 * every window could fall on the same columns of a matrix. */
#include "engine/chunk/sample.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

bool bytes_are_constant(const uint8_t *bytes, size_t size)
{
    return memcmp(bytes, bytes + 1, size - 1) == 0;
}

void sample_planes(struct sample *samples, const uint8_t *elements, size_t count,
                   struct planes_layout layout)
{
    size_t window = min_u64(count, SAMPLE_WINDOW);
    size_t windows = min_u64(count, SAMPLE_MOST) / window, stretch = count / windows;
    uint8_t rooms[PLANES_MAX][SAMPLE_WINDOW], *planes[PLANES_MAX];
    for (unsigned p = 0; p < layout.width; p++) {
        planes[p] = rooms[p];
        samples[p] = (struct sample){.total = (unsigned)(windows * window)};
    }
    for (size_t w = 0; w < windows; w++) {
        size_t scattered = (w * 40503 & 0xffff) * (stretch - window) >> 16;
        planes_split(planes, elements + (w * stretch + scattered) * layout.width, window, layout);
        for (unsigned p = 0; p < layout.width; p++) {
            samples[p].runs += (float)bytes_are_constant(planes[p], window) / (float)windows;
            for (size_t i = 0; i < window; i++)
                samples[p].counts[planes[p][i]]++;
        }
    }
}

float sample_entropy(const struct sample *sample, float enough)
{
    /* The collision entropy is a lower bound that needs one logarithm, and settles most noise. */
    uint32_t squares = 0;
    for (size_t i = 0; i < 256; i++)
        squares += (uint32_t)sample->counts[i] * sample->counts[i];
    float total = (float)sample->total, least = log2f(total * total / (float)squares);
    if (least >= enough)
        return least;
    float sum = 0;
    for (size_t i = 0; i < 256; i++)
        if (sample->counts[i] > 1)
            sum += (float)sample->counts[i] * log2f(sample->counts[i]);
    return log2f(total) - sum / total;
}
