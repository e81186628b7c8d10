/* Saves done as one stage of a larger operation, such as an import.
 *
 * They run on the calling thread, count towards the operation's progress and obey its cancel flag.
 */
#ifndef ENGINE_SAVE_SAVE_H
#define ENGINE_SAVE_SAVE_H

#include "engine/store/op.h"

/* ckpt_save_begin on a private run opened with CKPT_RUN_IMPORT. It checks and copies its arguments,
 * and does no I/O. */
int save_begin_import(ckpt_save **save, ckpt_store *store, const char *run, int64_t step,
                      const ckpt_save_options *options);

/* Likewise, for files to be attached to the checkpoint at `address`. */
int save_begin_attachment(ckpt_save **save, ckpt_store *store, const char *address,
                          const char *name);

/* Writes and commits such a save, sets the operation's id, and frees the save. */
int save_run_inline(ckpt_save *save, ckpt_op *op);

#endif
