/* The crew of a gather: which ranks have a seat at the store, and which of those are hubs, through
 * which all the data passes. */
#ifndef ENGINE_GATHER_WRITERS_H
#define ENGINE_GATHER_WRITERS_H

#include "base/memory.h"

/* What a rank says of itself. */
typedef struct presence {
    uint64_t node; /* equal for ranks on one machine */
    uint64_t sees_store;
} presence;

typedef VEC(uint32_t) rank_list;

/* Both lists rise, and start with rank 0. Zero is empty. */
typedef struct crew {
    rank_list seats, hubs;
} crew;

/* Takes `hub_count` hubs spread evenly over the seats, or with 0 each node's first seat. */
int crew_choose(crew *out, const presence *all, uint32_t world_size, uint64_t hub_count);
void crew_free(crew *chosen);

/* The place of a rank in a list, or the list's count if it has none. */
size_t rank_list_find(const rank_list *list, uint32_t rank);

#endif
