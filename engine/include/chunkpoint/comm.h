/* How the ranks of a job talk to each other. Fill this in from MPI, torch.distributed or NCCL.
 *
 * Chunkpoint calls it only from inside the functions marked "collective", on the thread that called
 * them. Its background threads coordinate through the store and never use the communicator. */
#ifndef CHUNKPOINT_COMM_H
#define CHUNKPOINT_COMM_H

#include <chunkpoint/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Host memory on its way to or from another rank. */
typedef struct ckpt_message {
    uint32_t peer;
    uint32_t sends; /* 1 to send, 0 to receive */
    void *data;
    size_t size; /* never 0 */
} ckpt_message;

enum {
    /* Create an NCCL communicator on each rank's current device, by way of `all_gather`.
     * Closing the run is then collective. */
    CKPT_COMM_CREATE_NCCL = 1 << 0
};

typedef struct ckpt_comm {
    uint32_t struct_size;
    uint32_t rank;
    uint32_t world_size;

    /* Gives every rank's `size` bytes to every rank, in rank order. On failure it sets a message
     * with ckpt_error_set, naming the missing rank if it can, and returns a ckpt_status. The ranks
     * may then be out of step, so the run's collective calls fail until it is opened again. */
    int (*all_gather)(void *arg, const void *send, void *receive, size_t size);
    void *arg;

    /* Gathers need one of `exchange`, `nccl` and CKPT_COMM_CREATE_NCCL. With `exchange`, which
     * every rank or none must have, a load also reaches other nodes' disks, and reads from remote
     * storage only once what many ranks need. */

    /* Starts all the messages and waits for them, for no longer than a timeout of its own. Those
     * between two ranks pair up in order. Only ranks that have messages are called. It fails like
     * `all_gather`. */
    int (*exchange)(void *arg, const ckpt_message *messages, size_t count);

    /* An ncclComm_t of the current device, with these ranks, that outlives the run. It serves for
     * `all_gather` too if that is NULL. It must be idle when a collective function is called, and
     * after a timeout it is the caller's to abort. */
    void *nccl;
    uint64_t flags;

    /* Optional, beside `all_gather`: both or neither, and the same on every rank. With them only
     * rank 0 receives more in a larger world, unless the run gathers. They are MPI_Gather and
     * MPI_Scatter with rank 0 as the root: `all` has `size` bytes for each rank, and is NULL on the
     * others. Each `fan_in` that succeeds is followed by a `fan_out`. They fail like `all_gather`.
     */
    int (*fan_in)(void *arg, const void *own, void *all, size_t size);
    int (*fan_out)(void *arg, const void *all, void *own, size_t size);

    /* Optional, with NCCL: returns the cudaStream_t that training is using now. Chunkpoint's NCCL
     * work then comes after that stream's, and so after training's own collectives. Without it,
     * only device pieces give that order. */
    void *(*training_stream)(void *arg);
} ckpt_comm;

#define CKPT_COMM_INIT CKPT_STRUCT_INIT(ckpt_comm)

#ifdef __cplusplus
}
#endif
#endif
