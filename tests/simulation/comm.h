/* A communicator between simulated processes. Whoever waits for a rank that has left or died gets
 * an error. */
#ifndef TESTS_SIMULATION_COMM_H
#define TESTS_SIMULATION_COMM_H

#include "base/buffer.h"

#include <chunkpoint/comm.h>

enum {
    MOST_RANKS = 6
};

/* Messages from one rank to another, each after its size. */
struct mailbox {
    struct buffer sent;
    size_t taken;
};

/* Zero is a network that nobody has joined. */
struct network {
    struct endpoint {
        struct network *all;
        uint32_t rank, world_size;
        bool gone;
        struct mailbox collectives[MOST_RANKS], messages[MOST_RANKS]; /* by sender */
    } ranks[MOST_RANKS];
};

ckpt_comm comm_join(struct network *all, uint32_t rank, uint32_t world_size);
void comm_leave(struct network *all, uint32_t rank);
void network_free(struct network *all);

#endif
