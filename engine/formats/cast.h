/* Conversion between F16, BF16, F32 and F64.
 *
 * A value is rounded once, to nearest with ties to even. Subnormals, infinities and signed zeros
 * are kept, and a NaN stays a NaN. */
#ifndef ENGINE_FORMATS_CAST_H
#define ENGINE_FORMATS_CAST_H

#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

bool cast_supports(ckpt_dtype dtype);

/* Fails for any other dtype. */
int cast_check(ckpt_dtype dtype);

/* Such as "bfloat16", for a dtype that is supported. */
const char *cast_torch_name(ckpt_dtype dtype);

/* The dtypes differ. The buffers need no alignment, and do not overlap. */
void cast_elements(void *out, ckpt_dtype to, const void *in, ckpt_dtype from, size_t count);

/* Converts from the route's first dtype to each of the others in turn, of which any may be 0 or a
 * repeat. */
void cast_through(void *out, const void *in, const ckpt_dtype *route, size_t length, size_t count);

#endif
