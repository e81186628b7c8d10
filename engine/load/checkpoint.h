/* The checkpoint handle: a ref resolved once, and the manifest that it led to. */
#ifndef ENGINE_LOAD_CHECKPOINT_H
#define ENGINE_LOAD_CHECKPOINT_H

#include "base/system.h"

#include <chunkpoint/chunkpoint.h>

int checkpoint_check(const ckpt_checkpoint *checkpoint);

/* Another reference to the handle, dropped by ckpt_checkpoint_close. */
ckpt_checkpoint *checkpoint_retain(ckpt_checkpoint *checkpoint);
ckpt_store *checkpoint_store(ckpt_checkpoint *checkpoint);

/* Reads the marked parts, or with NULL all, and reports any damage. */
int checkpoint_read_parts(ckpt_checkpoint *checkpoint, const bool *wanted,
                          const cancel_flag *cancel);

#endif
