/* Clocks, randomness, threads and fork: what the library asks of the operating system. */
#ifndef BASE_SYSTEM_H
#define BASE_SYSTEM_H

#include "base/error.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

int64_t clock_wall_ms(void); /* since 1970: for people and for giving up, never for safety */
int64_t clock_steady_ms(void);
int64_t clock_steady_us(void);

int random_fill(void *bytes, size_t size);

/* Set from any thread to ask work to stop. Wherever one is passed, NULL means never. */
typedef atomic_bool cancel_flag;

int cancel_check(const cancel_flag *cancel); /* CKPT_ECANCELED once set */

/* Sleeps for about `*delay_ms` with jitter, then doubles it up to `longest_ms`. */
int backoff_sleep(int64_t *delay_ms, int64_t longest_ms, const cancel_flag *cancel);

/* Starts a thread that takes no signals, so the host's handlers run where the host expects. */
int thread_start(pthread_t *thread, void *(*run)(void *), void *arg);

/* A condition variable that times its waits on the steady clock. */
void cond_init(pthread_cond_t *cond);
bool cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock,
                     int64_t steady_ms); /* false: late */

/* Handles remember the process that made them. A child has none of their threads or buffers. */
int fork_check(pid_t owner);

#endif
