/* The janitor: a thread that runs after a change, to give space back and index new chunks. */
#ifndef ENGINE_OPS_JANITOR_H
#define ENGINE_OPS_JANITOR_H

#include "engine/ops/store.h"

/* Asks for another round, and returns at once. */
void janitor_wake(ckpt_store *store);

#endif
