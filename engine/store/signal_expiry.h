/* The names of the signals that ranks leave in a store, and the removal of forgotten ones. */
#ifndef ENGINE_STORE_SIGNAL_EXPIRY_H
#define ENGINE_STORE_SIGNAL_EXPIRY_H

#include "engine/store/store.h"

#define SIGNAL_BEGIN "begin"
#define SIGNAL_OUTCOME "outcome"
#define SIGNAL_HELLO "hello"

enum {
    SIGNAL_SIZE_HINT = 4096
};

/* Removes signals that are too old for any rank to be waiting on. */
int signal_remove_old(ckpt_store *store, const cancel_flag *cancel);

#endif
