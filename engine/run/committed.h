/* What follows for a job once one of its saves has committed. */
#ifndef ENGINE_RUN_COMMITTED_H
#define ENGINE_RUN_COMMITTED_H

#include "engine/run/run.h"

/* On every rank, before the save's operation ends. */
void run_note_commit(ckpt_run *run, const struct save_request *request, ckpt_op *op,
                     int64_t submitted_us);

#endif
