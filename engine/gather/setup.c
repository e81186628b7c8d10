#include "engine/gather/setup.h"

#include <string.h>
#include <sys/utsname.h>

int muster_crew(crew *out, group *ranks, uint64_t hub_count, bool sees_store, int status)
{
    struct utsname machine = {0};
    uname(&machine);
    checksum node = checksum_of(machine.nodename, strlen(machine.nodename));
    presence own = {.sees_store = sees_store};
    memcpy(&own.node, &node, sizeof own.node);
    collected all;
    int rc = group_collect(&all, ranks, status, (ckpt_bytes){&own, sizeof own});
    /* Each rank said as much, so the bytes are one array. */
    if (rc == CKPT_OK)
        rc = group_agree(ranks, crew_choose(out, (const presence *)all.bytes.data,
                                            ranks->comm.world_size, hub_count));
    collected_free(&all);
    return rc;
}

int muster_route(route *out, const gather_state *gathers, group *ranks, const crew *staff,
                 const buffer *claims, direction way, int *status)
{
    const ckpt_comm *comm = &ranks->comm;
    collected all;
    int rc = group_collect(&all, ranks, *status, (ckpt_bytes){claims->data, claims->size});
    if (rc == CKPT_OK)
        *status = route_plan(out, all.by_rank, comm->world_size, comm->rank, way, &staff->hubs,
                             gathers->gate.size);
    collected_free(&all);
    return rc;
}
