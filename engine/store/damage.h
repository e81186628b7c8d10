/* Recording damage in the log, so that no later save builds on it, and clearing the record. */
#ifndef ENGINE_STORE_DAMAGE_H
#define ENGINE_STORE_DAMAGE_H

#include "base/map.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/store/list.h"

/* Deals with damage met while reading a checkpoint, which the thread's message describes. Objects
 * also vanish when a checkpoint is removed or repaired under its reader, and that gives
 * CKPT_ENOTFOUND. If the log cannot be read to tell, that is the error. Otherwise it records the
 * damage if it can, and gives CKPT_ECORRUPT with the same message. `mark` is false for damage that
 * does not keep the checkpoint from loading. */
int damage_report(ckpt_store *store, const struct list_item *item, const struct location *locations,
                  size_t count, bool mark);

/* The same, and keeps in `unrecorded` why the damage could not be recorded. */
int damage_record(struct failure *unrecorded, ckpt_store *store, const struct list_item *item,
                  const struct location *locations, size_t count, bool mark);

/* Records bad chunks that a save came across, without knowing whose they are. If the save has been
 * aborted, cleanup may rightly have taken them, and nothing is recorded. */
void damage_forbid_reuse(ckpt_store *store, struct uid save, const struct location *locations,
                         size_t count);

/* Marks the locations that the log has as damaged. */
int damage_list(struct map *locations, ckpt_store *store);

/* For a checkpoint whose every pack and chunk has been found good: clears its mark, and those of
 * the locations that it uses. A store of format 1 stays so, and only this handle learns of it. */
int damage_clear(ckpt_store *store, const struct list_item *item,
                 const struct manifest_reader *manifest);

#endif
