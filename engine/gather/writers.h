/* The writer set of a gather. The part ranks are those that see the store, and each writes a part
 * of the manifest. The writers are those of them through which all the data passes. */
#ifndef ENGINE_GATHER_WRITERS_H
#define ENGINE_GATHER_WRITERS_H

#include "base/memory.h"

/* What a rank says of itself. */
struct rank_info {
    uint64_t node; /* equal for ranks on one machine */
    uint64_t sees_store;
};

struct rank_list {
    VEC_MEMBERS(uint32_t);
};

/* Both lists rise, and start with rank 0. Zero is empty. */
struct writer_set {
    struct rank_list part_ranks, writers;
};

/* Takes `writer_count` writers spread evenly over the part ranks, or with 0 each node's first. */
int writer_set_choose(struct writer_set *out, const struct rank_info *all, uint32_t world_size,
                      uint64_t writer_count);
void writer_set_free(struct writer_set *writer_set);

/* The place of a rank in a list, or the list's count if it has none. */
size_t rank_list_find(const struct rank_list *list, uint32_t rank);

#endif
