/* Fetcher threads take the blocks in order while the window has room. A reader whose block is still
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
    struct storage *storage;
    struct arena arena;

    struct worker_pool fetchers; /* whose lock guards the rest */
    VEC(struct block) blocks;
    size_t next;
    uint64_t held_bytes;
    bool started;
};

int read_ahead_new(struct read_ahead **out, struct storage *storage)
{
    struct read_ahead *read_ahead = *out = mem_alloc(1, sizeof *read_ahead);
    if (!read_ahead)
        return CKPT_ENOMEM;
    read_ahead->storage = storage;
    worker_pool_init(&read_ahead->fetchers);
    return CKPT_OK;
}

int read_ahead_add(struct read_ahead_span **out, struct read_ahead *read_ahead, const char *key,
                   uint64_t size, uint64_t offset)
{
    struct read_ahead_span *span = arena_copy(
        &read_ahead->arena, &(struct read_ahead_span){key, offset, size, read_ahead->blocks.count},
        sizeof *span);
    if (!span)
        return CKPT_ENOMEM;
    for (; offset < size; offset += READ_AHEAD_BLOCK_BYTES) {
        uint32_t length = (uint32_t)min_u64(READ_AHEAD_BLOCK_BYTES, size - offset);
        TRY(VEC_PUSH(
            &read_ahead->blocks,
            (struct block){.span = span, .offset = offset, .size = length, .unread = length}));
    }
    *out = span;
    return CKPT_OK;
}

/* Called with the lock, which it lets go meanwhile. */
static void fetch(struct read_ahead *read_ahead, struct block *wanted, const cancel_flag *cancel)
{
    wanted->phase = BLOCK_FETCHING;
    read_ahead->held_bytes += wanted->size;
    pthread_mutex_unlock(&read_ahead->fetchers.lock);
    uint8_t *bytes = mem_resize(NULL, wanted->size + 1);
    bool last = wanted->offset + wanted->size == wanted->span->object_size;
    int rc = bytes ? objects_read(read_ahead->storage, wanted->span->key, wanted->offset, bytes,
                                  wanted->size, last, cancel)
                   : CKPT_ENOMEM;
    pthread_mutex_lock(&read_ahead->fetchers.lock);
    failure_keep(&read_ahead->fetchers.first_failure, rc);
    wanted->bytes = bytes;
    wanted->phase = BLOCK_READY;
    pthread_cond_broadcast(&read_ahead->fetchers.changed);
}

static void *run_fetcher(void *arg)
{
    struct read_ahead *read_ahead = arg;
    pthread_mutex_lock(&read_ahead->fetchers.lock);
    while (worker_pool_is_running(&read_ahead->fetchers) &&
           read_ahead->next < read_ahead->blocks.count) {
        if (read_ahead->blocks.items[read_ahead->next].phase != BLOCK_WAITING)
            read_ahead->next++;
        else if (read_ahead->held_bytes >= WINDOW_BYTES)
            pthread_cond_wait(&read_ahead->fetchers.changed, &read_ahead->fetchers.lock);
        else
            fetch(read_ahead, &read_ahead->blocks.items[read_ahead->next],
                  &read_ahead->fetchers.stop);
    }
    pthread_mutex_unlock(&read_ahead->fetchers.lock);
    return NULL;
}

/* If none can start, the readers fetch for themselves. */
static void start_fetchers(struct read_ahead *read_ahead)
{
    uint64_t wanted =
        min_u64(storage_traits(read_ahead->storage)->concurrency, read_ahead->blocks.count);
    read_ahead->started = true;
    for (uint64_t i = 0; i < wanted; i++)
        worker_pool_add(&read_ahead->fetchers, min_u64(wanted, MOST_TRANSFERS), run_fetcher,
                        read_ahead);
}

/* Sets `*held` if the block has its bytes, and must then be given back. */
static int take(bool *held, struct read_ahead *read_ahead, struct block *wanted,
                const cancel_flag *cancel)
{
    pthread_mutex_lock(&read_ahead->fetchers.lock);
    if (!read_ahead->started)
        start_fetchers(read_ahead);
    if (wanted->phase == BLOCK_WAITING)
        fetch(read_ahead, wanted, cancel);
    int rc;
    while ((rc = worker_pool_check(&read_ahead->fetchers, cancel)) == CKPT_OK &&
           wanted->phase == BLOCK_FETCHING)
        worker_pool_wait(&read_ahead->fetchers);
    *held = rc == CKPT_OK && wanted->phase == BLOCK_READY;
    wanted->readers += *held;
    pthread_mutex_unlock(&read_ahead->fetchers.lock);
    return rc;
}

static void give_back(struct read_ahead *read_ahead, struct block *held, size_t bytes_read)
{
    pthread_mutex_lock(&read_ahead->fetchers.lock);
    held->unread -= (uint32_t)min_u64(held->unread, bytes_read);
    if (--held->readers == 0 && held->unread == 0) {
        mem_free(held->bytes);
        held->bytes = NULL;
        held->phase = BLOCK_SPENT;
        read_ahead->held_bytes -= held->size;
        pthread_cond_broadcast(&read_ahead->fetchers.changed);
    }
    pthread_mutex_unlock(&read_ahead->fetchers.lock);
}

int read_ahead_read(struct read_ahead *read_ahead, const struct read_ahead_span *span,
                    uint64_t offset, void *bytes, size_t size, const cancel_flag *cancel)
{
    uint8_t *to = bytes;
    while (size > 0 && offset >= span->offset) {
        struct block *from =
            &read_ahead->blocks
                 .items[span->first_block + (offset - span->offset) / READ_AHEAD_BLOCK_BYTES];
        bool held;
        TRY(take(&held, read_ahead, from, cancel));
        if (!held)
            break;
        size_t step = min_u64(size, from->offset + from->size - offset);
        memcpy(to, from->bytes + (offset - from->offset), step);
        give_back(read_ahead, from, step);
        to += step;
        offset += step;
        size -= step;
    }
    return objects_read(read_ahead->storage, span->key, offset, to, size, false, cancel);
}

void read_ahead_free(struct read_ahead *read_ahead)
{
    if (!read_ahead)
        return;
    worker_pool_end(&read_ahead->fetchers);
    VEC_EACH (block, &read_ahead->blocks)
        mem_free(block->bytes);
    VEC_FREE(&read_ahead->blocks);
    arena_free(&read_ahead->arena);
    mem_free(read_ahead);
}
