/* Sends, receives and all-gathers. A group is one piece of work on its stream, whose messages move
 * side by side; those between two ranks pair up in order. */
#include "tests/gpu/doubles/nccl/internal.h"

#include <stdlib.h>
#include <string.h>

struct message {
    struct message *next;
    bool sends, is_collective;
    int peer;
    uint64_t number; /* on its channel */
    struct span memory;
    size_t size, moved;
};

struct group {
    struct work base;
    struct ncclComm *comm;
    cudaStream_t stream;
    struct message *first, *last;
};

static struct group *open_group;
static unsigned depth;
static ncclResult_t group_error;

bool group_is_open(void)
{
    return depth > 0;
}

static bool step_send(struct message *message, struct channel *line)
{
    if (line->posted != message->number + 1 || line->filled)
        return false;
    if (line->size != message->size || line->is_collective != message->is_collective)
        double_violation("%zu bytes for rank %d met a receive of %zu, or of another kind",
                         message->size, message->peer, line->size);
    size_t left = message->size - message->moved,
           size = left < FRAGMENT_BYTES ? left : FRAGMENT_BYTES;
    memcpy(line->fragment, message->memory.bytes + message->moved, size);
    message->moved += size;
    line->filled = size;
    return true;
}

static bool step_receive(struct message *message, struct channel *line)
{
    if (line->received != message->number)
        return false;
    if (line->posted == message->number) {
        line->size = message->size;
        line->is_collective = message->is_collective;
        line->posted++;
        return true;
    }
    size_t size = line->filled;
    if (size == 0)
        return false;
    memcpy(message->memory.bytes + message->moved, line->fragment, size);
    message->moved += size;
    line->filled = 0;
    line->received += message->moved == message->size;
    return true;
}

static enum step_result step_group(struct work *work)
{
    struct group *all = (struct group *)work;
    struct ncclComm *comm = all->comm;
    if (comm->is_gone || comm->error)
        return comm->is_gone ? STEP_DONE : STEP_BLOCKED;
    bool moved = false, done = true;
    for (struct message *message = all->first; message; message = message->next) {
        if (message->moved < message->size)
            moved |=
                message->sends
                    ? step_send(message, &comm->shared->channels[comm->rank][message->peer])
                    : step_receive(message, &comm->shared->channels[message->peer][comm->rank]);
        done &= message->moved == message->size;
    }
    return done ? STEP_DONE : moved ? STEP_MOVED : STEP_BLOCKED;
}

static void release_group(struct work *work)
{
    struct group *all = (struct group *)work;
    for (struct message *message = all->first, *next; message; message = next) {
        next = message->next;
        double_let_go(message->memory);
        free(message);
    }
    all->comm->unfinished--;
}

static ncclResult_t begin_group(void)
{
    depth++;
    return ncclSuccess;
}

static ncclResult_t end_group(void)
{
    if (depth == 0)
        return ncclInvalidUsage;
    if (--depth > 0)
        return ncclSuccess;
    struct group *all = open_group;
    ncclResult_t error = group_error ?: double_fault_strikes() ? ncclSystemError : ncclSuccess;
    open_group = NULL;
    group_error = ncclSuccess;
    if (!all)
        return error;
    if (!error)
        return comm_launch(all->comm, &all->base, all->stream);
    all->comm->error = error;
    release_group(&all->base);
    free(all);
    return error;
}

ncclResult_t ncclGroupStart(void)
{
    return CALL(double_fault_strikes() ? ncclInternalError : begin_group());
}

ncclResult_t ncclGroupEnd(void)
{
    return CALL(end_group());
}

static void add(struct message wanted, const void *memory, struct ncclComm *comm,
                cudaStream_t stream)
{
    if (!open_group) {
        open_group = double_alloc(sizeof *open_group);
        *open_group = (struct group){{step_group, release_group, NULL}, comm, .stream = stream};
        comm->unfinished++;
    }
    if (open_group->comm != comm || open_group->stream != stream)
        double_violation("the double takes one communicator and one stream in a group");
    if (comm->is_finalised || comm->device != double_stream_device(stream))
        double_violation("the communicator is finalised, or is not on the stream's device");
    if (wanted.peer < 0 || wanted.peer >= comm->size)
        group_error = ncclInvalidArgument;
    group_error = group_error ?: comm->error;
    if (group_error || wanted.size == 0)
        return;
    struct message *message = double_alloc(sizeof *message);
    *message = wanted;
    message->memory = double_hold_device(memory, message->size, comm->device);
    message->number = (message->sends ? comm->sends : comm->receives)[message->peer]++;
    *(open_group->first ? &open_group->last->next : &open_group->first) = message;
    open_group->last = message;
}

/* A call is a group of its own, or joins the open one. */
static void begin_call(ncclDataType_t type)
{
    if (type != ncclUint8 && type != ncclInt8)
        double_violation("the double moves only bytes");
    begin_group();
    if (double_fault_strikes())
        group_error = ncclSystemError;
}

static ncclResult_t end_call(void)
{
    ncclResult_t error = group_error;
    return end_group() ?: error;
}

static ncclResult_t transfer(struct message wanted, const void *memory, ncclDataType_t type,
                             ncclComm_t handle, cudaStream_t stream)
{
    begin_call(type);
    add(wanted, memory, comm_ready(handle), stream);
    if (wanted.sends && double_in_library())
        double_tallies()->sent_bytes += wanted.size;
    return end_call();
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    struct message wanted = {.sends = true, .peer = peer, .size = count};
    return CALL(transfer(wanted, sendbuff, datatype, comm, stream));
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    struct message wanted = {.peer = peer, .size = count};
    return CALL(transfer(wanted, recvbuff, datatype, comm, stream));
}

static ncclResult_t all_gather(const void *send, uint8_t *receive, size_t size, ncclDataType_t type,
                               struct ncclComm *comm, cudaStream_t stream)
{
    begin_call(type);
    for (int peer = 0; peer < comm->size; peer++) {
        struct message message = {.is_collective = true, .peer = peer, .size = size};
        add(message, receive + peer * size, comm, stream);
        message.sends = true;
        add(message, send, comm, stream);
    }
    return end_call();
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(all_gather(sendbuff, recvbuff, sendcount, datatype, comm_ready(comm), stream));
}
