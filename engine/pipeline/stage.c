#include "engine/pipeline/stage.h"

#include "base/pool.h"

enum {
    STUCK_CHECK_MS = 100,
    MOST_UNHASHED_BYTES = 32 << 20
};

/* Positions only grow; a position modulo the capacity is a place in the ring. */
struct slot {
    uint64_t position;
    bool captured, released;
};

int stage_init(struct stage *ring, struct plan *work, struct dedup *finder, struct workspace *space,
               size_t limit)
{
    *ring = (struct stage){.work = work, .finder = finder, .space = space};
    pthread_mutex_init(&ring->lock, NULL);
    cond_init(&ring->changed);
    /* Without cores to spare, encoding beside the capture would only hold the caller longer. */
    ring->encoding = cpu_count() >= 2 * space->threads;
    ring->slots = arena_alloc(&work->memory, work->batches.count, sizeof *ring->slots);
    if (!ring->slots)
        return CKPT_ENOMEM;
    uint64_t total = 64;
    VEC_EACH (each, &work->batches)
        total += each->staged_bytes;
    ring->capacity = min_u64(total, limit / 64 * 64);
    uint64_t position = 0;
    for (size_t i = 0; i < work->batches.count; i++) {
        size_t size = work->batches.items[i].staged_bytes;
        if (position % ring->capacity + size > ring->capacity)
            position = round_up(position, ring->capacity);
        ring->slots[i].position = position;
        position += size;
    }
    return CKPT_OK;
}

void stage_free(struct stage *ring)
{
    pthread_cond_destroy(&ring->changed);
    pthread_mutex_destroy(&ring->lock);
}

static void set_and_tell(struct stage *ring, bool *flag)
{
    pthread_mutex_lock(&ring->lock);
    *flag = true;
    if (ring->encoding || ring->stopped)
        pthread_cond_broadcast(&ring->changed);
    pthread_mutex_unlock(&ring->lock);
}

/* With the lock held. */
static bool is_full(const struct stage *ring, size_t index)
{
    uint64_t end = ring->slots[index].position + ring->work->batches.items[index].staged_bytes;
    return end - ring->slots[ring->oldest].position > ring->capacity;
}

bool stage_has_room(struct stage *ring, size_t index)
{
    pthread_mutex_lock(&ring->lock);
    bool has_room = !ring->stopped && !is_full(ring, index);
    pthread_mutex_unlock(&ring->lock);
    return has_room;
}

bool stage_await_room(struct stage *ring, size_t index)
{
    pthread_mutex_lock(&ring->lock);
    while (!ring->stopped && is_full(ring, index)) {
        if (!ring->encoding) {
            ring->encoding = true;
            pthread_cond_broadcast(&ring->changed);
        }
        if (!cond_wait_until(&ring->changed, &ring->lock, clock_steady_ms() + STUCK_CHECK_MS) &&
            failure_keep(&ring->capture_failure, storage_check_stuck(ring->finder->rule.log->io))) {
            ring->stopped = true;
            pthread_cond_broadcast(&ring->changed);
        }
    }
    bool go = !ring->stopped;
    pthread_mutex_unlock(&ring->lock);
    return go;
}

uint8_t *stage_place(const struct stage *ring, size_t index, struct planned_chunk *each)
{
    uint8_t *room =
        ring->space->ring.data + ring->slots[index].position % ring->capacity + each->staged_at;
    each->staged = room;
    return room;
}

void stage_fill(struct stage *ring, size_t index)
{
    set_and_tell(ring, &ring->slots[index].captured);
}

void stage_fail(struct stage *ring, int status)
{
    if (status == CKPT_OK)
        return;
    pthread_mutex_lock(&ring->lock);
    failure_keep(&ring->capture_failure, status);
    pthread_mutex_unlock(&ring->lock);
    stage_stop(ring);
}

/* Hashing a chunk is cheaper than copying it, but doing both is dearer than copying alone. Changed
 * chunks tend to follow each other, so the longer a thread has met only those, the more it copies
 * before it hashes one again. It copies no more in vain than it had to copy just before. */
