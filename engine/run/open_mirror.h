/* The last step of opening a run: its mirror. */
#ifndef ENGINE_RUN_OPEN_MIRROR_H
#define ENGINE_RUN_OPEN_MIRROR_H

#include "engine/run/run.h"

/* Collective, with or without a mirror. */
int run_open_mirror(ckpt_run *run, const ckpt_run_options *options);

/* Collective. Has each disk follow the mirror's removal of the run, before anything reads it. */
int run_follow_removal(ckpt_run *run);

#endif
