/* Finding the twins that a source's manifest shows without any reading. */
#include "engine/sync/chunk_moves.h"

#include "base/map.h"

static int pair_move(struct chunk_move *move, struct map *by_location, struct map *by_checksum)
{
    const struct chunk *chunk = &move->source;
    struct location location = chunk_location(chunk);
    const struct chunk_move *first = map_get(by_location, &location, sizeof location);
    move->shares_source = first && chunk_compare(&first->source, chunk) != CHUNKS_DIFFER;
    if (move->shares_source) {
        move->twin = first->chunk;
        return CKPT_OK;
    }
    TRY(map_put(by_location, &location, sizeof location, move));
    struct chunk_move *like = map_get(by_checksum, &chunk->check, sizeof chunk->check);
    if (!like)
        return map_put(by_checksum, &chunk->check, sizeof chunk->check, move);
    like->may_have_twin = move->may_have_twin = true;
    return CKPT_OK;
}

int chunk_moves_pair(struct chunk_moves *moves)
{
    struct map by_location = {0}, by_checksum = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < moves->count; i++)
        rc = pair_move(&moves->items[i], &by_location, &by_checksum);
    map_free(&by_location);
    map_free(&by_checksum);
    return rc;
}

/* The first row of a source's bytes may have a twin of its own. */
void chunk_moves_follow_twins(struct chunk_moves *moves)
{
    VEC_EACH (move, moves)
        if (!chunk_move_has_arrived(move) && !move->shares_source)
            chunk_point_to(move->chunk, move->twin);
    VEC_EACH (move, moves)
        if (move->shares_source)
            chunk_point_to(move->chunk, move->twin);
}
