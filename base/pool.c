#include "base/pool.h"

#include "base/memory.h"

enum {
    POLL_MS = 50
};

void worker_pool_init(struct worker_pool *self)
{
    pthread_mutex_init(&self->lock, NULL);
    cond_init(&self->changed);
}

void worker_pool_end(struct worker_pool *self)
{
    pthread_mutex_lock(&self->lock);
    self->stop = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    for (unsigned i = 0; i < self->count; i++)
        pthread_join(self->threads[i], NULL);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}

static int start_worker(struct worker_pool *self, void *(*run)(void *), void *arg)
{
    TRY(thread_start(&self->threads[self->count], run, arg));
    self->count++;
    return CKPT_OK;
}

int worker_pool_add(struct worker_pool *self, uint64_t wanted, void *(*run)(void *), void *arg)
{
    if (self->count >= min_u64(wanted, MOST_WORKERS))
        return CKPT_OK;
    int rc = start_worker(self, run, arg);
    return self->count > 0 ? CKPT_OK : rc;
}

bool worker_pool_is_running(const struct worker_pool *self)
{
    return !self->stop && self->first_failure.status == CKPT_OK;
}

int worker_pool_check(const struct worker_pool *self, const cancel_flag *cancel)
{
    TRY(failure_raise(&self->first_failure));
    return cancel_check(cancel);
}

void worker_pool_wait(struct worker_pool *self)
{
    cond_wait_until(&self->changed, &self->lock, clock_steady_ms() + POLL_MS);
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
    struct parallel_loop *work = arg;
    unsigned worker = atomic_fetch_add(&work->workers, 1);
    while (!atomic_load(&work->failed)) {
        size_t index = atomic_fetch_add(&work->next, 1);
        if (index >= work->count)
            break;
        int rc = work->task(work->arg, worker, index);
        if (rc != CKPT_OK && !atomic_exchange(&work->failed, true))
            failure_keep(&work->first, rc);
    }
    return NULL;
}

int parallel_for(size_t count, unsigned most, parallel_task task, void *arg)
{
    struct parallel_loop work = {.task = task, .arg = arg, .count = count};
    struct worker_pool helpers = {0};
    worker_pool_init(&helpers);
    /* A thread that cannot start costs only speed: the others take its share. */
    size_t wanted = min_u64(min_u64(count, most), MOST_WORKERS);
    while (helpers.count + 1 < wanted && start_worker(&helpers, run_loop, &work) == CKPT_OK)
        continue;
    run_loop(&work);
    worker_pool_end(&helpers);
    return failure_raise(&work.first);
}
