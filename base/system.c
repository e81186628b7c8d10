#include "base/system.h"

#include "base/memory.h"

#include <errno.h>

#include <signal.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

static int64_t read_clock_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int64_t clock_wall_ms(void)
{
    return read_clock_us(CLOCK_REALTIME) / 1000;
}

int64_t clock_steady_ms(void)
{
    return clock_steady_us() / 1000;
}

int64_t clock_steady_us(void)
{
    return read_clock_us(CLOCK_MONOTONIC);
}

int random_fill(void *bytes, size_t size)
{
    return getentropy(bytes, size) == 0 ? CKPT_OK : fail_errno(errno, "cannot get random bytes");
}

int cancel_check(const cancel_flag *cancel)
{
    return cancel && atomic_load(cancel) ? fail(CKPT_ECANCELED, "canceled") : CKPT_OK;
}

int backoff_sleep(int64_t *delay_ms, int64_t longest_ms, const cancel_flag *cancel)
{
    enum {
        SLICE_US = 100000 /* how soon a cancel is noticed */
    };
    uint8_t jitter = 0;
    TRY(random_fill(&jitter, sizeof jitter));
    int64_t until = clock_steady_us() + *delay_ms * 1000 * (256 + jitter) / 512;
    *delay_ms = *delay_ms * 2 < longest_ms ? *delay_ms * 2 : longest_ms;
    for (int64_t left; (left = until - clock_steady_us()) > 0;) {
        TRY(cancel_check(cancel));
        usleep((useconds_t)(left < SLICE_US ? left : SLICE_US));
    }
    return cancel_check(cancel);
}

int thread_start(pthread_t *thread, void *(*run)(void *), void *arg)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error == 0)
        return CKPT_OK;
    fail_errno(error, "cannot start a thread");
    return CKPT_ENOMEM;
}

void cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, int64_t steady_ms)
{
    struct timespec until = {.tv_sec = steady_ms / 1000, .tv_nsec = steady_ms % 1000 * 1000000};
    return pthread_cond_timedwait(cond, lock, &until) == 0;
}

int fork_check(pid_t owner)
{
    if (owner == getpid())
        return CKPT_OK;
    return fail(CKPT_EFORKED, "this handle was inherited through fork: open the store again");
}
