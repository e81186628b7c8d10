/* The step that a resume and a watch share: putting an open checkpoint into the job. */
#ifndef ENGINE_LOAD_RESTORE_H
#define ENGINE_LOAD_RESTORE_H

#include "engine/load/internal.h"

/* Collective. Loads the pieces, and then calls `restore` if it is set, on all ranks or none. */
int checkpoint_restore_together(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count,
                                int (*restore)(void *, ckpt_checkpoint *), void *arg);

#endif
