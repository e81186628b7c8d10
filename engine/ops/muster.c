#include "engine/ops/muster.h"

#include <string.h>
#include <sys/utsname.h>

int muster_crew(crew *out, ckpt_run *run, bool sees_store, int status)
{
    struct utsname machine = {0};
    uname(&machine);
    checksum node = checksum_of(machine.nodename, strlen(machine.nodename));
    presence own = {.sees_store = sees_store};
    memcpy(&own.node, &node, sizeof own.node);
    group *ranks = &run->ranks;
    collected all;
    int rc = group_collect(&all, ranks, status, (ckpt_bytes){&own, sizeof own});
    /* Each rank said as much, so the bytes are one array. */
    if (rc == CKPT_OK)
        rc = group_agree(ranks, crew_choose(out, (const presence *)all.bytes.data,
                                            ranks->comm.world_size, run->options.writers));
    collected_free(&all);
    return rc;
}

int muster_route(route *out, ckpt_run *run, const crew *staff, const buffer *claims, direction way,
                 int *status)
{
    const ckpt_comm *comm = &run->ranks.comm;
    collected all;
    int rc = group_collect(&all, &run->ranks, *status, (ckpt_bytes){claims->data, claims->size});
    if (rc == CKPT_OK)
        *status = route_plan(out, all.by_rank, comm->world_size, comm->rank, way, &staff->hubs,
                             run->gate.size);
    collected_free(&all);
    return rc;
}
