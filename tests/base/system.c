/* Threads, waiting and fork. */
#include "base/system.h"
#include "base/pool.h"
#include "tests/support/scratch.h"

#include <signal.h>
#include <unistd.h>

enum {
    TASKS = 1000,
    WORKERS = 4
};

static atomic_int runs[TASKS], busy[WORKERS];

static int count_run(void *arg, unsigned worker, size_t index)
{
    (void)arg;
    if (worker >= WORKERS || busy[worker]++ != 0)
        return fail(CKPT_ECONFLICT, "worker %u is not this thread's alone", worker);
    runs[index]++;
    busy[worker]--;
    return CKPT_OK;
}

Test(parallel_for, every_index_runs_once_on_any_number_of_workers)
{
    expect_ok(parallel_for(0, WORKERS, count_run, NULL));
    for (unsigned workers = 0; workers <= WORKERS; workers++)
        expect_ok(parallel_for(TASKS, workers, count_run, NULL));
    for (size_t i = 0; i < TASKS; i++)
        cr_assert_eq(runs[i], WORKERS + 1);
}

static int fail_off_the_calling_thread(void *barrier, unsigned worker, size_t index)
{
    (void)worker;
    (void)index;
    pthread_barrier_wait(barrier);
    return gettid() == getpid() ? CKPT_OK : fail(CKPT_ECORRUPT, "met by a worker");
}

Test(parallel_for, tasks_run_at_once_and_a_failure_reaches_the_caller)
{
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, WORKERS);
    expect_error(parallel_for(WORKERS, WORKERS, fail_off_the_calling_thread, &barrier),
                 CKPT_ECORRUPT, "met by a worker");
}

static int fail_at_three(void *arg, unsigned worker, size_t index)
{
    TRY(count_run(arg, worker, index));
    return index == 3 ? fail(CKPT_EIO, "task 3") : CKPT_OK;
}

Test(parallel_for, a_failure_stops_the_rest)
{
    expect_error(parallel_for(TASKS, 1, fail_at_three, NULL), CKPT_EIO, "task 3");
    cr_assert(runs[3] == 1 && runs[4] == 0);
}

static void *blocks_interrupts(void *result)
{
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    *(bool *)result = sigismember(&blocked, SIGINT);
    return NULL;
}

Test(system, our_threads_leave_signals_to_the_host)
{
    bool in_thread = false, in_host;
    pthread_t thread;
    expect_ok(thread_start(&thread, blocks_interrupts, &in_thread));
    pthread_join(thread, NULL);
    blocks_interrupts(&in_host);
    cr_assert(in_thread && !in_host);
}

Test(system, backoff_doubles_up_to_its_limit_and_can_be_canceled)
{
    int64_t delay_ms = 4, start_us = clock_steady_us();
    expect_ok(backoff_sleep(&delay_ms, 10, NULL));
    cr_assert(delay_ms == 8 && clock_steady_us() - start_us >= 2000);
    expect_ok(backoff_sleep(&delay_ms, 10, NULL));
    cr_assert_eq(delay_ms, 10);
    cancel_flag cancel = true;
    delay_ms = 3600000;
    expect_error(backoff_sleep(&delay_ms, delay_ms, &cancel), CKPT_ECANCELED, "canceled");
}

Test(system, a_wait_that_nobody_ends_runs_to_its_time)
{
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t cond;
    cond_init(&cond);
    int64_t until = clock_steady_ms() + 10;
    pthread_mutex_lock(&lock);
    while (cond_wait_until(&cond, &lock, until))
        continue;
    pthread_mutex_unlock(&lock);
    cr_assert_geq(clock_steady_ms(), until);
}

Test(system, a_handle_of_another_process_is_refused)
{
    expect_ok(fork_check(getpid()));
    expect_error(fork_check(getppid()), CKPT_EFORKED, "open the store again");
}
