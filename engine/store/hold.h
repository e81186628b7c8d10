/* Giving up on a save whose writer has fallen silent. A save that has written the root of its
 * manifest may be a whole checkpoint, so it is held: kept, with every pack that it names, until its
 * run commits a higher step or a person removes it. Any other is aborted. */
#ifndef ENGINE_STORE_HOLD_H
#define ENGINE_STORE_HOLD_H

#include "engine/store/uncommitted.h"

/* For a save that is open, or that the log has never heard of. `*outcome` is the record appended.
 */
int hold_or_abort(enum record_kind *outcome, ckpt_store *store, struct uid save,
                  const cancel_flag *cancel);

/* Holds the saves among these objects that the log has never heard of. */
int hold_unknown(ckpt_store *store, const struct object_list *objects, const cancel_flag *cancel);

/* As uncommitted_each, for the open and unknown saves that cleanup would hold. */
int hold_each_unrecorded(ckpt_store *store, const struct object_list *objects, uncommitted_fn visit,
                         void *arg);

/* Holds those of them that an address names by step or id. */
int hold_named(ckpt_store *store, const char *address);

#endif
