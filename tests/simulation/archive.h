/* A second store, which syncs fill while the jobs save. */
#ifndef TESTS_SIMULATION_ARCHIVE_H
#define TESTS_SIMULATION_ARCHIVE_H

#include "tests/simulation/ledger.h"

/* Syncs whole runs and single checkpoints, with and without a prune. In between, it changes the
 * archive's policies, removes its checkpoints, and deletes its packs. */
void *act_as_archivist(void *arg);

/* The store tells of these as they happen, and before it tells the ledger. */
void archive_see_record(const struct record *record, const struct request *request);
void archive_see_removal(const char *key);

#endif
