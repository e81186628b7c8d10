/* What follows for a disk when its run's mirror has removed that run. */
#ifndef ENGINE_ADMIN_REMOVE_RUN_H
#define ENGINE_ADMIN_REMOVE_RUN_H

#include "engine/store/store.h"

/* Removes the run from the disk too, if it was removed everywhere and the mirror had heard of the
 * last job that saved it here. Any other run with a history that the mirror has removed gives
 * CKPT_ECONFLICT, since only a person can say which side is right. */
int remove_run_after_mirror(bool *is_removed, ckpt_store *disk, ckpt_store *mirror, const char *run,
                            const cancel_flag *cancel);

#endif
