/* Collecting what every rank declares, so that all derive the same writers and schedule. */
#include "engine/gather/setup.h"

#include <string.h>
#include <sys/utsname.h>

int gather_choose_writers(struct writer_set *out, struct group *group, uint64_t writer_count,
                          bool sees_store, int status)
{
    struct utsname machine = {0};
    uname(&machine);
    struct checksum node = checksum_of(machine.nodename, strlen(machine.nodename));
    struct rank_info info = {.sees_store = sees_store};
    memcpy(&info.node, &node, sizeof info.node);
    struct rank_bytes rank_bytes;
    int rc = group_collect(&rank_bytes, group, status, (ckpt_bytes){&info, sizeof info});
    /* Each rank sent the same number of bytes, so the bytes are one array. */
    if (rc == CKPT_OK)
        rc = group_agree(group,
                         writer_set_choose(out, (const struct rank_info *)rank_bytes.bytes.data,
                                           group->comm.world_size, writer_count));
    rank_bytes_free(&rank_bytes);
    return rc;
}

int gather_plan_schedule(struct schedule *out, const struct gather_state *gather_state,
                         struct group *group, const struct writer_set *writer_set,
                         const struct buffer *declarations, enum direction direction, int *status)
{
    const ckpt_comm *comm = &group->comm;
    struct rank_bytes rank_bytes;
    int rc = group_collect(&rank_bytes, group, *status,
                           (ckpt_bytes){declarations->data, declarations->size});
    if (rc == CKPT_OK)
        *status = schedule_plan(out, rank_bytes.by_rank, comm->world_size, comm->rank, direction,
                                &writer_set->writers, gather_state->window.size);
    rank_bytes_free(&rank_bytes);
    return rc;
}
