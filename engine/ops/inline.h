/* Saves and loads done as one stage of a larger operation, such as an import or an export.
 *
 * They run on the calling thread, count towards the operation's progress and obey its cancel flag.
 */
#ifndef ENGINE_OPS_INLINE_H
#define ENGINE_OPS_INLINE_H

#include "engine/ops/op.h"

/* Another reference to a handle, dropped by its close function. */
ckpt_store *store_retain(ckpt_store *store);
ckpt_checkpoint *checkpoint_retain(ckpt_checkpoint *checkpoint);

/* Queues a line for ckpt_store_next_warning. */
void store_warn(ckpt_store *store, const char *format, ...) __attribute__((format(printf, 2, 3)));
ckpt_store *checkpoint_store(ckpt_checkpoint *checkpoint);

/* ckpt_save_begin on a private run opened with CKPT_RUN_IMPORT. It checks and copies its arguments,
 * and does no I/O. */
int save_begin_import(ckpt_save **save, ckpt_store *store, const char *run, int64_t step,
                      const ckpt_save_options *options);

/* Likewise, for files to be attached to the checkpoint at `address`. */
int save_begin_attachment(ckpt_save **save, ckpt_store *store, const char *address,
                          const char *name);

/* Writes and commits such a save, sets the operation's id, and frees the save. */
int save_run_inline(ckpt_save *save, ckpt_op *op);

/* Fills the load's pieces, and frees the load. */
int load_run_inline(ckpt_load *load, ckpt_op *op);

#endif