struct change_run {
    uint64_t changed_bytes, unhashed_allowance;
};

struct capture {
    struct stage *ring;
    struct change_run streaks[MAX_THREADS];
};

static bool is_worth_hashing(struct change_run *seen, uint64_t size)
{
    if (size > seen->unhashed_allowance)
        return true;
    seen->unhashed_allowance -= size;
    seen->changed_bytes += size;
    return false;
}

static void note_hashed(struct change_run *seen, uint64_t size, bool changed)
{
    seen->changed_bytes = changed ? seen->changed_bytes + size : 0;
    seen->unhashed_allowance = min_u64(seen->changed_bytes, MOST_UNHASHED_BYTES);
}

static int capture_chunk(struct stage *ring, size_t index, struct planned_chunk *each,
                         struct change_run *seen)
{
    struct dedup *finder = ring->finder;
    size_t size = each->row->raw_size;
    const uint8_t *direct = view_direct(&each->from->memory, each->local);
    bool may_skip = dedup_can_recall(finder) && reuse_suits(&each->from->entry, each->row);
    if (direct && (!each->own || (may_skip && is_worth_hashing(seen, size)))) {
        each->row->check = checksum_of(direct, size);
        each->hashed = true;
        if (!each->own)
            return CKPT_OK;
        each->placed = dedup_recall(finder, each->row);
        note_hashed(seen, size, !each->placed);
        if (each->placed)
            return CKPT_OK;
    }
    return view_read(&each->from->memory, each->local, stage_place(ring, index, each), size);
}

static int capture_batch(void *arg, unsigned worker, size_t index)
{
    struct capture *copying = arg;
    struct stage *ring = copying->ring;
    if (!stage_await_room(ring, index))
        return CKPT_OK;
    const struct batch *group = &ring->work->batches.items[index];
    for (size_t i = 0; i < group->count; i++) {
        struct planned_chunk *each = &ring->work->cuts.items[group->first + i];
        int rc = capture_chunk(ring, index, each, &copying->streaks[worker]);
        stage_fail(ring, rc);
        TRY(rc);
    }
    stage_fill(ring, index);
    return CKPT_OK;
}

int stage_capture(struct stage *ring)
{
    struct capture copying = {.ring = ring};
    int rc = parallel_for(ring->work->host_batches, ring->space->threads, capture_batch, &copying);
    set_and_tell(ring, &ring->encoding);
    return rc;
}

/* Releases the lock. */
static int end_wait(struct stage *ring)
{
    int rc = failure_raise(&ring->capture_failure);
    if (rc == CKPT_OK && ring->stopped)
        rc = fail(CKPT_ECANCELED, "canceled");
    pthread_mutex_unlock(&ring->lock);
    return rc;
}

int stage_await(struct stage *ring, size_t index)
{
    pthread_mutex_lock(&ring->lock);
    while (!ring->stopped && !(ring->encoding && ring->slots[index].captured))
        pthread_cond_wait(&ring->changed, &ring->lock);
    return end_wait(ring);
}

void stage_hold(struct stage *ring)
{
    ring->on_hold = ring->encoding = true;
}

void stage_approve(struct stage *ring)
{
    pthread_mutex_lock(&ring->lock);
    ring->on_hold = false;
    pthread_cond_broadcast(&ring->changed);
    pthread_mutex_unlock(&ring->lock);
}

int stage_await_approval(struct stage *ring)
{
    pthread_mutex_lock(&ring->lock);
    while (!ring->stopped && ring->on_hold)
        pthread_cond_wait(&ring->changed, &ring->lock);
    return end_wait(ring);
}

void stage_release(struct stage *ring, size_t index)
{
    pthread_mutex_lock(&ring->lock);
    ring->slots[index].released = true;
    while (ring->oldest + 1 < ring->work->batches.count && ring->slots[ring->oldest].released)
        ring->oldest++;
    pthread_cond_broadcast(&ring->changed);
    pthread_mutex_unlock(&ring->lock);
}

void stage_stop(struct stage *ring)
{
    set_and_tell(ring, &ring->stopped);
}
