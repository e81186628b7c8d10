/* Finding NaN by its bits. */
#ifndef ENGINE_TENSOR_NAN_H
#define ENGINE_TENSOR_NAN_H

#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

bool dtype_has_nan(ckpt_dtype dtype);

/* Whole elements, at any alignment. */
bool nan_find(ckpt_dtype dtype, const uint8_t *bytes, size_t size);

#endif
