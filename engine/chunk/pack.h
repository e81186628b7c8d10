/* A pack is one stored object that holds many chunks. It ends with an index of them, then the
 * index's size.
 *
 * Loads find chunks through manifests. The index lets a pack be understood without them. */
#ifndef ENGINE_CHUNK_PACK_H
#define ENGINE_CHUNK_PACK_H

#include "backends/storage.h"
#include "engine/manifest/manifest.h"

/* What a pack of this many chunks holds beside them. */
static inline size_t pack_overhead(size_t chunks)
{
    return PACK_FRAME_BYTES + chunks * CHUNK_ROW_BYTES;
}

/* Replaces `out` with those pack_overhead(count) bytes. */
int pack_encode_index(struct buffer *out, struct pack_id id, struct chunk *const *chunks,
                      size_t count);

/* CKPT_ECORRUPT unless a stored pack has the size that it should, and an index that accounts for
 * it. */
int pack_check_index(struct storage *storage, struct pack_ref pack, const cancel_flag *cancel);

#endif
