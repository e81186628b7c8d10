#include "engine/pipeline/from_device.h"

#include "engine/gpu/copy_batch.h"

/* Batches are queued in convoys, each ending in an event that releases them to the encoders. */
enum {
    COPY_GROUPS = 32,
    SMALLEST_COPY_GROUP = 4 << 20,
    EVENT_OF_PROMPT = DEVICE_STREAM_FIRST_EVENT,
    EVENT_OF_ALL,
    FIRST_COPY_GROUP_EVENT
};

void from_device_init(struct from_device *feed)
{
    *feed = (struct from_device){.reached = COPIES_IDLE};
    pthread_mutex_init(&feed->lock, NULL);
    cond_init(&feed->changed);
}

void from_device_close(struct from_device *feed)
{
    device_stream_close(&feed->way);
}

void from_device_free(struct from_device *feed)
{
    from_device_close(feed);
    pthread_cond_destroy(&feed->changed);
    pthread_mutex_destroy(&feed->lock);
}

static bool has_device_batches(const struct plan *work)
{
    return work->host_batches < work->batches.count;
}

int from_device_prepare(struct from_device *feed, struct stage *ring, int64_t timeout_ms)
{
    struct pages *memory = &ring->space->ring;
    bool copies = has_device_batches(ring->work);
    if (copies)
        TRY(device_stream_open(&feed->way, &ring->work->origin,
                               FIRST_COPY_GROUP_EVENT + COPY_GROUPS, timeout_ms));
    else if (feed->way.busy)
        device_stream_close(&feed->way);
    if (ring->capacity > memory->size) {
        /* Pinning takes seconds, so leave room for blobs that grow from one save to the next. */
        size_t spare = copies ? ring->capacity / 64 + MIB : 0;
        device_stream_unpin(&feed->way);
        TRY(pages_reserve(memory, min_u64(ring->capacity + spare, ring->space->ring_limit)));
    }
    if (!copies)
        return CKPT_OK;
    int rc = device_stream_pin(&feed->way, memory);
    if (rc != CKPT_OK)
        return fail(rc, "%s; a lower `staging_bytes` needs less", ckpt_error_message());
    return device_stream_follow(&feed->way, ring->work->origin.stream);
}

static void reach(struct from_device *feed, enum copy_progress mark)
{
    pthread_mutex_lock(&feed->lock);
    feed->reached = mark;
    pthread_cond_broadcast(&feed->changed);
    pthread_mutex_unlock(&feed->lock);
}

static size_t event_of(enum copy_progress mark)
{
    return mark == COPIES_ALL_QUEUED ? EVENT_OF_ALL : EVENT_OF_PROMPT;
}

static int announce(struct from_device *feed, enum copy_progress mark)
{
    TRY(device_stream_mark(&feed->way, event_of(mark)));
    reach(feed, mark);
    return CKPT_OK;
}

struct copy_queue {
    struct from_device *feed;
    size_t convoy_bytes;
    size_t queued, captured; /* the batches before these are so */
    size_t sent, arrived;    /* convoys */
    size_t ends[COPY_GROUPS];
};

/* With room for everything, all convoys can be queued at once. Otherwise several share the ring, so
 * that copying and encoding overlap. */
static size_t choose_copy_group_bytes(const struct stage *ring)
{
    uint64_t total = 0;
    VEC_EACH (each, &ring->work->batches)
        total += each->staged_bytes;
    return total > ring->capacity ? ring->capacity / 4
                                  : max_u64(SMALLEST_COPY_GROUP, total / (COPY_GROUPS - 2));
}

