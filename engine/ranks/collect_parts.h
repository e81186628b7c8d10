/* Rank 0's wait for the other ranks' parts, which it finds by listing the save's folder. */
#ifndef ENGINE_RANKS_COLLECT_PARTS_H
#define ENGINE_RANKS_COLLECT_PARTS_H

#include "engine/store/transaction.h"

/* Adds the parts as they arrive. It fails at a rank's note of failure, at an abort in the log, or
 * once nothing has been written for the store's timeout. */
int collect_parts(struct transaction *transaction, struct assembly *assembly);

#endif
