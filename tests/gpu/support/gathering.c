#include "tests/gpu/support/gathering.h"

#include <stdlib.h>
#include <unistd.h>

static int nccl_status(ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return CKPT_OK;
    return fail(CKPT_EDEVICE, "%s: %s", ncclGetErrorString(result), ncclGetLastError(NULL));
}

static void await_idle(ncclComm_t comm)
{
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress; usleep(200)) {
        expect_ok(nccl_status(ncclCommGetAsyncError(comm, &state)));
        expect_ok(nccl_status(state));
    }
}

/* NCCL refuses two ranks on one card, unless each seems to be on a host of its own. */
static void pose_as_a_host(uint32_t rank)
{
    setenv("NCCL_HOSTID", scratch_format("chunkpoint-test-%u", rank), 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    unsetenv("NCCL_COMM_ID");
    unsetenv("NCCL_COMM_BLOCKING");
}

static ncclComm_t make_communicator(const ckpt_comm *comm, bool blocks)
{
    ncclUniqueId own = {0}, *ids = fixture_alloc(comm->world_size * sizeof *ids);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t made;
    config.blocking = blocks;
    if (comm->rank == 0)
        expect_ok(nccl_status(ncclGetUniqueId(&own)));
    expect_ok(comm->all_gather(comm->arg, &own, ids, sizeof own));
    expect_ok(nccl_status(
        ncclCommInitRankConfig(&made, (int)comm->world_size, ids[0], (int)comm->rank, &config)));
    await_idle(made);
    return made;
}

struct member member_connect(const ckpt_comm *comm, const struct gathering *gathering)
{
    pose_as_a_host(comm->rank);
    struct member member = {.comm = *comm, .stream = card_stream()};
    const char *folder = gathering->folder ? gathering->folder : "store";
    if (gathering->others_are_blind && comm->rank > 0)
        folder = scratch_format("disk-of-%u", comm->rank);
    member.store =
        fixture_store_with(folder, (ckpt_store_options){.timeout_ms = gathering->timeout_ms});
    if (gathering->by != BY_CALLBACKS)
        member.comm.exchange = NULL;
    if (gathering->by == BY_CREATED_NCCL)
        member.comm.flags = CKPT_COMM_CREATE_NCCL;
    if (gathering->by == BY_BLOCKING_NCCL || gathering->by == BY_NCCL_ALONE)
        member.comm.nccl = make_communicator(comm, gathering->by == BY_BLOCKING_NCCL);
    if (gathering->by == BY_NCCL_ALONE)
        member.comm.all_gather = NULL;
    return member;
}

int member_open_run(struct member *member, const struct gathering *gathering)
{
    ckpt_run_options options = {sizeof options, .flags = CKPT_RUN_GATHER, .comm = &member->comm,
                                .writers = gathering->writers, .window_bytes = WINDOW};
    return ckpt_run_open(&member->run, member->store, gathering->run ? gathering->run : "run",
                         &options);
}

struct member member_join(const ckpt_comm *comm, const struct gathering *gathering)
{
    struct member member = member_connect(comm, gathering);
    expect_ok(member_open_run(&member, gathering));
    return member;
}

void member_leave(struct member *member)
{
    expect_ok(ckpt_run_close(member->run));
    ckpt_store_close(member->store);
    expect_all_released();
    if (!member->comm.nccl)
        return;
    expect_ok(nccl_status(ncclCommFinalize(member->comm.nccl)));
    await_idle(member->comm.nccl);
    expect_ok(nccl_status(ncclCommDestroy(member->comm.nccl)));
}

int member_scatter(struct member *member, const ckpt_piece *pieces, size_t count)
{
    ckpt_checkpoint *checkpoint;
    TRY(ckpt_run_checkpoint(&checkpoint, member->run, NULL));
    struct failure result = {0};
    failure_keep(&result, ckpt_checkpoint_scatter(checkpoint, pieces, count));
    ckpt_checkpoint_close(checkpoint);
    return failure_raise(&result);
}

void member_race_gather(struct member *member, ckpt_piece whole, int64_t step)
{
    ckpt_piece host = ranks_shard(&member->comm, whole);
    ckpt_piece update = card_piece(host, member->stream), live = card_room(host, member->stream);
    live.flags |= CKPT_PIECE_DEFERRED; /* which means nothing to a gather */
    gate_close_for_a_while(member->stream);
    card_assign(&live, &update);
    expect_ok(fixture_submit(NULL, member->run, step, &live, 1));
    card_spoil(&live);
    gate_open();
    expect_ok(ckpt_run_wait(member->run, CKPT_FOREVER));
    expect_cuda(cudaStreamSynchronize(member->stream));
}

bool member_race_scatter(struct member *member, ckpt_piece whole)
{
    ckpt_piece host = ranks_shard(&member->comm, whole), live = card_room(host, member->stream);
    gate_close_for_a_while(member->stream);
    card_spoil(&live);
    expect_ok(member_scatter(member, &live, 1));
    bool was_there_when_it_ended = card_holds(live.data, host.data, host.size);
    gate_open();
    expect_cuda(cudaStreamSynchronize(member->stream));
    return was_there_when_it_ended && card_holds(live.data, host.data, host.size);
}
