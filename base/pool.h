/* The threads that serve one queue of transfers, and the lock that they share with its user. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include "base/system.h"

enum {
    MOST_WORKERS = 16
};

typedef struct workers {
    cancel_flag stop;
    pthread_mutex_t lock; /* guards the rest, and the queue */
    pthread_cond_t changed;
    pthread_t threads[MOST_WORKERS];
    unsigned count;
    failure first_failure;
} workers;

void workers_init(workers *self);

/* Stops the threads and waits for them. Only `count` may be used afterwards. */
void workers_end(workers *self);

/* The rest is called with the lock. */

/* Starts one more thread, unless `wanted` or MOST_WORKERS are there. It fails only if that leaves
 * none, since having fewer costs only speed. */
int workers_add(workers *self, uint64_t wanted, void *(*run)(void *), void *arg);

/* Whether a thread should go on. */
bool workers_are_needed(const workers *self);

/* Gives a thread's failure, or the user's cancel. */
int workers_check(const workers *self, const cancel_flag *cancel);

/* Waits for a change, but so briefly that a cancel is noticed. */
void workers_wait(workers *self);

#endif
