/* Opening a run: its ranks connect, check that they mean the same run, and find out who can see
 * the store. */
#ifndef ENGINE_RUN_OPEN_H
#define ENGINE_RUN_OPEN_H

#include "engine/run/run.h"

/* A run for one import or attachment. It does no I/O. */
int run_new_private(ckpt_run **out, ckpt_store *store, const char *name);

#endif
