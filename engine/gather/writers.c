#include "engine/gather/writers.h"

#include "base/map.h"

static int choose_by_node(struct writer_set *out, const struct rank_info *all, struct map *nodes)
{
    VEC_EACH (rank, &out->seats) {
        const uint64_t *node = &all[*rank].node;
        if (map_get(nodes, node, sizeof *node))
            continue;
        TRY(map_mark(nodes, node, sizeof *node));
        TRY(VEC_PUSH(&out->hubs, *rank));
    }
    return CKPT_OK;
}

int writer_set_choose(struct writer_set *out, const struct rank_info *all, uint32_t world_size,
                      uint64_t hub_count)
{
    for (uint32_t rank = 0; rank < world_size; rank++)
        if (all[rank].sees_store)
            TRY(VEC_PUSH(&out->seats, rank));
    hub_count = min_u64(hub_count, out->seats.count);
    for (size_t i = 0; i < hub_count; i++)
        TRY(VEC_PUSH(&out->hubs, out->seats.items[i * out->seats.count / hub_count]));
    struct map nodes = {0};
    int rc = hub_count == 0 ? choose_by_node(out, all, &nodes) : CKPT_OK;
    map_free(&nodes);
    return rc;
}

void writer_set_free(struct writer_set *chosen)
{
    VEC_FREE(&chosen->seats);
    VEC_FREE(&chosen->hubs);
}

size_t rank_list_find(const struct rank_list *list, uint32_t rank)
{
    size_t place = 0;
    while (place < list->count && list->items[place] != rank)
        place++;
    return place;
}
