/* Loads done as one stage of a larger operation, such as an export.
 *
 * They run on the calling thread, count towards the operation's progress and obey its cancel flag.
 */
#ifndef ENGINE_LOAD_LOAD_H
#define ENGINE_LOAD_LOAD_H

#include "engine/store/op.h"

/* Fills the load's pieces, and frees the load. */
int load_run_inline(ckpt_load *load, ckpt_op *op);

#endif
