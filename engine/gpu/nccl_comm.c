/* Giving NCCL work, and polling for its end so that a dead peer gives a timeout. */
#include "engine/gpu/nccl_comm.h"

#include <inttypes.h>

enum {
    CLOSING_WAIT_MS = 10000
};

int nccl_comm_open(struct nccl_comm *comm, struct device_stream *stream, const ckpt_comm *ranks)
{
    *comm = (struct nccl_comm){.stream = stream, .ranks = ranks};
    return gpu_nccl(&comm->nccl);
}

static int ask_idle(bool *done, void *arg)
{
    const struct nccl_comm *comm = arg;
    return comm->nccl->poll(done, comm->comm);
}

/* A failure of the network shows on the communicator, while the stream just hangs. */
static int ask_finished(bool *done, void *arg)
{
    const struct nccl_comm *comm = arg;
    TRY(ask_idle(done, arg));
    return device_stream_reached(done, comm->stream, DEVICE_STREAM_DRAINED);
}

/* Aborting ends the kernels that wait for a dead peer. A borrowed communicator is its owner's to
 * abort, and until then it may go on using the stream. */
static int give_up(struct nccl_comm *comm, int status, bool is_queued)
{
    struct failure cause = {0};
    failure_keep(&cause, status);
    if (comm->owned && comm->comm)
        comm->nccl->abort(comm->comm);
    comm->stream->abandoned = !comm->owned && !is_queued;
    comm->comm = NULL;
    return failure_raise(&cause);
}

/* `status` is that of the call that gave NCCL the work. */
static int await_work(struct nccl_comm *comm, int status)
{
    struct device_stream *stream = comm->stream;
    const char *whom = "a peer";
    int64_t started_ms = clock_steady_ms();
    stream->busy = true;
    int rc = status == CKPT_OK
                 ? device_stream_poll(ask_idle, comm, started_ms, stream->timeout_ms, whom)
                 : status;
    if (rc != CKPT_OK)
        return give_up(comm, rc, status != CKPT_OK);
    if ((rc = device_stream_mark(stream, DEVICE_STREAM_DRAINED)) == CKPT_OK)
        rc = device_stream_poll(ask_finished, comm, started_ms, stream->timeout_ms, whom);
    stream->busy = rc != CKPT_OK;
    return rc == CKPT_OK ? rc : give_up(comm, rc, true);
}

/* Two communicators on one GPU deadlock unless their kernels run in one order on every rank. */
static int follow_training(struct nccl_comm *comm)
{
    const ckpt_comm *ranks = comm->ranks;
    if (!ranks->training_stream)
        return CKPT_OK;
    void *stream = ranks->training_stream(ranks->arg);
    int rc = gpu_check_stream(comm->stream->cuda, stream);
    if (rc == CKPT_OK)
        rc = device_stream_follow(comm->stream, stream);
    return rc == CKPT_OK ? rc : give_up(comm, rc, true);
}

int nccl_comm_borrow(struct nccl_comm *comm)
{
    const ckpt_comm *ranks = comm->ranks;
    int rank, size, device;
    comm->comm = ranks->nccl;
    TRY(device_stream_poll(ask_idle, comm, clock_steady_ms(), comm->stream->timeout_ms, "a peer"));
    TRY(comm->nccl->describe(&rank, &size, &device, comm->comm));
    if ((uint32_t)rank != ranks->rank || (uint32_t)size != ranks->world_size)
        return fail(CKPT_EINVAL,
                    "the NCCL communicator is rank %d of %d, not rank %" PRIu32 " of %" PRIu32,
                    rank, size, ranks->rank, ranks->world_size);
    if (device != comm->stream->device)
        return fail(CKPT_EINVAL,
                    "the NCCL communicator is on GPU %d, but the current device is GPU %d", device,
                    comm->stream->device);
    return CKPT_OK;
}

int nccl_comm_join(struct nccl_comm *comm, const uint8_t id[NCCL_ID_BYTES])
{
    const ckpt_comm *ranks = comm->ranks;
    comm->owned = true;
    return await_work(comm,
                      comm->nccl->join(&comm->comm, id, (int)ranks->rank, (int)ranks->world_size));
}

/* Our last message may still be on its way out, which an abort would cut off. */
void nccl_comm_close(struct nccl_comm *comm)
{
    if (comm->owned && comm->comm) {
        int64_t wait_ms = (int64_t)min_u64((uint64_t)comm->stream->timeout_ms, CLOSING_WAIT_MS);
        bool finished =
            comm->nccl->finish(comm->comm) == CKPT_OK &&
            device_stream_poll(ask_idle, comm, clock_steady_ms(), wait_ms, "a peer") == CKPT_OK;
        (finished ? comm->nccl->destroy : comm->nccl->abort)(comm->comm);
    }
    *comm = (struct nccl_comm){0};
}

int nccl_comm_exchange(struct nccl_comm *comm, const ckpt_message *messages, size_t count)
{
    TRY(follow_training(comm));
    return await_work(comm,
                      comm->nccl->exchange(comm->comm, messages, count, comm->stream->stream));
}

int nccl_comm_all_gather(struct nccl_comm *comm, const void *send, void *receive, size_t size)
{
    TRY(follow_training(comm));
    return await_work(
        comm, comm->nccl->all_gather(comm->comm, send, receive, size, comm->stream->stream));
}
