/* Appending a record together with what follows from it: the catalog, and cleanup. */
#ifndef ENGINE_STORE_CHANGE_H
#define ENGINE_STORE_CHANGE_H

#include "engine/store/store.h"

/* For a record that only says what storage shows. If the store may not be written to, or without
 * `appends`, it is applied to this handle's state alone. */
int store_append_or_apply(ckpt_store *store, bool appends, log_compose_fn compose, void *arg,
                          const cancel_flag *cancel);

/* store_append, then store_after_change. */
int store_change(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel);

/* What follows a change: brings the catalog up to date if it can, and wakes the background
 * thread. */
void store_after_change(ckpt_store *store);

#endif
