/* Tensors that an export computes: the mean of stored tensors, each with its LoRA updates. They are
 * summed in F64, a window at a time, and rounded once. */
#ifndef ENGINE_WEIGHTS_BLEND_H
#define ENGINE_WEIGHTS_BLEND_H

#include "engine/weights/tensor_source.h"

enum {
    BLEND_WINDOW_BYTES = 128 << 20 /* of sums */
};

/* Elements of a stored entry, and their place in a tensor that is exported. */
struct stored_range {
    const struct tensor_source *source;
    const ckpt_entry *entry;
    uint64_t first, count; /* in the entry */
    uint64_t start;        /* in the tensor */
    /* For a base's entry, the dtypes that the saving job had put it through first, or 0. */
    ckpt_dtype via, held;
};

struct blend_term {
    struct stored_range range;
    double weight;
    struct blend_term *next;
};

/* scale * B A, or its transpose. A has the rank as its first dimension, and B as its second. */
struct lora_update {
    const struct tensor_source *source;
    const ckpt_entry *a, *b; /* without A, B is a bias */
    double scale;
    bool is_transposed;
    uint64_t first; /* the element of it that the tensor starts at */
    struct lora_update *next;
};

/* The sum of the terms and updates, over `divisor`. */
struct blend {
    struct blend_term *terms;
    struct lora_update *updates;
    double divisor;
};

/* Whether such tensors can be blended, and if so the bytes that an element's sum takes. */
size_t blend_sum_bytes(ckpt_dtype dtype);

/* A range of a blend's elements, and what takes them as bytes of `dtype`. */
struct blend_output {
    const struct blend *blend;
    uint64_t first, count;
    ckpt_dtype dtype;
    ckpt_stream_fn stream;
    void *stream_arg;
};

/* Zero it, then set the first two. */
struct blender {
    ckpt_op *op;
    unsigned threads;
    struct pages sums;
};

/* The outputs' sums must fit in a window. */
int blender_run(struct blender *blender, const struct blend_output *outputs, size_t count);
void blender_free(struct blender *blender);

/* What blender_run reads for the terms of these elements, and adds to the operation's total. */
uint64_t blend_stored_bytes(const struct blend *blend, uint64_t first, uint64_t count);

/* A piece for those of the tensor's elements from `first` on that the range has. Returns where they
 * start in the tensor. The piece's count is 0 if there are none. */
uint64_t stored_range_piece(ckpt_piece *piece, const struct stored_range *range, uint64_t first,
                            uint64_t count);

#endif
