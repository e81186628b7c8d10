/* A store's background thread. After a change to the log, it deletes the objects that are no longer
 * needed and adds new chunks to the catalog. */
#ifndef ENGINE_STORE_BACKGROUND_H
#define ENGINE_STORE_BACKGROUND_H

#include "engine/store/store.h"

/* Asks for another pass, and returns at once. */
void background_wake(ckpt_store *store);

#endif
