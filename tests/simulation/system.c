/* What the library gets in place of the system's threads, clocks and entropy. The linker's --wrap
 * sends its calls here, so the library itself is the one that ships. */
#include "base/cores.h"
#include "catalog/catalog.h"
#include "tests/simulation/world.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WRAP(type, name, ...)        \
    type __wrap_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__)

#define START_OF_TIME (INT64_C(1800000000) * SECOND)

/* ---- Threads ---- */

static struct fiber *fiber_of(pthread_t thread)
{
    struct fiber *fiber;
    memcpy(&fiber, &thread, sizeof thread);
    return fiber;
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *arg)
{
    (void)attributes;
    *thread = (pthread_t)fiber_start(process_self(), run, arg);
    return 0;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    require(!result, "a thread's result is not simulated");
    fiber_join(fiber_of(thread));
    return 0;
}

WRAP(int, pthread_detach, pthread_t thread)
{
    fiber_detach(fiber_of(thread));
    return 0;
}

/* It lies in the bytes of a pthread_mutex_t, which start as zero. */
struct __attribute__((may_alias)) mutex {
    bool held, wanted;
};

WRAP(int, pthread_mutex_trylock, struct mutex *lock)
{
    if (lock->held)
        return EBUSY;
    lock->held = true;
    return 0;
}

WRAP(int, pthread_mutex_lock, struct mutex *lock)
{
    if (process_self()->steady_offset != 0 && one_in(32)) /* a simulated thread loses its core */
        world_sleep((int64_t)random_below(2 * MS));
    while (__wrap_pthread_mutex_trylock(lock) != 0) {
        lock->wanted = true;
        world_wait(lock, NEVER);
    }
    return 0;
}

WRAP(int, pthread_mutex_unlock, struct mutex *lock)
{
    require(lock->held, "a mutex was unlocked twice");
    if (lock->wanted)
        world_wake(lock);
    *lock = (struct mutex){0};
    return 0;
}

WRAP(int, pthread_cond_timedwait, pthread_cond_t *cond, struct mutex *lock,
     const struct timespec *until)
{
    int64_t deadline =
        until ? until->tv_sec * SECOND + until->tv_nsec / 1000 - process_self()->steady_offset
              : NEVER;
    __wrap_pthread_mutex_unlock(lock);
    bool woken = world_wait(cond, deadline);
    __wrap_pthread_mutex_lock(lock);
    return woken ? 0 : ETIMEDOUT;
}

WRAP(int, pthread_cond_wait, pthread_cond_t *cond, struct mutex *lock)
{
    return __wrap_pthread_cond_timedwait(cond, lock, NULL);
}

WRAP(int, pthread_cond_broadcast, pthread_cond_t *cond)
{
    world_wake(cond);
    return 0;
}

WRAP(int, pthread_cond_signal, pthread_cond_t *cond)
{
    return __wrap_pthread_cond_broadcast(cond);
}

/* Every process is alone on its host. */
WRAP(void, core_limits_read, struct core_limits *out)
{
    *out = (struct core_limits){.affinity = {random_below(UINT32_MAX), 2}};
}

/* ---- Time and chance ---- */

WRAP(int, clock_gettime, clockid_t clock, struct timespec *now)
{
    const struct process *self = process_self();
    int64_t time = world_now() + (clock == CLOCK_REALTIME ? START_OF_TIME + self->wall_offset
                                                          : self->steady_offset);
    *now = (struct timespec){time / SECOND, time % SECOND * 1000};
    return 0;
}

WRAP(int, usleep, useconds_t duration)
{
    world_sleep(duration);
    return 0;
}

WRAP(int, getentropy, uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)random_below(256);
    return 0;
}

/* ---- What would otherwise take most of a seed's time ---- */

int __real_catalog_begin(struct catalog *catalog, struct catalog_position *position, int wait_ms);

WRAP(int, catalog_begin, struct catalog *catalog, struct catalog_position *position, int wait_ms)
{
    /* A writer that finds it locked is left with stale hints. Whoever cannot do without it waits
     * longer, and gets it. */
    bool is_free =
        wait_ms >= 1000 || (process_self()->has_catalog && !(process_self()->job && one_in(2)));
    return is_free ? __real_catalog_begin(catalog, position, wait_ms)
                   : fail(CKPT_ECONFLICT, "the catalog is locked");
}

/* Buffers are used again, and have no huge pages to clear. */
static struct pages spare[1024];
static size_t spare_count;

WRAP(void, pages_free, struct pages *block)
{
    require(spare_count < COUNT_OF(spare), "there are too many buffers");
    if (block->data)
        spare[spare_count++] = *block;
    *block = (struct pages){0};
}

WRAP(int, pages_reserve, struct pages *block, size_t size)
{
    if (size <= block->size)
        return CKPT_OK;
    __wrap_pages_free(block);
    size = round_up(size, MIB);
    for (size_t i = spare_count; i-- > 0;) {
        if (spare[i].size == size) {
            *block = spare[i];
            spare[i] = spare[--spare_count];
            return CKPT_OK;
        }
    }
    *block = (struct pages){mmap(NULL, size, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                            size};
    require(block->data != MAP_FAILED, "there is no memory for a buffer");
    return CKPT_OK;
}
