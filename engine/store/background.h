/* The janitor: a thread that runs after a change, to give space back and index new chunks. */
#ifndef ENGINE_STORE_BACKGROUND_H
#define ENGINE_STORE_BACKGROUND_H

#include "engine/store/store.h"

/* Asks for another round, and returns at once. */
void background_wake(ckpt_store *store);

#endif
