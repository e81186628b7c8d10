/* The chunks of a checkpoint that is being copied, and which of them are twins. */
#ifndef ENGINE_SYNC_CHUNK_MOVES_H
#define ENGINE_SYNC_CHUNK_MOVES_H

#include "engine/manifest/manifest.h"

/* A chunk of the manifest, which is rewritten in place, and where it lay in the source. */
struct chunk_move {
    struct chunk *chunk;
    struct chunk source;
    /* An equal chunk, whose location it takes; or `chunk` itself, if the destination had it. */
    const struct chunk *twin;
    const struct stored_piece *piece;
    bool settled, deferred;
    bool is_steady;     /* it is frozen, or was in an older checkpoint too */
    bool shares_source; /* its twin is the first row of the same stored bytes */
    bool may_have_twin; /* other stored bytes have its checksum */
};

struct chunk_moves {
    VEC_MEMBERS(struct chunk_move);
};

/* Sets the last two flags. */
int chunk_moves_pair(struct chunk_moves *moves);

/* Whether the row has a place of its own in the destination. */
static inline bool chunk_move_has_arrived(const struct chunk_move *move)
{
    return !move->deferred && (!move->twin || move->twin == move->chunk);
}

/* Once all have arrived that will. */
void chunk_moves_follow_twins(struct chunk_moves *moves);

#endif
