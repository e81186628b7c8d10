/* An NCCL communicator on a device stream. Each call returns once its work is done or the stream's
 * timeout has passed, and after a failure the communicator can only be closed. */
#ifndef ENGINE_GPU_NCCL_COMM_H
#define ENGINE_GPU_NCCL_COMM_H

#include "engine/gpu/stream.h"

/* Zero is closed. */
struct nccl_comm {
    const struct nccl_calls *nccl;
    struct device_stream *stream;
    const ckpt_comm *ranks;
    void *comm;
    bool owned;
};

/* Loads NCCL. One of the next two follows. */
int nccl_comm_open(struct nccl_comm *comm, struct device_stream *stream, const ckpt_comm *ranks);
int nccl_comm_borrow(struct nccl_comm *comm);
int nccl_comm_join(struct nccl_comm *comm, const uint8_t id[NCCL_ID_BYTES]);
void nccl_comm_close(struct nccl_comm *comm);

/* All memory is the device's. */
int nccl_comm_exchange(struct nccl_comm *comm, const ckpt_message *messages, size_t count);
int nccl_comm_all_gather(struct nccl_comm *comm, const void *send, void *receive, size_t size);

#endif
