/* One seed of a cluster: a run is started again and again on the nodes' disks, with or without a
 * mirror, and then drained and audited. */
#ifndef TESTS_SIMULATION_CLUSTER_SCENARIO_H
#define TESTS_SIMULATION_CLUSTER_SCENARIO_H

void cluster_simulate(void);

#endif
