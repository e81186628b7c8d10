/* Rank 0's wait for the other ranks' parts of a save. On node-local disks, each node's first rank
 * waits so for that node's. */
#ifndef ENGINE_RANKS_COLLECT_PARTS_H
#define ENGINE_RANKS_COLLECT_PARTS_H

#include "engine/store/transaction.h"

/* Zero waits for every part, for as long as something arrives within each timeout. */
struct part_wait {
    const uint32_t *parts; /* the only ones to wait for, or NULL */
    size_t part_count;
    int (*check)(void *arg, size_t missing); /* is called now and then, and may end the wait */
    void *arg;
};

/* Adds to the assembly the parts that it lacks, as they arrive. */
int collect_parts(struct transaction *transaction, struct assembly *assembly,
                  const struct part_wait *wait);

#endif
