/* Verifying again the checkpoints that are marked as damaged, since their objects may have been
 * restored. */
#ifndef ENGINE_STORE_DAMAGE_RECHECK_H
#define ENGINE_STORE_DAMAGE_RECHECK_H

#include "engine/store/store.h"

/* Reads to the log's end, and clears the marks that would wrongly keep "latest" or "best" from
 * naming a checkpoint. For any other address it only reads. */
int damage_recheck_for(ckpt_store *store, const char *address);

#endif
