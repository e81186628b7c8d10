/* Every set of worker threads: for a loop of known length, or for a queue that its user feeds. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include "base/system.h"

enum {
    MOST_WORKERS = 256,
    MOST_TRANSFERS = 16 /* for a queue whose threads each hold a block of a file */
};

/* Calls task(arg, worker, index) for each index below `count`, in rising order of start, on up to
 * `most` threads of which the caller is one. The first failure stops the rest and is returned
 * with its message. `worker` is below `most`, for indexing scratch space. */
typedef int (*parallel_task)(void *arg, unsigned worker, size_t index);
int parallel_for(size_t count, unsigned most, parallel_task task, void *arg);

/* The threads that serve one queue, and the lock that they share with its user. */
struct worker_pool {
    cancel_flag stop;
    pthread_mutex_t lock; /* guards the rest, and the queue */
    pthread_cond_t changed;
    pthread_t threads[MOST_WORKERS];
    unsigned count;
    struct failure first_failure;
};

void worker_pool_init(struct worker_pool *pool);

/* Sets `stop` and waits for the threads. Only `count` and `first_failure` may be used afterwards.
 */
void worker_pool_end(struct worker_pool *pool);

/* The rest is called with the lock. */

/* Starts one more thread, unless `wanted` or MOST_WORKERS are there. It fails only if that leaves
 * none, since having fewer costs only speed. */
int worker_pool_add(struct worker_pool *pool, uint64_t wanted, void *(*run)(void *), void *arg);

/* Whether a thread should go on. */
bool worker_pool_is_running(const struct worker_pool *pool);

/* Gives a thread's failure, or the user's cancel. */
int worker_pool_check(const struct worker_pool *pool, const cancel_flag *cancel);

/* Waits for a change, but so briefly that a cancel is noticed. */
void worker_pool_wait(struct worker_pool *pool);

#endif
