/* The thread that queues a save's device copies, and hands each batch to the encoders once its
 * copies have finished. */
#include "engine/pipeline/from_device.h"

#include "engine/gpu/copy_batch.h"

/* Batches are queued in copy groups, each ending in an event that releases them to the encoders. */
enum {
    COPY_GROUPS = 32,
    SMALLEST_COPY_GROUP = 4 << 20,
    EVENT_OF_PROMPT = DEVICE_STREAM_FIRST_EVENT,
    EVENT_OF_ALL,
    FIRST_COPY_GROUP_EVENT
};

void from_device_init(struct from_device *from_device)
{
    *from_device = (struct from_device){.reached = COPIES_IDLE};
    pthread_mutex_init(&from_device->lock, NULL);
    cond_init(&from_device->changed);
}

void from_device_close(struct from_device *from_device)
{
    device_stream_close(&from_device->stream);
}

void from_device_free(struct from_device *from_device)
{
    from_device_close(from_device);
    pthread_cond_destroy(&from_device->changed);
    pthread_mutex_destroy(&from_device->lock);
}

static bool has_device_batches(const struct plan *plan)
{
    return plan->host_batches < plan->batches.count;
}

int from_device_prepare(struct from_device *from_device, struct stage *stage, int64_t timeout_ms)
{
    struct pages *memory = &stage->workspace->ring;
    bool copies = has_device_batches(stage->plan);
    if (copies)
        TRY(device_stream_open(&from_device->stream, &stage->plan->device_context,
                               FIRST_COPY_GROUP_EVENT + COPY_GROUPS, timeout_ms));
    else if (from_device->stream.busy)
        device_stream_close(&from_device->stream);
    size_t needed = stage->capacity + stage->window_bytes;
    if (needed > memory->size) {
        /* Pinning takes seconds, and a new ring has no bases, so leave room for blobs that grow
         * from one save to the next. */
        size_t spare = copies || stage->plan->keeps_bases ? stage->capacity / 64 + MIB : 0;
        device_stream_unpin(&from_device->stream);
        TRY(pages_reserve(memory, min_u64(needed + spare, stage->workspace->ring_limit)));
    }
    if (!copies)
        return CKPT_OK;
    device_stream_pin(&from_device->stream, memory);
    return device_stream_follow(&from_device->stream, stage->plan->device_context.stream);
}

static void set_progress(struct from_device *from_device, enum copy_progress progress)
{
    pthread_mutex_lock(&from_device->lock);
    from_device->reached = progress;
    pthread_cond_broadcast(&from_device->changed);
    pthread_mutex_unlock(&from_device->lock);
}

static size_t event_of(enum copy_progress progress)
{
    return progress == COPIES_ALL_QUEUED ? EVENT_OF_ALL : EVENT_OF_PROMPT;
}

static int record_progress(struct from_device *from_device, enum copy_progress progress)
{
    TRY(device_stream_mark(&from_device->stream, event_of(progress)));
    set_progress(from_device, progress);
    return CKPT_OK;
}

struct copy_queue {
    struct from_device *from_device;
    size_t copy_group_bytes;
    size_t queued, captured; /* the batches before these are so */
    size_t sent, arrived;    /* copy groups */
    struct {
        size_t batch;
        uint64_t window;
    } ends[COPY_GROUPS];
    /* Positions only grow, as in the ring. The window is in use from the second to the first. */
    uint64_t window_queued, window_hashed;
};

/* A batch that would straddle the window's end goes to its start. */
static uint64_t next_window_position(const struct copy_queue *queue)
{
    const struct stage *stage = queue->from_device->stage;
    size_t size = stage->plan->batches.items[queue->queued].compared_bytes;
    bool wraps =
        size > 0 && queue->window_queued % stage->window_bytes + size > stage->window_bytes;
    return wraps ? round_up(queue->window_queued, stage->window_bytes) : queue->window_queued;
}

static bool next_has_room(const struct copy_queue *queue)
{
    struct stage *stage = queue->from_device->stage;
    uint64_t end =
        next_window_position(queue) + stage->plan->batches.items[queue->queued].compared_bytes;
    return end - queue->window_hashed <= stage->window_bytes &&
           stage_has_room(stage, queue->queued);
}

static bool is_in_window(const struct stage *stage, const struct planned_chunk *planned)
{
    return stage->window_bytes > 0 && !planned->own;
}

static int send_batch(struct copy_queue *queue, struct copy_batch *copies)
{
    struct stage *stage = queue->from_device->stage;
    const struct batch *batch = &stage->plan->batches.items[queue->queued];
    uint64_t position = next_window_position(queue);
    for (size_t i = batch->first; i < batch->first + batch->count; i++) {
        struct planned_chunk *planned = &stage->plan->chunks.items[i];
        uint8_t *room = is_in_window(stage, planned)
                            ? stage_place_in_window(stage, position, planned)
                            : stage_place(stage, queue->queued, planned);
        TRY(copy_batch_read(copies, &planned->from->view, planned->local, room,
                            planned->chunk->raw_size));
    }
    queue->window_queued = position + batch->compared_bytes;
    queue->queued++;
    return CKPT_OK;
}

static void receive_batch(struct copy_queue *queue)
{
    struct stage *stage = queue->from_device->stage;
    const struct batch *batch = &stage->plan->batches.items[queue->captured];
    for (size_t i = batch->first; i < batch->first + batch->count; i++) {
        struct planned_chunk *planned = &stage->plan->chunks.items[i];
        if (!is_in_window(stage, planned))
            continue;
        planned->chunk->check = checksum_of(planned->staged, planned->chunk->raw_size);
        planned->hashed = true;
    }
    stage_fill(stage, queue->captured++);
}

