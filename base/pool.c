#include "base/pool.h"

#include "base/memory.h"

enum {
    POLL_MS = 50
};

void worker_pool_init(struct worker_pool *pool)
{
    pthread_mutex_init(&pool->lock, NULL);
    cond_init(&pool->changed);
}

void worker_pool_end(struct worker_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->stop = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    for (unsigned i = 0; i < pool->count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
}

static int start_worker(struct worker_pool *pool, void *(*run)(void *), void *arg)
{
    TRY(thread_start(&pool->threads[pool->count], run, arg));
    pool->count++;
    return CKPT_OK;
}

int worker_pool_add(struct worker_pool *pool, uint64_t wanted, void *(*run)(void *), void *arg)
{
    if (pool->count >= min_u64(wanted, MOST_WORKERS))
        return CKPT_OK;
    int rc = start_worker(pool, run, arg);
    return pool->count > 0 ? CKPT_OK : rc;
}

bool worker_pool_is_running(const struct worker_pool *pool)
{
    return !pool->stop && pool->first_failure.status == CKPT_OK;
}

int worker_pool_check(const struct worker_pool *pool, const cancel_flag *cancel)
{
    TRY(failure_raise(&pool->first_failure));
    return cancel_check(cancel);
}

void worker_pool_wait(struct worker_pool *pool)
{
    cond_wait_until(&pool->changed, &pool->lock, clock_steady_ms() + POLL_MS);
}

struct parallel_loop {
    parallel_task task;
    void *arg;
    size_t count;
    atomic_size_t next;
    atomic_uint workers;
    atomic_bool failed;
    struct failure first; /* written by the one thread that set `failed` */
};

static void *run_loop(void *arg)
{
    struct parallel_loop *loop = arg;
    unsigned worker = atomic_fetch_add(&loop->workers, 1);
    while (!atomic_load(&loop->failed)) {
        size_t index = atomic_fetch_add(&loop->next, 1);
        if (index >= loop->count)
            break;
        int rc = loop->task(loop->arg, worker, index);
        if (rc != CKPT_OK && !atomic_exchange(&loop->failed, true))
            failure_keep(&loop->first, rc);
    }
    return NULL;
}

int parallel_for(size_t count, unsigned most, parallel_task task, void *arg)
{
    struct parallel_loop loop = {.task = task, .arg = arg, .count = count};
    struct worker_pool helpers = {0};
    worker_pool_init(&helpers);
    /* A thread that cannot start costs only speed: the others take its share. */
    size_t wanted = min_u64(min_u64(count, most), MOST_WORKERS);
    while (helpers.count + 1 < wanted && start_worker(&helpers, run_loop, &loop) == CKPT_OK)
        continue;
    run_loop(&loop);
    worker_pool_end(&helpers);
    return failure_raise(&loop.first);
}
