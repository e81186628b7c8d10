/* Making a node's disk follow the job's history. These are for each node's first rank. */
#ifndef ENGINE_NODES_CONVERGE_H
#define ENGINE_NODES_CONVERGE_H

#include "engine/nodes/nodes.h"

/* Commits the held shares of whole checkpoints, stores their labels and the policy, and removes
 * what the history has removed. It does nothing on a disk that a job of a later generation has
 * claimed, and leaves the rest to the next census if the disk has been edited since the last. */
int converge_disk(struct nodes *nodes, uint64_t generation);

/* Only the policy, on a disk that the job has yet to claim. The save's thread may call it. */
int converge_policy(struct nodes *nodes, uint64_t generation);

/* Drops the held share of a save that has failed, or has turned out to repeat another. */
int converge_abort(struct nodes *nodes, struct uid save, const struct failure *cause);

#endif
