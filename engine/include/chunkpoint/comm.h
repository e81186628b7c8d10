/* How the ranks of a job talk to each other. Fill this in from MPI, torch.distributed or the like.
 *
 * Chunkpoint calls it only from inside the functions marked "collective", on the thread that called
 * them. Its background threads coordinate through the store and never use the communicator. */
#ifndef CHUNKPOINT_COMM_H
#define CHUNKPOINT_COMM_H

#include <chunkpoint/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ckpt_comm {
    uint32_t struct_size;
    uint32_t rank;
    uint32_t world_size;

    /* Gives every rank's `size` bytes to every rank, in rank order. On failure it sets a message
     * with ckpt_error_set, naming the missing rank if it can, and returns a ckpt_status. */
    int (*all_gather)(void *arg, const void *send, void *receive, size_t size);
    void *arg;
} ckpt_comm;

#define CKPT_COMM_INIT CKPT_STRUCT_INIT(ckpt_comm)

#ifdef __cplusplus
}
#endif
#endif
