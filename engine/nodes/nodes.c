/* Finding the nodes by looking: host names do not say which ranks see one folder. */
#include "engine/nodes/nodes.h"

#include "engine/ranks/signals.h"

#include <stdio.h>
#include <sys/utsname.h>

struct message_text node_label(const ckpt_store *disk)
{
    struct utsname machine = {0};
    uname(&machine);
    struct message_text label;
    snprintf(label.text, sizeof label.text, "%.64s:%.200s", machine.nodename, store_address(disk));
    return label;
}

int node_blame(const ckpt_store *disk, int status)
{
    if (status == CKPT_OK)
        return status;
    const char *advice = status == CKPT_ENOSPACE  ? "; free some space there, or replace the node"
                         : status == CKPT_EACCESS ? "; make it writable, or replace the node"
                                                  : "";
    return fail(status, "node %s: %s%s", node_label(disk).text, ckpt_error_message(), advice);
}

bool nodes_see_edit(const struct nodes *nodes, const struct checkpoint_state *checkpoint)
{
    uint64_t stored_at = max_u64(checkpoint->added_at, checkpoint->references.since);
    return checkpoint->changed_at > max_u64(stored_at, nodes->counted_at);
}

bool nodes_see_new_policy(const struct nodes *nodes, const struct run_state *run)
{
    return run->policy_source == POLICY_OWN && run->policy_at > nodes->counted_at;
}

bool nodes_see_any_edit(const struct nodes *nodes, const struct run_state *run)
{
    bool any = nodes_see_new_policy(nodes, run);
    VEC_EACH (checkpoint, &run->checkpoints)
        any |= checkpoint_exists(checkpoint) && nodes_see_edit(nodes, checkpoint);
    VEC_EACH (held, &run->held_saves)
        any |= nodes_see_edit(nodes, held);
    return any;
}

/* `firsts` has the rank that each one's node elected. The nodes are numbered by their lowest. */
static int arrange(struct node_map *map, const uint32_t *firsts, uint32_t *numbers,
                   const ckpt_comm *comm)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < comm->world_size; rank++) {
        if (firsts[rank] >= comm->world_size)
            return fail(CKPT_ECORRUPT, "a node elected a rank that the job lacks");
        uint32_t *number = &numbers[firsts[rank]]; /* from 1 */
        *number = *number ? *number : ++count;
        map->starts[*number]++;
    }
    for (uint32_t node = 0; node < count; node++)
        map->starts[node + 1] += map->starts[node];
    uint32_t *placed = numbers + comm->world_size;
    for (uint32_t rank = 0; rank < comm->world_size; rank++) {
        uint32_t node = numbers[firsts[rank]] - 1;
        if (rank == comm->rank) {
            map->index = node;
            map->place = placed[node];
        }
        map->ranks[map->starts[node] + placed[node]++] = rank;
    }
    map->count = count;
    return CKPT_OK;
}

static int build_map(struct node_map *map, const struct rank_bytes *firsts, const ckpt_comm *comm)
{
    map->ranks = mem_alloc(comm->world_size, sizeof *map->ranks);
    map->starts = mem_alloc((size_t)comm->world_size + 1, sizeof *map->starts);
    uint32_t *numbers = mem_alloc(2 * (size_t)comm->world_size, sizeof *numbers);
    /* Each rank sent one number, so the bytes are one array. */
    int rc = map->ranks && map->starts && numbers
                 ? arrange(map, (const uint32_t *)firsts->bytes.data, numbers, comm)
                 : CKPT_ENOMEM;
    mem_free(numbers);
    return rc;
}

/* Two ranks that took one disk for two would write their shares over each other. */
static int confirm_election(const struct nodes *nodes, struct uid token, uint32_t first)
{
    uint32_t again;
    TRY(signal_elect(&again, nodes->disk, token, nodes->group->comm.rank));
    if (again == first)
        return CKPT_OK;
    return fail(CKPT_ECONFLICT, "the signal by which its ranks find each other was deleted: a "
                                "cleanup does that if its clock is an hour ahead of theirs");
}

int nodes_find(struct nodes *nodes, struct uid token)
{
    const ckpt_comm *comm = &nodes->group->comm;
    bool may_write = !(nodes->disk->options.flags & CKPT_STORE_READ_ONLY);
    uint32_t first = comm->rank;
    int rc = store_open_in_memory(&nodes->history, nodes->disk);
    if (rc == CKPT_OK && may_write && (rc = store_prepare_write(nodes->disk, NULL)) == CKPT_OK)
        rc = signal_elect(&first, nodes->disk, token, comm->rank);
    struct rank_bytes firsts;
    rc = group_collect(&firsts, nodes->group, node_blame(nodes->disk, rc),
                       (ckpt_bytes){&first, sizeof first});
    if (rc == CKPT_OK) {
        rc = may_write ? node_blame(nodes->disk, confirm_election(nodes, token, first)) : CKPT_OK;
        rc = group_agree(nodes->group, rc == CKPT_OK ? build_map(&nodes->map, &firsts, comm) : rc);
    }
    rank_bytes_free(&firsts);
    struct failure result = {0};
    failure_keep(&result, rc);
    if (may_write && first == comm->rank)
        signal_remove(nodes->disk, token, SIGNAL_NODE);
    return failure_raise(&result);
}

void nodes_free(struct nodes *nodes)
{
    mem_free(nodes->map.ranks);
    mem_free(nodes->map.starts);
    ckpt_store_close(nodes->history);
    ckpt_list_free(nodes->delivered);
    coverage_free(&nodes->coverage);
    *nodes = (struct nodes){0};
}