/* The first batch has room. */
static int send_copy_group(struct copy_queue *flow)
{
    struct stage *ring = flow->feed->ring;
    const struct plan *work = ring->work;
    size_t end = flow->queued < work->prompt_batches ? work->prompt_batches : work->batches.count;
    struct copy_batch carrier = {.way = &flow->feed->way};
    size_t bytes = 0;
    do {
        const struct batch *group = &work->batches.items[flow->queued];
        for (size_t i = 0; i < group->count; i++) {
            struct planned_chunk *each = &work->cuts.items[group->first + i];
            TRY(copy_batch_read(&carrier, &each->from->memory, each->local,
                                stage_place(ring, flow->queued, each), each->row->raw_size));
        }
        flow->queued++;
        bytes += group->staged_bytes;
    } while (flow->queued < end && bytes < flow->convoy_bytes &&
             stage_has_room(ring, flow->queued));
    TRY(copy_batch_flush(&carrier));
    flow->ends[flow->sent % COPY_GROUPS] = flow->queued;
    TRY(device_stream_mark(carrier.way, FIRST_COPY_GROUP_EVENT + flow->sent++ % COPY_GROUPS));
    if (flow->queued == work->prompt_batches)
        TRY(announce(flow->feed, COPIES_PROMPT_QUEUED));
    return flow->queued == work->batches.count ? announce(flow->feed, COPIES_ALL_QUEUED) : CKPT_OK;
}

static int receive_copy_group(struct copy_queue *flow, bool wait)
{
    struct device_stream *way = &flow->feed->way;
    size_t turn = flow->arrived % COPY_GROUPS;
    bool there = true;
    TRY(wait ? device_stream_await(way, FIRST_COPY_GROUP_EVENT + turn)
             : device_stream_reached(&there, way, FIRST_COPY_GROUP_EVENT + turn));
    flow->arrived += there;
    while (there && flow->captured < flow->ends[turn])
        stage_fill(flow->feed->ring, flow->captured++);
    return CKPT_OK;
}

static int copy_all(struct from_device *feed)
{
    struct stage *ring = feed->ring;
    size_t first = ring->work->host_batches, count = ring->work->batches.count;
    struct copy_queue flow = {feed, choose_copy_group_bytes(ring), first, first, 0, 0, {0}};
    TRY(feed->way.cuda->adopt_thread(feed->way.device));
    while (flow.captured < count) {
        size_t on_their_way = flow.sent - flow.arrived;
        if (on_their_way == 0 && !stage_await_room(ring, flow.queued))
            break;
        bool sends =
            flow.queued < count && on_their_way < COPY_GROUPS && stage_has_room(ring, flow.queued);
        if (sends)
            TRY(send_copy_group(&flow));
        if (flow.sent > flow.arrived)
            TRY(receive_copy_group(&flow, !sends));
    }
    return CKPT_OK;
}

static void *run_from_device(void *arg)
{
    struct from_device *feed = arg;
    int rc = copy_all(feed);
    stage_fail(feed->ring, rc);
    /* A lane that stays busy is not used again, and neither is the ring. */
    if (rc != CKPT_ETIMEDOUT)
        device_stream_drain(&feed->way);
    reach(feed, COPIES_IDLE);
    return NULL;
}

void from_device_start(struct from_device *feed, struct stage *ring)
{
    if (!has_device_batches(ring->work))
        return;
    feed->ring = ring;
    reach(feed, COPIES_STARTED);
    int rc = thread_start(&feed->thread, run_from_device, feed);
    if (rc == CKPT_OK)
        return;
    feed->ring = NULL;
    stage_fail(ring, rc);
    reach(feed, COPIES_IDLE);
}

void from_device_join(struct from_device *feed)
{
    if (feed->ring)
        pthread_join(feed->thread, NULL);
    feed->ring = NULL;
}

static enum copy_progress await_mark(struct from_device *feed, enum copy_progress mark)
{
    pthread_mutex_lock(&feed->lock);
    while (feed->reached < mark)
        pthread_cond_wait(&feed->changed, &feed->lock);
    enum copy_progress reached = feed->reached;
    pthread_mutex_unlock(&feed->lock);
    return reached;
}

int from_device_fence(struct from_device *feed, enum copy_progress mark, void *stream)
{
    if (await_mark(feed, mark) == COPIES_IDLE)
        return CKPT_OK;
    const struct device_stream *way = &feed->way;
    struct failure result = {0};
    if (failure_keep(&result, gpu_check_stream(way->cuda, stream)) == CKPT_OK)
        failure_keep(&result, way->cuda->stream_wait(stream, way->events[event_of(mark)]));
    /* Whatever the caller does next, it cannot change what is saved. */
    if (result.status != CKPT_OK)
        await_mark(feed, COPIES_IDLE);
    return failure_raise(&result);
}
