/* The staging ring, and the copying of host memory into it. */
#include "engine/pipeline/stage.h"

#include "base/pool.h"
#include "engine/pipeline/deltas.h"

enum {
    STUCK_CHECK_MS = 100,
    MOST_UNHASHED_BYTES = 32 << 20,
    WINDOW_BYTES = 6 * BATCH_BYTES
};

/* Positions only grow; a position modulo the capacity is a place in the ring. */
struct slot {
    uint64_t position;
    bool captured, released;
};

int stage_init(struct stage *stage, struct plan *plan, struct dedup *dedup,
               struct workspace *workspace, size_t limit)
{
    *stage = (struct stage){.plan = plan, .dedup = dedup, .workspace = workspace};
    pthread_mutex_init(&stage->lock, NULL);
    cond_init(&stage->changed);
    /* Without cores to spare, encoding beside the capture would only hold the caller longer. */
    stage->encoding = workspace->cores >= 2 * workspace->threads;
    stage->slots = arena_alloc(&plan->arena, plan->batches.count, sizeof *stage->slots);
    if (!stage->slots)
        return CKPT_ENOMEM;
    if (plan_compared_bytes(plan) > WINDOW_BYTES && limit / 2 >= WINDOW_BYTES) {
        plan_unstage_compared(plan);
        stage->window_bytes = WINDOW_BYTES;
    }
    uint64_t total = 64;
    VEC_EACH (batch, &plan->batches)
        total += batch->staged_bytes;
    stage->capacity = min_u64(total, (limit - stage->window_bytes) / 64 * 64);
    uint64_t position = 0;
    for (size_t i = 0; i < plan->batches.count; i++) {
        size_t size = plan->batches.items[i].staged_bytes;
        if (position % stage->capacity + size > stage->capacity)
            position = round_up(position, stage->capacity);
        stage->slots[i].position = position;
        position += size;
    }
    return CKPT_OK;
}

void stage_free(struct stage *stage)
{
    pthread_cond_destroy(&stage->changed);
    pthread_mutex_destroy(&stage->lock);
}

static void set_and_notify(struct stage *stage, bool *flag)
{
    pthread_mutex_lock(&stage->lock);
    *flag = true;
    if (stage->encoding || stage->stopped)
        pthread_cond_broadcast(&stage->changed);
    pthread_mutex_unlock(&stage->lock);
}

/* With the lock held. */
static bool is_full(const struct stage *stage, size_t index)
{
    uint64_t end = stage->slots[index].position + stage->plan->batches.items[index].staged_bytes;
    return end - stage->slots[stage->oldest].position > stage->capacity;
}

bool stage_has_room(struct stage *stage, size_t index)
{
    pthread_mutex_lock(&stage->lock);
    bool has_room = !stage->stopped && !is_full(stage, index);
    pthread_mutex_unlock(&stage->lock);
    return has_room;
}

bool stage_await_room(struct stage *stage, size_t index)
{
    pthread_mutex_lock(&stage->lock);
    while (!stage->stopped && is_full(stage, index)) {
        if (!stage->encoding) {
            stage->encoding = true;
            pthread_cond_broadcast(&stage->changed);
        }
        if (!cond_wait_until(&stage->changed, &stage->lock, clock_steady_ms() + STUCK_CHECK_MS) &&
            failure_keep(&stage->capture_failure,
                         storage_check_stuck(stage->dedup->reuse.log->storage))) {
            stage->stopped = true;
            pthread_cond_broadcast(&stage->changed);
        }
    }
    bool go = !stage->stopped;
    pthread_mutex_unlock(&stage->lock);
    return go;
}

uint8_t *stage_place(const struct stage *stage, size_t index, struct planned_chunk *planned)
{
    uint8_t *room = stage->workspace->ring.data + stage->slots[index].position % stage->capacity +
                    planned->staged_at;
    planned->staged = room;
    return room;
}

uint8_t *stage_place_in_window(const struct stage *stage, uint64_t position,
                               struct planned_chunk *planned)
{
    uint8_t *room = stage->workspace->ring.data + stage->capacity + position % stage->window_bytes +
                    planned->staged_at;
    planned->staged = room;
    return room;
}

void stage_fill(struct stage *stage, size_t index)
{
    set_and_notify(stage, &stage->slots[index].captured);
}

void stage_fail(struct stage *stage, int status)
{
    if (status == CKPT_OK)
        return;
    pthread_mutex_lock(&stage->lock);
    failure_keep(&stage->capture_failure, status);
    pthread_mutex_unlock(&stage->lock);
    stage_stop(stage);
}

/* Hashing a chunk is cheaper than copying it, but doing both is dearer than copying alone. Changed
 * chunks tend to follow each other, so the longer a thread has met only those, the more it copies
 * before it hashes one again. It copies no more in vain than it had to copy just before. */
struct change_run {
    uint64_t changed_bytes, unhashed_allowance;
};

struct capture {
    struct stage *stage;
    struct change_run change_runs[MAX_THREADS];
    bool has_bases; /* the ring has the last save's chunks where this one's are to go */
    struct delta_capture deltas;
    struct pages spares[MAX_THREADS];
};

static bool is_worth_hashing(struct change_run *change_run, uint64_t size)
{
    if (size > change_run->unhashed_allowance)
        return true;
    change_run->unhashed_allowance -= size;
    change_run->changed_bytes += size;
    return false;
}

static void note_hashed(struct change_run *change_run, uint64_t size, bool changed)
{
    change_run->changed_bytes = changed ? change_run->changed_bytes + size : 0;
    change_run->unhashed_allowance = min_u64(change_run->changed_bytes, MOST_UNHASHED_BYTES);
}