/* With room for everything, all copy groups can be queued at once. Otherwise several share the
 * ring, so that copying and encoding overlap. */
static size_t choose_copy_group_bytes(const struct stage *stage)
{
    uint64_t total = 0;
    VEC_EACH (batch, &stage->plan->batches)
        total += batch->staged_bytes;
    return total > stage->capacity ? stage->capacity / 4
                                   : max_u64(SMALLEST_COPY_GROUP, total / (COPY_GROUPS - 2));
}

/* The first batch has room. */
static int send_copy_group(struct copy_queue *queue)
{
    struct stage *stage = queue->from_device->stage;
    const struct plan *plan = stage->plan;
    size_t end = queue->queued < plan->prompt_batches ? plan->prompt_batches : plan->batches.count;
    struct copy_batch batch = {.stream = &queue->from_device->stream};
    size_t bytes = 0;
    uint64_t window_start = queue->window_queued;
    do {
        bytes += plan->batches.items[queue->queued].staged_bytes;
        TRY(send_batch(queue, &batch));
    } while (queue->queued < end && bytes < queue->copy_group_bytes &&
             queue->window_queued - window_start <= stage->window_bytes / 4 &&
             next_has_room(queue));
    TRY(copy_batch_flush(&batch));
    queue->ends[queue->sent % COPY_GROUPS].batch = queue->queued;
    queue->ends[queue->sent % COPY_GROUPS].window = queue->window_queued;
    TRY(device_stream_mark(batch.stream, FIRST_COPY_GROUP_EVENT + queue->sent++ % COPY_GROUPS));
    if (queue->queued == plan->prompt_batches)
        TRY(record_progress(queue->from_device, COPIES_PROMPT_QUEUED));
    return queue->queued == plan->batches.count
               ? record_progress(queue->from_device, COPIES_ALL_QUEUED)
               : CKPT_OK;
}

static int receive_copy_group(struct copy_queue *queue, bool wait)
{
    struct device_stream *stream = &queue->from_device->stream;
    size_t turn = queue->arrived % COPY_GROUPS;
    bool there = true;
    TRY(wait ? device_stream_await(stream, FIRST_COPY_GROUP_EVENT + turn)
             : device_stream_reached(&there, stream, FIRST_COPY_GROUP_EVENT + turn));
    if (!there)
        return CKPT_OK;
    queue->arrived++;
    while (queue->captured < queue->ends[turn].batch)
        receive_batch(queue);
    queue->window_hashed = queue->ends[turn].window;
    return CKPT_OK;
}

static int copy_all(struct from_device *from_device)
{
    struct stage *stage = from_device->stage;
    size_t first = stage->plan->host_batches, count = stage->plan->batches.count;
    struct copy_queue queue = {.from_device = from_device,
                               .copy_group_bytes = choose_copy_group_bytes(stage),
                               .queued = first,
                               .captured = first};
    TRY(from_device->stream.cuda->adopt_thread(from_device->stream.device));
    while (queue.captured < count) {
        size_t in_flight = queue.sent - queue.arrived;
        if (in_flight == 0 && !stage_await_room(stage, queue.queued))
            break;
        bool sends = queue.queued < count && in_flight < COPY_GROUPS && next_has_room(&queue);
        if (sends)
            TRY(send_copy_group(&queue));
        if (queue.sent > queue.arrived)
            TRY(receive_copy_group(&queue, !sends));
    }
    return CKPT_OK;
}

static void *run_from_device(void *arg)
{
    struct from_device *from_device = arg;
    int rc = copy_all(from_device);
    stage_fail(from_device->stage, rc);
    /* A device stream that stays busy is not used again, and neither is the ring. */
    if (rc != CKPT_ETIMEDOUT)
        device_stream_drain(&from_device->stream);
    set_progress(from_device, COPIES_IDLE);
    return NULL;
}

void from_device_start(struct from_device *from_device, struct stage *stage)
{
    if (!has_device_batches(stage->plan))
        return;
    from_device->stage = stage;
    set_progress(from_device, COPIES_STARTED);
    int rc = thread_start(&from_device->thread, run_from_device, from_device);
    if (rc == CKPT_OK)
        return;
    from_device->stage = NULL;
    stage_fail(stage, rc);
    set_progress(from_device, COPIES_IDLE);
}

void from_device_join(struct from_device *from_device)
{
    if (from_device->stage)
        pthread_join(from_device->thread, NULL);
    from_device->stage = NULL;
}

static enum copy_progress await_progress(struct from_device *from_device,
                                         enum copy_progress progress)
{
    pthread_mutex_lock(&from_device->lock);
    while (from_device->reached < progress)
        pthread_cond_wait(&from_device->changed, &from_device->lock);
    enum copy_progress reached = from_device->reached;
    pthread_mutex_unlock(&from_device->lock);
    return reached;
}

int from_device_fence(struct from_device *from_device, enum copy_progress progress, void *stream)
{
    if (await_progress(from_device, progress) == COPIES_IDLE)
        return CKPT_OK;
    const struct device_stream *device_stream = &from_device->stream;
    struct failure result = {0};
    if (failure_keep(&result, gpu_check_stream(device_stream->cuda, stream)) == CKPT_OK)
        failure_keep(&result, device_stream->cuda->stream_wait(
                                  stream, device_stream->events[event_of(progress)]));
    /* Whatever the caller does next, it cannot change what is saved. */
    if (result.status != CKPT_OK)
        await_progress(from_device, COPIES_IDLE);
    return failure_raise(&result);
}
