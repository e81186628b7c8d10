/* NCCL, 2.14 or later. Communicators that are made here never block, so that the core can give up
 * on a dead peer. */
#include "engine/gpu/module/internal.h"

#include <nccl.h>
#include <string.h>

#define NCCL_IMPORTS(X)       \
    X(ncclAllGather)          \
    X(ncclCommAbort)          \
    X(ncclCommCount)          \
    X(ncclCommCuDevice)       \
    X(ncclCommDestroy)        \
    X(ncclCommFinalize)       \
    X(ncclCommGetAsyncError)  \
    X(ncclCommInitRankConfig) \
    X(ncclCommUserRank)       \
    X(ncclGetErrorString)     \
    X(ncclGetLastError)       \
    X(ncclGetUniqueId)        \
    X(ncclGroupEnd)           \
    X(ncclGroupStart)         \
    X(ncclRecv)               \
    X(ncclSend)

_Static_assert(sizeof(ncclUniqueId) == NCCL_ID_BYTES, "the size of an id is part of NCCL's ABI");

static struct {
    NCCL_IMPORTS(IMPORT_POINTER)
    gpu_report_fn report;
} api;

static bool goes_well(ncclResult_t result)
{
    return result == ncclSuccess || result == ncclInProgress;
}

static int check(ncclResult_t result, const char *what)
{
    if (goes_well(result))
        return CKPT_OK;
    const char *detail = api.ncclGetLastError(NULL);
    bool has_detail = detail && *detail;
    return api.report(CKPT_EDEVICE, "%s: %s (NCCL error %d)%s%s", what,
                      api.ncclGetErrorString(result), (int)result, has_detail ? ": " : "",
                      has_detail ? detail : "");
}

static int new_id(uint8_t id[NCCL_ID_BYTES])
{
    ncclUniqueId made = {0};
    ncclResult_t result = api.ncclGetUniqueId(&made);
    memcpy(id, &made, sizeof made);
    return check(result, "cannot start a communicator");
}

static int join(void **comm, const uint8_t id[NCCL_ID_BYTES], int rank, int size)
{
    ncclUniqueId given;
    memcpy(&given, id, sizeof given);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made = NULL;
    ncclResult_t result = api.ncclCommInitRankConfig(&made, size, given, rank, &config);
    *comm = made;
    return check(result, "cannot join the communicator");
}

static int describe(int *rank, int *size, int *device, void *comm)
{
    ncclResult_t result = api.ncclCommUserRank(comm, rank);
    if (result == ncclSuccess)
        result = api.ncclCommCount(comm, size);
    if (result == ncclSuccess)
        result = api.ncclCommCuDevice(comm, device);
    return check(result, "cannot use the communicator");
}

static int exchange(void *comm, const ckpt_message *messages, size_t count, void *stream)
{
    ncclResult_t result = api.ncclGroupStart();
    if (!goes_well(result))
        return check(result, "cannot send and receive");
    for (const ckpt_message *message = messages; message < messages + count && goes_well(result);
         message++)
        result = message->sends ? api.ncclSend(message->data, message->size, ncclUint8,
                                               (int)message->peer, comm, stream)
                                : api.ncclRecv(message->data, message->size, ncclUint8,
                                               (int)message->peer, comm, stream);
    /* A group that was left open would swallow the application's next collective. */
    ncclResult_t ended = api.ncclGroupEnd();
    return check(goes_well(result) ? ended : result, "cannot send and receive");
}

static int all_gather(void *comm, const void *send, void *receive, size_t size, void *stream)
{
    return check(api.ncclAllGather(send, receive, size, ncclUint8, comm, stream),
                 "cannot gather from all ranks");
}

static int poll_comm(bool *idle, void *comm)
{
    ncclResult_t state = ncclSuccess, result = api.ncclCommGetAsyncError(comm, &state);
    *idle = result == ncclSuccess && state == ncclSuccess;
    return check(result == ncclSuccess ? state : result, "the communicator failed");
}

static int finish(void *comm)
{
    return check(api.ncclCommFinalize(comm), "cannot close the communicator");
}

static void destroy(void *comm)
{
    api.ncclCommDestroy(comm);
}

static void abort_comm(void *comm)
{
    api.ncclCommAbort(comm);
}

int nccl_open(const struct nccl_calls **calls, gpu_report_fn report)
{
    static const struct nccl_calls table = {new_id,    join,   describe, exchange,  all_gather,
                                            poll_comm, finish, destroy,  abort_comm};
    static const char *const files[] = {"libnccl.so.2", NULL};
    static const struct import wanted[] = {NCCL_IMPORTS(IMPORT_ROW){0}};
    api.report = report;
    *calls = &table;
    return imports_bind(files, wanted, report);
}
