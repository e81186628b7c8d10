/* Capturing a save's data, from the rank's own memory or by a gather, while its writing starts. */
#ifndef ENGINE_SAVE_CAPTURE_H
#define ENGINE_SAVE_CAPTURE_H

#include "engine/save/internal.h"

/* Cuts the pieces into chunks, and provides a ring for those that must be staged. The save is then
 * IN_PLACE or STAGED. After a failure it is still DESCRIBING, and has no ring. */
int capture_lay_out(ckpt_save *save);

/* Starts the run's operation, and returns once the caller may change its data. */
int capture_run(ckpt_save *save);

#endif
