#include "engine/gather/setup.h"

#include <string.h>
#include <sys/utsname.h>

int gather_choose_writers(struct writer_set *out, struct group *ranks, uint64_t hub_count,
                          bool sees_store, int status)
{
    struct utsname machine = {0};
    uname(&machine);
    struct checksum node = checksum_of(machine.nodename, strlen(machine.nodename));
    struct rank_info own = {.sees_store = sees_store};
    memcpy(&own.node, &node, sizeof own.node);
    struct rank_bytes all;
    int rc = group_collect(&all, ranks, status, (ckpt_bytes){&own, sizeof own});
    /* Each rank said as much, so the bytes are one array. */
    if (rc == CKPT_OK)
        rc = group_agree(ranks, writer_set_choose(out, (const struct rank_info *)all.bytes.data,
                                                  ranks->comm.world_size, hub_count));
    rank_bytes_free(&all);
    return rc;
}

int gather_plan_schedule(struct schedule *out, const struct gather_state *gathers,
                         struct group *ranks, const struct writer_set *staff,
                         const struct buffer *claims, enum direction way, int *status)
{
    const ckpt_comm *comm = &ranks->comm;
    struct rank_bytes all;
    int rc = group_collect(&all, ranks, *status, (ckpt_bytes){claims->data, claims->size});
    if (rc == CKPT_OK)
        *status = schedule_plan(out, all.by_rank, comm->world_size, comm->rank, way, &staff->hubs,
                                gathers->gate.size);
    rank_bytes_free(&all);
    return rc;
}
