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
    if (stage->capacity > memory->size) {
        /* Pinning takes seconds, so leave room for blobs that grow from one save to the next. */
        size_t spare = copies ? stage->capacity / 64 + MIB : 0;
        device_stream_unpin(&from_device->stream);
        TRY(pages_reserve(memory, min_u64(stage->capacity + spare, stage->workspace->ring_limit)));
    }
    if (!copies)
        return CKPT_OK;
    int rc = device_stream_pin(&from_device->stream, memory);
    if (rc != CKPT_OK)
        return fail(rc, "%s; a lower `staging_bytes` needs less", ckpt_error_message());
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
    size_t ends[COPY_GROUPS];
};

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
    do {
        const struct batch *group = &plan->batches.items[queue->queued];
        for (size_t i = 0; i < group->count; i++) {
            struct planned_chunk *planned = &plan->chunks.items[group->first + i];
            TRY(copy_batch_read(&batch, &planned->from->view, planned->local,
                                stage_place(stage, queue->queued, planned),
                                planned->chunk->raw_size));
        }
        queue->queued++;
        bytes += group->staged_bytes;
    } while (queue->queued < end && bytes < queue->copy_group_bytes &&
             stage_has_room(stage, queue->queued));
    TRY(copy_batch_flush(&batch));
    queue->ends[queue->sent % COPY_GROUPS] = queue->queued;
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
    queue->arrived += there;
    while (there && queue->captured < queue->ends[turn])
        stage_fill(queue->from_device->stage, queue->captured++);
    return CKPT_OK;
}

static int copy_all(struct from_device *from_device)
{
    struct stage *stage = from_device->stage;
    size_t first = stage->plan->host_batches, count = stage->plan->batches.count;
    struct copy_queue queue = {from_device, choose_copy_group_bytes(stage), first, first, 0, 0,
                               {0}};
    TRY(from_device->stream.cuda->adopt_thread(from_device->stream.device));
    while (queue.captured < count) {
        size_t in_flight = queue.sent - queue.arrived;
        if (in_flight == 0 && !stage_await_room(stage, queue.queued))
            break;
        bool sends =
            queue.queued < count && in_flight < COPY_GROUPS && stage_has_room(stage, queue.queued);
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
