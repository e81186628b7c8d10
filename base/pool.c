#include "base/pool.h"

#include "base/memory.h"

enum {
    POLL_MS = 50
};

void workers_init(workers *self)
{
    pthread_mutex_init(&self->lock, NULL);
    cond_init(&self->changed);
}

void workers_end(workers *self)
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

int workers_add(workers *self, uint64_t wanted, void *(*run)(void *), void *arg)
{
    if (self->count >= min_u64(wanted, MOST_WORKERS))
        return CKPT_OK;
    int rc = thread_start(&self->threads[self->count], run, arg);
    self->count += rc == CKPT_OK;
    return self->count > 0 ? CKPT_OK : rc;
}

bool workers_are_needed(const workers *self)
{
    return !self->stop && self->first_failure.status == CKPT_OK;
}

int workers_check(const workers *self, const cancel_flag *cancel)
{
    TRY(failure_raise(&self->first_failure));
    return cancel_check(cancel);
}

void workers_wait(workers *self)
{
    cond_wait_until(&self->changed, &self->lock, clock_steady_ms() + POLL_MS);
}
