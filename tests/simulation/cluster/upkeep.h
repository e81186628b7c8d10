/* What is done to a cluster's stores beside its jobs. Each process takes its site as its argument.
 */
#ifndef TESTS_SIMULATION_CLUSTER_UPKEEP_H
#define TESTS_SIMULATION_CLUSTER_UPKEEP_H

#include "tests/simulation/site.h"

void upkeep_start(const char *role, void *(*act)(void *), enum site where);

void *upkeep_drain(void *where);
bool upkeep_take_request_to_drain(void); /* that a drain has made since the last call */
void *upkeep_collect(void *where);
void *upkeep_remove(void *where);    /* one of its checkpoints, everywhere */
void *upkeep_block(void *where);     /* makes it full or read-only for a while */
void *upkeep_lose_pack(void *where); /* of the mirror */

/* Alone in the cluster: cleans up, and checks that nothing is left without a reason. From the
 * mirror it also loads every checkpoint. */
void *upkeep_audit(void *site);

#endif