static int capture_chunk(struct capture *capture, unsigned worker, size_t index,
                         struct planned_chunk *planned)
{
    struct stage *stage = capture->stage;
    struct change_run *change_run = &capture->change_runs[worker];
    struct dedup *dedup = stage->dedup;
    size_t size = planned->chunk->raw_size;
    const uint8_t *direct = view_direct(&planned->from->view, planned->local);
    bool may_skip = dedup_can_recall(dedup) && reuse_suits(&planned->from->entry, planned->chunk);
    if (direct && (!planned->own || (may_skip && is_worth_hashing(change_run, size)))) {
        planned->chunk->check = checksum_of(direct, size);
        planned->hashed = true;
        if (!planned->own)
            return CKPT_OK;
        planned->placed = dedup_recall(dedup, planned->chunk, planned_position(planned));
        note_hashed(change_run, size, !planned->placed);
        if (planned->placed) {
            planned_note_nan(planned, direct);
            return CKPT_OK;
        }
    }
    uint8_t *room = stage_place(stage, index, planned);
    if (capture->has_bases && direct && deltas_suit(planned) &&
        deltas_capture(&capture->deltas, planned, room, direct, &capture->spares[worker]))
        return CKPT_OK;
    return view_read(&planned->from->view, planned->local, room, size);
}

static int capture_batch(void *arg, unsigned worker, size_t index)
{
    struct capture *capture = arg;
    struct stage *stage = capture->stage;
    if (!stage_await_room(stage, index))
        return CKPT_OK;
    const struct batch *batch = &stage->plan->batches.items[index];
    for (size_t i = 0; i < batch->count; i++) {
        struct planned_chunk *planned = &stage->plan->chunks.items[batch->first + i];
        int rc = capture_chunk(capture, worker, index, planned);
        stage_fail(stage, rc);
        TRY(rc);
    }
    stage_fill(stage, index);
    return CKPT_OK;
}

/* Zero if the ring is too small to hold all the chunks at once. */
static struct checksum layout_of(const struct stage *stage)
{
    const struct plan *plan = stage->plan;
    size_t count = plan->batches.count;
    if (!plan->keeps_bases || count == 0 || stage->slots[count - 1].position >= stage->capacity)
        return (struct checksum){0};
    struct checksum layout = checksum_of(&stage->workspace->ring, sizeof(struct pages));
    for (size_t index = 0; index < plan->host_batches; index++) {
        const struct planned_chunk *planned = &plan->chunks.items[plan->batches.items[index].first];
        for (size_t left = plan->batches.items[index].count; left > 0; left--, planned++) {
            uint64_t place = stage->slots[index].position + planned->staged_at;
            if (deltas_suit(planned))
                layout = checksum_chain(checksum_chain(layout, planned_position(planned)),
                                        checksum_of(&place, sizeof place));
        }
    }
    return layout;
}

static bool ring_has_bases(struct stage *stage)
{
    struct workspace *workspace = stage->workspace;
    struct checksum before = workspace->ring_layout;
    workspace->ring_layout = layout_of(stage);
    return !checksum_equal(before, (struct checksum){0}) &&
           checksum_equal(before, workspace->ring_layout) &&
           pages_reserve(&workspace->deltas, workspace->delta_bytes) == CKPT_OK;
}

int stage_capture(struct stage *stage, bool holds_training)
{
    struct capture capture = {
        .stage = stage,
        .has_bases = ring_has_bases(stage),
        .deltas = {.workspace = stage->workspace, .holds_training = holds_training}};
    int rc =
        parallel_for(stage->plan->host_batches, stage->workspace->threads, capture_batch, &capture);
    set_and_notify(stage, &stage->encoding);
    for (size_t i = 0; i < COUNT_OF(capture.spares); i++)
        pages_free(&capture.spares[i]);
    return rc;
}

/* Releases the lock. */
static int end_wait(struct stage *stage)
{
    int rc = failure_raise(&stage->capture_failure);
    if (rc == CKPT_OK && stage->stopped)
        rc = fail(CKPT_ECANCELED, "canceled");
    pthread_mutex_unlock(&stage->lock);
    return rc;
}

int stage_await(struct stage *stage, size_t index)
{
    pthread_mutex_lock(&stage->lock);
    while (!stage->stopped && !(stage->encoding && stage->slots[index].captured))
        pthread_cond_wait(&stage->changed, &stage->lock);
    return end_wait(stage);
}

void stage_hold(struct stage *stage)
{
    stage->on_hold = stage->encoding = true;
}

void stage_approve(struct stage *stage)
{
    pthread_mutex_lock(&stage->lock);
    stage->on_hold = false;
    pthread_cond_broadcast(&stage->changed);
    pthread_mutex_unlock(&stage->lock);
}

int stage_await_approval(struct stage *stage)
{
    pthread_mutex_lock(&stage->lock);
    while (!stage->stopped && stage->on_hold)
        pthread_cond_wait(&stage->changed, &stage->lock);
    return end_wait(stage);
}

void stage_release(struct stage *stage, size_t index)
{
    pthread_mutex_lock(&stage->lock);
    stage->slots[index].released = true;
    while (stage->oldest + 1 < stage->plan->batches.count && stage->slots[stage->oldest].released)
        stage->oldest++;
    pthread_cond_broadcast(&stage->changed);
    pthread_mutex_unlock(&stage->lock);
}

void stage_stop(struct stage *stage)
{
    set_and_notify(stage, &stage->stopped);
}
