/* Fetchers take the blocks in order while the window has room. A reader whose block is still
 * waiting fetches it itself, so no order of reads can leave everyone waiting. */
#include "engine/files/read_ahead.h"

#include "base/pool.h"

#include <string.h>

enum {
    WINDOW_BYTES = 192 << 20
};

struct read_ahead_span {
    const char *key;
    uint64_t offset, object_size;
    size_t first_block;
};

struct block {
    const struct read_ahead_span *span;
    uint64_t offset;
    uint32_t size, unread, readers;
    enum {
        BLOCK_WAITING,
        BLOCK_FETCHING,
        BLOCK_READY,
        BLOCK_SPENT
    } phase;
    uint8_t *bytes;
};

struct read_ahead {
    struct storage *io;
    struct arena memory;

    struct worker_pool fetchers; /* whose lock guards the rest */
    VEC(struct block) blocks;
    size_t next;
    uint64_t held_bytes;
    bool started;
};

int read_ahead_new(struct read_ahead **out, struct storage *io)
{
    struct read_ahead *self = *out = mem_alloc(1, sizeof *self);
    if (!self)
        return CKPT_ENOMEM;
    self->io = io;
    worker_pool_init(&self->fetchers);
    return CKPT_OK;
}

int read_ahead_add(struct read_ahead_span **out, struct read_ahead *self, const char *key,
                   uint64_t size, uint64_t offset)
{
    struct read_ahead_span *span =
        arena_copy(&self->memory, &(struct read_ahead_span){key, offset, size, self->blocks.count},
                   sizeof *span);
    if (!span)
        return CKPT_ENOMEM;
    for (; offset < size; offset += AHEAD_BLOCK_BYTES) {
        uint32_t length = (uint32_t)min_u64(AHEAD_BLOCK_BYTES, size - offset);
        TRY(VEC_PUSH(
            &self->blocks,
            (struct block){.span = span, .offset = offset, .size = length, .unread = length}));
    }
    *out = span;
    return CKPT_OK;
}

/* Called with the lock, which it lets go meanwhile. */
static void fetch(struct read_ahead *self, struct block *wanted, const cancel_flag *cancel)
{
    wanted->phase = BLOCK_FETCHING;
    self->held_bytes += wanted->size;
    pthread_mutex_unlock(&self->fetchers.lock);
    uint8_t *bytes = mem_resize(NULL, wanted->size + 1);
    bool last = wanted->offset + wanted->size == wanted->span->object_size;
    int rc = bytes ? objects_read(self->io, wanted->span->key, wanted->offset, bytes, wanted->size,
                                  last, cancel)
                   : CKPT_ENOMEM;
    pthread_mutex_lock(&self->fetchers.lock);
    failure_keep(&self->fetchers.first_failure, rc);
    wanted->bytes = bytes;
    wanted->phase = BLOCK_READY;
    pthread_cond_broadcast(&self->fetchers.changed);
}

static void *run_fetcher(void *arg)
{
    struct read_ahead *self = arg;
    pthread_mutex_lock(&self->fetchers.lock);
    while (worker_pool_is_running(&self->fetchers) && self->next < self->blocks.count) {
        if (self->blocks.items[self->next].phase != BLOCK_WAITING)
            self->next++;
        else if (self->held_bytes >= WINDOW_BYTES)
            pthread_cond_wait(&self->fetchers.changed, &self->fetchers.lock);
        else
            fetch(self, &self->blocks.items[self->next], &self->fetchers.stop);
    }
    pthread_mutex_unlock(&self->fetchers.lock);
    return NULL;
}

/* If none can start, the readers fetch for themselves. */
static void start_fetchers(struct read_ahead *self)
{
    uint64_t wanted = min_u64(storage_traits(self->io)->concurrency, self->blocks.count);
    self->started = true;
    for (uint64_t i = 0; i < wanted; i++)
        worker_pool_add(&self->fetchers, min_u64(wanted, MOST_TRANSFERS), run_fetcher, self);
}

/* Sets `*held` if the block has its bytes, and must then be given back. */
static int take(bool *held, struct read_ahead *self, struct block *wanted,
                const cancel_flag *cancel)
{
    pthread_mutex_lock(&self->fetchers.lock);
    if (!self->started)
        start_fetchers(self);
    if (wanted->phase == BLOCK_WAITING)
        fetch(self, wanted, cancel);
    int rc;
    while ((rc = worker_pool_check(&self->fetchers, cancel)) == CKPT_OK &&
           wanted->phase == BLOCK_FETCHING)
        worker_pool_wait(&self->fetchers);
    *held = rc == CKPT_OK && wanted->phase == BLOCK_READY;
    wanted->readers += *held;
    pthread_mutex_unlock(&self->fetchers.lock);
    return rc;
}

static void give_back(struct read_ahead *self, struct block *held, size_t bytes_read)
{
    pthread_mutex_lock(&self->fetchers.lock);
    held->unread -= (uint32_t)min_u64(held->unread, bytes_read);
    if (--held->readers == 0 && held->unread == 0) {
        mem_free(held->bytes);
        held->bytes = NULL;
        held->phase = BLOCK_SPENT;
        self->held_bytes -= held->size;
        pthread_cond_broadcast(&self->fetchers.changed);
    }
    pthread_mutex_unlock(&self->fetchers.lock);
}

int read_ahead_read(struct read_ahead *self, const struct read_ahead_span *span, uint64_t offset,
                    void *bytes, size_t size, const cancel_flag *cancel)
{
    uint8_t *to = bytes;
    while (size > 0 && offset >= span->offset) {
        struct block *from =
            &self->blocks.items[span->first_block + (offset - span->offset) / AHEAD_BLOCK_BYTES];
        bool held;
        TRY(take(&held, self, from, cancel));
        if (!held)
            break;
        size_t step = min_u64(size, from->offset + from->size - offset);
        memcpy(to, from->bytes + (offset - from->offset), step);
        give_back(self, from, step);
        to += step;
        offset += step;
        size -= step;
    }
    return objects_read(self->io, span->key, offset, to, size, false, cancel);
}

void read_ahead_free(struct read_ahead *self)
{
    if (!self)
        return;
    worker_pool_end(&self->fetchers);
    VEC_EACH (each, &self->blocks)
        mem_free(each->bytes);
    VEC_FREE(&self->blocks);
    arena_free(&self->memory);
    mem_free(self);
}
