/* What only the command line and the Python package need. It promises nothing: any release may
 * change or remove any of it.
 *
 * Its functions may be called from any thread, except that one thread uses a run at a time. */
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

/* ---- What users see ---- */

typedef struct ckpt_size_text {
    char text[24];
} ckpt_size_text;

/* In powers of 1000: "548 MB". */
CKPT_API ckpt_size_text ckpt_size_show(uint64_t bytes);

/* One line with a bar, the speed and the time left. `doing` starts it, as "Syncing" would. */
CKPT_API void ckpt_progress_show(char *line, size_t size, const ckpt_progress *progress,
                                 const char *doing);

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

/* ---- Loading together ---- */

enum {
    CKPT_SHARING_NONE = 0,  /* each rank reads its own pieces, unless the run gathers */
    CKPT_SHARING_HELPS = 1, /* ckpt_checkpoint_scatter reads less from remote storage */
    CKPT_SHARING_NEEDED = 2 /* it alone reaches the other nodes' disks */
};

/* Whether a scatter of a run's checkpoint would use the communicator's `exchange`, which a binding
 * may connect only then. It is the same on every rank. */
CKPT_API unsigned ckpt_checkpoint_sharing(const ckpt_checkpoint *checkpoint);

/* ---- Choosing who does the work ---- */

/* ckpt_store_import and ckpt_store_import_run in steps, for a caller that has to start another
 * program for PyTorch's formats. One thread uses an import at a time. */
typedef struct ckpt_import ckpt_import;

/* These check the arguments, and do no I/O. End with ckpt_import_submit or ckpt_import_discard. */
CKPT_API int ckpt_import_begin(ckpt_import **import, ckpt_store *store, const char *source,
                               const char *run, int64_t step, const ckpt_import_options *options);
CKPT_API int ckpt_import_begin_run(ckpt_import **import, ckpt_store *store, const char *source,
                                   const char *run, const ckpt_import_options *options);

/* Looks at the source, once at most, and stores nothing. The import goes on from what was listed
 * and read. Close the operation before any other use of the import, and if it failed, discard. */
CKPT_API int ckpt_import_look(ckpt_op **op, ckpt_import *import);

/* 1 if the look found weights in PyTorch's formats, else 0. A run's folders are judged by the names
 * of their files, so its import may yet do without a reader. */
CKPT_API unsigned ckpt_import_has_pickles(const ckpt_import *import);

/* Frees `import`, even on failure. */
CKPT_API int ckpt_import_submit(ckpt_op **op, ckpt_import *import);
CKPT_API void ckpt_import_discard(ckpt_import *import);

/* Checks what ckpt_checkpoint_export checks before it starts, and gives the format that it goes by.
 * CKPT_FORMAT_PT and CKPT_FORMAT_DCP are the caller's to write. CKPT_FORMAT_AUTO may remain, and is
 * then one of the others. For those two it also refuses to replace a base, and warns of NaN. */
CKPT_API int ckpt_export_choose(ckpt_export_format *format, ckpt_checkpoint *checkpoint,
                                const char *destination, const ckpt_export_options *options);

/* ---- Writing other formats ---- */

typedef struct ckpt_draft ckpt_draft;

/* For a program that writes a format itself, as the Python package does PyTorch's. Makes
 * a hidden place in which to write the file or folder that is to be at the path `destination`. Like
 * an export, it first clears what killed exports left on that path, and never one that is running.
 */
CKPT_API int ckpt_draft_open(ckpt_draft **draft, const char *destination);

/* Where to create it. The handle owns the text. */
CKPT_API const char *ckpt_draft_path(const ckpt_draft *draft);

/* Syncs it and puts it in the place of whatever is at the destination, whose parent must exist by
 * now. Files within a folder must have been synced. */
CKPT_API int ckpt_draft_commit(ckpt_draft *draft);

/* Removes the hidden place, and what it still holds. */
CKPT_API void ckpt_draft_close(ckpt_draft *draft);

/* ---- Reading weights in steps, and in PyTorch's formats ---- */

/* For the `flags` of ckpt_weights_options. */
enum {
    /* Open weights in PyTorch's own formats too. They have no entries: see ckpt_weights_pickles. */
    CKPT_WEIGHTS_PICKLES = 1 << 0
};

/* Downloads what one load of these whole tensors would, for a caller that loads them in steps. */
CKPT_API int ckpt_weights_prefetch(ckpt_op **op, ckpt_weights *weights, const char *const *names,
                                   size_t count);

/* The table that a ckpt_pickle_fn would be given, with no rows for safetensors. `local` is null
 * until the file has been fetched. */
CKPT_API int ckpt_weights_pickles(ckpt_table **table, ckpt_weights *weights);

/* Brings the file of that row to a local path, which lasts until the handle is closed: a Hub file
 * to the cache, and an object to TMPDIR. */
CKPT_API int ckpt_weights_fetch(ckpt_op **op, ckpt_weights *weights, size_t row);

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

/* ---- An export's `average` ---- */

typedef struct ckpt_average ckpt_average;

/* Starts to check that the checkpoints fit together, by `only`, `average` and the flag for the
 * base. The handle can be read once the operation has succeeded, and closed once that is closed. */
CKPT_API int ckpt_average_open(ckpt_op **op, ckpt_average **average, ckpt_checkpoint *checkpoint,
                               const ckpt_export_options *options);

/* 1 if the tensor of this stored name has a mean to read, and 0 if the first checkpoint's counts.
 */
CKPT_API unsigned ckpt_average_has(const ckpt_average *average, const char *name, int32_t rank);

/* Fills `out` with all of that mean, rounded once to `dtype`. */
CKPT_API int ckpt_average_read(ckpt_op **op, void *out, ckpt_dtype dtype,
                               const ckpt_average *average, const char *name, int32_t rank);
CKPT_API void ckpt_average_close(ckpt_average *average);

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
