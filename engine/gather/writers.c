/* Choosing the writers. The choice depends only on its arguments, so every rank makes the same. */
#include "engine/gather/writers.h"

#include "base/map.h"

static int choose_by_node(struct writer_set *out, const struct rank_info *all, struct map *nodes)
{
    VEC_EACH (rank, &out->part_ranks) {
        const uint64_t *node = &all[*rank].node;
        if (map_get(nodes, node, sizeof *node))
            continue;
        TRY(map_mark(nodes, node, sizeof *node));
        TRY(VEC_PUSH(&out->writers, *rank));
    }
    return CKPT_OK;
}

int writer_set_choose(struct writer_set *out, const struct rank_info *all, uint32_t world_size,
                      uint64_t writer_count)
{
    for (uint32_t rank = 0; rank < world_size; rank++)
        if (all[rank].sees_store)
            TRY(VEC_PUSH(&out->part_ranks, rank));
    writer_count = min_u64(writer_count, out->part_ranks.count);
    for (size_t i = 0; i < writer_count; i++)
        TRY(VEC_PUSH(&out->writers,
                     out->part_ranks.items[i * out->part_ranks.count / writer_count]));
    struct map nodes = {0};
    int rc = writer_count == 0 ? choose_by_node(out, all, &nodes) : CKPT_OK;
    map_free(&nodes);
    return rc;
}

void writer_set_free(struct writer_set *writer_set)
{
    VEC_FREE(&writer_set->part_ranks);
    VEC_FREE(&writer_set->writers);
}

size_t rank_list_find(const struct rank_list *list, uint32_t rank)
{
    size_t place = 0;
    while (place < list->count && list->items[place] != rank)
        place++;
    return place;
}
