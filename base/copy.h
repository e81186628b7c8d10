/* Copying in bulk, to memory that will not be read again soon. */
#ifndef BASE_COPY_H
#define BASE_COPY_H

#include <stddef.h>

/* As memcpy, but a large copy is written past the caches. That spares reading each line of `to`
 * before it is overwritten, which is a third of the traffic. The C library does the same only for
 * copies far larger than a chunk. */
void copy_bulk(void *restrict to, const void *restrict from, size_t size);

#endif
