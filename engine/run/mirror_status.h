/* A job's last wait for its mirror. */
#ifndef ENGINE_RUN_MIRROR_STATUS_H
#define ENGINE_RUN_MIRROR_STATUS_H

#include "engine/run/run.h"

/* Collective on node-local disks, if the job has saved. It then brings the last edits to every disk
 * too, with or without a mirror. */
int mirror_await_at_close(ckpt_run *run);

#endif
