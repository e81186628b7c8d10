/* Signals are small objects through which the ranks of a job talk when they have only the store in
 * common. This names them, and removes those that were left behind. */
#ifndef ENGINE_STORE_SIGNAL_EXPIRY_H
#define ENGINE_STORE_SIGNAL_EXPIRY_H

#include "engine/store/store.h"

#define SIGNAL_BEGIN "begin"
#define SIGNAL_OUTCOME "outcome"
#define SIGNAL_HELLO "hello"
#define SIGNAL_NODE "node"

enum {
    SIGNAL_SIZE_HINT = 4096
};

/* Removes signals that are too old for any rank to be waiting on. */
int signal_remove_old(ckpt_store *store, const cancel_flag *cancel);

#endif
