#include "engine/gpu/nccl_comm.h"

#include <inttypes.h>

enum {
    CLOSING_WAIT_MS = 10000
};

int nccl_comm_open(struct nccl_comm *net, struct device_stream *way)
{
    *net = (struct nccl_comm){.way = way};
    return gpu_nccl(&net->nccl);
}

static int ask_idle(bool *done, void *arg)
{
    const struct nccl_comm *net = arg;
    return net->nccl->poll(done, net->comm);
}

/* A failure of the network shows on the communicator, while the stream just hangs. */
static int ask_finished(bool *done, void *arg)
{
    const struct nccl_comm *net = arg;
    TRY(ask_idle(done, arg));
    return device_stream_reached(done, net->way, DEVICE_STREAM_DRAINED);
}

/* Aborting ends the kernels that wait for a dead peer. A borrowed communicator is its owner's to
 * abort, and until then it may go on using the lane. */
static int give_up(struct nccl_comm *net, int status, bool is_queued)
{
    struct failure cause = {0};
    failure_keep(&cause, status);
    if (net->owned && net->comm)
        net->nccl->abort(net->comm);
    net->way->abandoned = !net->owned && !is_queued;
    net->comm = NULL;
    return failure_raise(&cause);
}

/* `status` is that of the call that gave NCCL the work. */
static int await_work(struct nccl_comm *net, int status)
{
    struct device_stream *way = net->way;
    const char *whom = "a peer";
    int64_t started_ms = clock_steady_ms();
    way->busy = true;
    int rc = status == CKPT_OK
                 ? device_stream_poll(ask_idle, net, started_ms, way->timeout_ms, whom)
                 : status;
    if (rc != CKPT_OK)
        return give_up(net, rc, status != CKPT_OK);
    if ((rc = device_stream_mark(way, DEVICE_STREAM_DRAINED)) == CKPT_OK)
        rc = device_stream_poll(ask_finished, net, started_ms, way->timeout_ms, whom);
    way->busy = rc != CKPT_OK;
    return rc == CKPT_OK ? rc : give_up(net, rc, true);
}

int nccl_comm_borrow(struct nccl_comm *net, const ckpt_comm *ranks)
{
    int rank, size, device;
    net->comm = ranks->nccl;
    TRY(device_stream_poll(ask_idle, net, clock_steady_ms(), net->way->timeout_ms, "a peer"));
    TRY(net->nccl->describe(&rank, &size, &device, net->comm));
    if ((uint32_t)rank != ranks->rank || (uint32_t)size != ranks->world_size)
        return fail(CKPT_EINVAL,
                    "the NCCL communicator is rank %d of %d, not rank %" PRIu32 " of %" PRIu32,
                    rank, size, ranks->rank, ranks->world_size);
    if (device != net->way->device)
        return fail(CKPT_EINVAL,
                    "the NCCL communicator is on GPU %d, but the current device is GPU %d", device,
                    net->way->device);
    return CKPT_OK;
}

int nccl_comm_join(struct nccl_comm *net, const uint8_t id[NCCL_ID_BYTES], const ckpt_comm *ranks)
{
    net->owned = true;
    return await_work(net,
                      net->nccl->join(&net->comm, id, (int)ranks->rank, (int)ranks->world_size));
}

/* Our last message may still be on its way out, which an abort would cut off. */
void nccl_comm_close(struct nccl_comm *net)
{
    if (net->owned && net->comm) {
        int64_t wait_ms = (int64_t)min_u64((uint64_t)net->way->timeout_ms, CLOSING_WAIT_MS);
        bool finished =
            net->nccl->finish(net->comm) == CKPT_OK &&
            device_stream_poll(ask_idle, net, clock_steady_ms(), wait_ms, "a peer") == CKPT_OK;
        (finished ? net->nccl->destroy : net->nccl->abort)(net->comm);
    }
    *net = (struct nccl_comm){0};
}

int nccl_comm_exchange(struct nccl_comm *net, const ckpt_message *messages, size_t count)
{
    return await_work(net, net->nccl->exchange(net->comm, messages, count, net->way->stream));
}

int nccl_comm_all_gather(struct nccl_comm *net, const void *send, void *receive, size_t size)
{
    return await_work(net, net->nccl->all_gather(net->comm, send, receive, size, net->way->stream));
}
