/* A cluster's jobs. Each resumes, saves a few steps and closes, unless it dies first. */
#ifndef TESTS_SIMULATION_CLUSTER_TRAINING_H
#define TESTS_SIMULATION_CLUSTER_TRAINING_H

#include "tests/simulation/cluster/facts.h"

/* `launch` has its ranks and disks. It starts after `delay`, and may be killed or lose the mirror.
 */
void training_start(struct launch *launch, int64_t delay);

/* Nothing befalls this one, and it saves enough steps past all others to replace them. */
void training_start_last(struct launch *launch);

#endif
