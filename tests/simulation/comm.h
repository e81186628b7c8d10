/* A communicator between simulated processes. Whoever waits for a rank that has left or died gets
 * an error. */
#ifndef TESTS_SIMULATION_COMM_H
#define TESTS_SIMULATION_COMM_H

#include "base/buffer.h"

#include <chunkpoint/comm.h>

enum {
    MOST_RANKS = 3
};

/* Messages from one rank to another, each after its size. */
typedef struct mailbox {
    buffer sent;
    size_t taken;
} mailbox;

/* Zero is a network that nobody has joined. */
typedef struct network {
    struct endpoint {
        struct network *all;
        uint32_t rank, world_size;
        bool gone;
        mailbox collectives[MOST_RANKS], messages[MOST_RANKS]; /* by sender */
    } ranks[MOST_RANKS];
} network;

ckpt_comm comm_join(network *all, uint32_t rank, uint32_t world_size);
void comm_leave(network *all, uint32_t rank);
void network_free(network *all);

#endif
