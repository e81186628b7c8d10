/* Which dtype each tensor gets when an export is asked for one. */
#ifndef ENGINE_EXPORT_CASTS_H
#define ENGINE_EXPORT_CASTS_H

#include "engine/formats/layout.h"
#include "engine/weights/models.h"

/* What a checkpoint knows of its tensors' needs. */
struct cast_inputs {
    ckpt_checkpoint *checkpoint;
    const struct layout *imported;
    const struct model_notes *notes;
    const char *model; /* the prefix of one that is exported by itself, or NULL */
    ckpt_op *op;
    bool needs_roles; /* even if nothing is cast */
};

enum tensor_role {
    TENSOR_VALUES,   /* numbers that can be added up */
    TENSOR_COUNTS,   /* counters, positions, masks and the like */
    TENSOR_QUANTIZED /* weights, or a part of some, whose numbers are not their values */
};

/* Zero casts nothing. */
struct cast_rules {
    ckpt_dtype dtype;
    struct map kept;      /* the dtype that a tensor gets instead, by its stored name */
    struct map quantized; /* why a tensor is known to be, by its stored name */
    struct map quantized_prefixes;
    struct arena arena;
};

/* Free the rules after a failure too. */
int cast_rules_make(struct cast_rules *rules, const struct cast_inputs *inputs, ckpt_dtype dtype);

/* Goes by the entry's name, dtype and number of dimensions. Fails if it is quantized. */
int cast_rules_choose(ckpt_dtype *written, const struct cast_rules *rules,
                      const ckpt_entry *tensor);
enum tensor_role cast_rules_role(const struct cast_rules *rules, const ckpt_entry *tensor);
void cast_rules_free(struct cast_rules *rules);

#endif
