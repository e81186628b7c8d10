/* The library's own rules, for a command line or a binding that must apply the same ones.
 *
 * Other programs have no need of this header. Its functions may be called from any thread, except
 * that one thread uses a run at a time. */
#ifndef CHUNKPOINT_BINDINGS_H
#define CHUNKPOINT_BINDINGS_H

#include <chunkpoint/chunkpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- What users type ---- */

/* "4GB", "1.5 GiB" or plain bytes, and "90s" or "1.5h". Any other text gives CKPT_EINVAL. */
CKPT_API int ckpt_size_parse(int64_t *bytes, const char *text);
CKPT_API int ckpt_duration_parse(int64_t *ms, const char *text);

/* "bf16", or another usual name of a dtype that an export can cast to. */
CKPT_API int ckpt_cast_parse(ckpt_dtype *dtype, const char *text);

/* ---- `only` and `strip` ---- */

typedef enum ckpt_match {
    CKPT_MATCH_NONE = 0,
    CKPT_MATCH_INSIDE = 1, /* only some of what is under the name is taken */
    CKPT_MATCH_WHOLE = 2
} ckpt_match;

/* A prefix takes the names that start with it. "model." also takes "model" itself. */
CKPT_API ckpt_match ckpt_name_match(const char *name, const char *const *prefixes, size_t count);

/* What is left of the name without the prefix and a dot or slash after that. It points into `name`,
 * and is all of it if the name does not start with the prefix. */
CKPT_API const char *ckpt_name_strip(const char *name, const char *prefix);

/* ---- An export's `dtype` ---- */

typedef struct ckpt_casts ckpt_casts;

/* Reads what the checkpoint knows of the dtypes that its tensors need. The checkpoint must stay
 * open until these are closed. */
CKPT_API int ckpt_casts_open(ckpt_casts **casts, ckpt_checkpoint *checkpoint, ckpt_dtype dtype);

/* The dtype in which to write a tensor of the checkpoint, or one that it left to its base. A part
 * of a quantized model gives CKPT_EINVAL. */
CKPT_API int ckpt_casts_choose(ckpt_dtype *written, const ckpt_casts *casts, const char *name,
                               ckpt_dtype stored, uint32_t ndim);
CKPT_API void ckpt_casts_close(ckpt_casts *casts);

/* Converts `count` elements between two of F16, BF16, F32 and F64, and rounds each once. The
 * buffers must not overlap. */
CKPT_API int ckpt_cast(void *out, ckpt_dtype to, const void *in, ckpt_dtype from, size_t count);

/* ---- Frozen tensors ---- */

/* The share of these pieces, all of one tensor, in its checksum. The shares of pieces that tile the
 * tensor add up, modulo 2^64, to the same sum however it is cut. Their rows must be contiguous, and
 * in host memory. */
CKPT_API int ckpt_pieces_sum(uint64_t *sum, const ckpt_piece *pieces, size_t count);

/* Finds the frozen tensors of `notes`, which is JSON as a save writes it (docs/format.md), among
 * the entries that a base holds. `depth` is 0 for a checkpoint's own base, 1 for that one's, and so
 * on.
 *
 * The table has a row for each `entry` that holds all or part of the tensor `name`, with the parts
 * in their order. `misfit` says why it cannot be that tensor after all. A base that could hold a
 * module in two places gives CKPT_EINVAL. */
CKPT_API int ckpt_base_find(ckpt_table **found, const char *notes, const ckpt_entry *held,
                            size_t count, unsigned depth);

/* Takes out of a tensor's name, in place, what PEFT's wrappers add to it. */
CKPT_API void ckpt_name_unwrap(char *name);

/* ---- Ranks ---- */

/* Collective. As ckpt_run_agree, and on success `*wanted` is 1 if it was set on any rank. */
CKPT_API int ckpt_run_vote(unsigned *wanted, ckpt_run *run, int status);

#ifdef __cplusplus
}
#endif

#endif
