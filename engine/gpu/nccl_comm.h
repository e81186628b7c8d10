/* An NCCL communicator on a lane. Each call returns once its work is done or the lane's timeout has
 * passed, and after a failure the fabric can only be closed. */
#ifndef ENGINE_GPU_NCCL_COMM_H
#define ENGINE_GPU_NCCL_COMM_H

#include "engine/gpu/stream.h"

/* Zero is closed. */
struct fabric {
    const struct nccl_calls *nccl;
    struct lane *way;
    void *comm;
    bool owned;
};

/* Loads NCCL. One of the next two follows. */
int fabric_open(struct fabric *net, struct lane *way);
int fabric_borrow(struct fabric *net, const ckpt_comm *ranks);
int fabric_join(struct fabric *net, const uint8_t id[NCCL_ID_BYTES], const ckpt_comm *ranks);
void fabric_close(struct fabric *net);

/* All memory is the device's. */
int fabric_exchange(struct fabric *net, const ckpt_message *messages, size_t count);
int fabric_all_gather(struct fabric *net, const void *send, void *receive, size_t size);

#endif
