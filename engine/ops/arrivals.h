/* Rank 0's wait for the other ranks' parts, which it finds by listing the save's folder. */
#ifndef ENGINE_OPS_ARRIVALS_H
#define ENGINE_OPS_ARRIVALS_H

#include "engine/ops/transaction.h"

/* Adds the parts as they arrive. It fails at a rank's note of failure, at an abort in the log, or
 * once nothing has been written for the store's timeout. */
int arrivals_collect(transaction *change, assembly *whole);

#endif
