/* The tensors that transformers holds in F32 although it is asked for another dtype, by a config's
 * model_type. It is for weights that come without a save's notes. No I/O. */
#ifndef ENGINE_FORMATS_ARCHITECTURES_H
#define ENGINE_FORMATS_ARCHITECTURES_H

#include "base/memory.h"

#include <chunkpoint/chunkpoint.h>

/* Each item is a list of parts of names, with spaces between them. Zero is empty. */
struct float32_parts {
    VEC_MEMBERS(const char *);
};

/* Adds those that stay F32 in a model of this type and dtype. */
int architecture_add_parts(struct float32_parts *parts, const char *model_type, ckpt_dtype dtype);

/* As in transformers, a part may be anywhere in the name. */
bool architecture_has_part(const struct float32_parts *parts, const char *name);

/* Whether some linear layers of such a model are Conv1D, which holds its weight transposed, and
 * whether the tensor of that name is in one of those. */
bool architecture_has_conv1d(const char *model_type);
bool architecture_is_conv1d(const char *name);

#endif
