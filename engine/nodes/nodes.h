/* A job on node-local disks. A node is the set of ranks that see the same folder. Its first rank
 * leads its saves there, which leave that node's share of each checkpoint.
 *
 * No disk's log can say which checkpoints are whole. So each rank keeps the job's history in a log
 * in memory, which a census of the disks fills. Refs, admission, retention and the mirror work on
 * that as they would on one disk, rank 0's copy decides, and the disks follow it. */
#ifndef ENGINE_NODES_NODES_H
#define ENGINE_NODES_NODES_H

#include "engine/nodes/coverage.h"
#include "engine/store/list.h"

struct node_map {
    uint32_t count;        /* of nodes; 0 in a run whose ranks share one store */
    uint32_t index, place; /* this rank's node, and its own place there */
    uint32_t *ranks;       /* node by node, each node's rising */
    uint32_t *starts;      /* where each node's begin among those, and where the last one's end */
};

/* Zero is none. The caller's thread owns it, but `map` and the stores do not change. */
struct nodes {
    struct node_map map;
    struct group *group;
    ckpt_store *disk, *history;
    ckpt_store *mirror; /* or NULL */
    const char *run;

    bool has_census;

    uint64_t counted_at;  /* this disk's last record, at the last census or convergence */
    ckpt_list *delivered; /* on rank 0: the single shares that the mirror was last seen to have */
    struct coverage coverage;
    /* The checkpoint that was last opened from the disks, and one that then proved damaged. */
    struct uid last_spread, distrusted;
};

/* Collective, with the group, the stores and the run set. Ranks that may not write cannot look for
 * each other, and each count as a node. `token` is theirs alone. */
int nodes_find(struct nodes *nodes, struct uid token);
void nodes_free(struct nodes *nodes);

static inline const uint32_t *node_ranks(const struct node_map *map, uint32_t node)
{
    return map->ranks + map->starts[node];
}

static inline uint32_t node_size(const struct node_map *map, uint32_t node)
{
    return map->starts[node + 1] - map->starts[node];
}

/* Whether it has been edited on this disk since the job's history last took that in. */
bool nodes_see_edit(const struct nodes *nodes, const struct checkpoint_state *checkpoint);
bool nodes_see_new_policy(const struct nodes *nodes, const struct run_state *run);
bool nodes_see_any_edit(const struct nodes *nodes, const struct run_state *run);

/* "HOST:FOLDER". */
struct message_text node_label(const ckpt_store *disk);

/* Puts that in front of a failure's message, and after it what to do about a full or closed disk.
 */
int node_blame(const ckpt_store *disk, int status);

#endif
