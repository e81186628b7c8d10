/* What a load's destinations hold already, judged by their bytes.
 *
 * A destination that has all of a chunk's bytes is told by the chunk's checksum, or by that of an
 * earlier version in its chain. For one that has only some of them there is no stored checksum, so
 * the store's handle notes one whenever it fills such a part. */
#ifndef ENGINE_LOAD_HELD_H
#define ENGINE_LOAD_HELD_H

#include "engine/load/internal.h"

/* Drops the fetches whose destinations are equal, and sets `held_links` for those that are behind.
 */
int held_judge(ckpt_load *load, struct fetch_list *wanted);

/* A read request's `recall`, for a load. */
int held_recall(void *load, const struct fetch *fetch, uint8_t *bytes, struct holding *holding);

/* For a chunk that has been delivered. */
void held_note(ckpt_load *load, const struct fetch *fetch, const uint8_t *raw);

#endif
