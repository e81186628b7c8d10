#include "base/copy.h"

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__

#include <emmintrin.h>

enum {
    LINE = 64,
    PREFETCH_AHEAD = 2048,
    SMALLEST_STREAMED = 16 << 10 /* below this, the fence at the end costs more than is saved */
};

void copy_bulk(void *restrict to, const void *restrict from, size_t size)
{
    uint8_t *out = to;
    const uint8_t *in = from;
    size_t done = 0;
    if (size >= SMALLEST_STREAMED) {
        done = -(uintptr_t)out % LINE;
        memcpy(out, in, done);
        for (; size - done >= PREFETCH_AHEAD; done += LINE) {
            __builtin_prefetch(in + done + PREFETCH_AHEAD);
#pragma GCC unroll 4
            for (size_t i = 0; i < LINE; i += sizeof(__m128i))
                _mm_stream_si128((void *)(out + done + i),
                                 _mm_loadu_si128((const void *)(in + done + i)));
        }
        /* Streamed stores are not ordered with the store that tells another thread of them. */
        _mm_sfence();
    }
    memcpy(out + done, in + done, size - done);
}

#else

void copy_bulk(void *restrict to, const void *restrict from, size_t size)
{
    memcpy(to, from, size);
}

#endif
