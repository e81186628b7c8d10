/* The marker: the object that makes a folder or bucket a store. It gives the store's format
 * version, and says whether anything has been committed.
 *
 * It is rewritten in place, and of two writers that do so at once either may win. Both raise the
 * format, and the next commit of a new handle restores `has_commits`. */
#ifndef ENGINE_STORE_MARKER_H
#define ENGINE_STORE_MARKER_H

#include "engine/store/store.h"

/* Updates the handle's `format` and `has_commits`. */
int marker_read(ckpt_store *store, const cancel_flag *cancel);

/* Creates the marker of a new store, or replaces one that is damaged. */
int marker_create(ckpt_store *store, const cancel_flag *cancel);

/* Makes the first release refuse to write here. It comes before anything that only format 2 has. */
int marker_raise(ckpt_store *store, const cancel_flag *cancel);

/* Notes whether the log has a checkpoint, so that a copy which lacks it is not taken for empty. */
int marker_note_commits(ckpt_store *store, bool has_commits, const cancel_flag *cancel);

#endif
