#include "engine/pipeline/from_device.h"

#include "engine/gpu/copy_batch.h"

/* Batches are queued in convoys, each ending in an event that releases them to the encoders. */
enum {
    CONVOYS = 32,
    SMALLEST_CONVOY = 4 << 20,
    EVENT_OF_PROMPT = LANE_FIRST_EVENT,
    EVENT_OF_ALL,
    FIRST_CONVOY_EVENT
};

void feeder_init(struct feeder *feed)
{
    *feed = (struct feeder){.reached = FEED_IDLE};
    pthread_mutex_init(&feed->lock, NULL);
    cond_init(&feed->changed);
}

void feeder_close(struct feeder *feed)
{
    lane_close(&feed->way);
}

void feeder_free(struct feeder *feed)
{
    feeder_close(feed);
    pthread_cond_destroy(&feed->changed);
    pthread_mutex_destroy(&feed->lock);
}

static bool has_device_batches(const struct plan *work)
{
    return work->host_batches < work->batches.count;
}

int feeder_prepare(struct feeder *feed, struct stage *ring, int64_t timeout_ms)
{
    struct pages *memory = &ring->space->ring;
    bool copies = has_device_batches(ring->work);
    if (copies)
        TRY(lane_open(&feed->way, &ring->work->origin, FIRST_CONVOY_EVENT + CONVOYS, timeout_ms));
    else if (feed->way.busy)
        lane_close(&feed->way);
    if (ring->capacity > memory->size) {
        /* Pinning takes seconds, so leave room for blobs that grow from one save to the next. */
        size_t spare = copies ? ring->capacity / 64 + MIB : 0;
        lane_unpin(&feed->way);
        TRY(pages_reserve(memory, min_u64(ring->capacity + spare, ring->space->ring_limit)));
    }
    if (!copies)
        return CKPT_OK;
    int rc = lane_pin(&feed->way, memory);
    if (rc != CKPT_OK)
        return fail(rc, "%s; a lower `staging_bytes` needs less", ckpt_error_message());
    return lane_follow(&feed->way, ring->work->origin.stream);
}

static void reach(struct feeder *feed, enum feed_mark mark)
{
    pthread_mutex_lock(&feed->lock);
    feed->reached = mark;
    pthread_cond_broadcast(&feed->changed);
    pthread_mutex_unlock(&feed->lock);
}

static size_t event_of(enum feed_mark mark)
{
    return mark == FEED_ALL_QUEUED ? EVENT_OF_ALL : EVENT_OF_PROMPT;
}

static int announce(struct feeder *feed, enum feed_mark mark)
{
    TRY(lane_mark(&feed->way, event_of(mark)));
    reach(feed, mark);
    return CKPT_OK;
}

struct traffic {
    struct feeder *feed;
    size_t convoy_bytes;
    size_t queued, captured; /* the batches before these are so */
    size_t sent, arrived;    /* convoys */
    size_t ends[CONVOYS];
};

/* With room for everything, all convoys can be queued at once. Otherwise several share the ring, so
 * that copying and encoding overlap. */
static size_t choose_convoy_bytes(const struct stage *ring)
{
    uint64_t total = 0;
    VEC_EACH (each, &ring->work->batches)
        total += each->staged_bytes;
    return total > ring->capacity ? ring->capacity / 4
                                  : max_u64(SMALLEST_CONVOY, total / (CONVOYS - 2));
}

/* The first batch has room. */
static int send_convoy(struct traffic *flow)
{
    struct stage *ring = flow->feed->ring;
    const struct plan *work = ring->work;
    size_t end = flow->queued < work->prompt_batches ? work->prompt_batches : work->batches.count;
    struct courier carrier = {.way = &flow->feed->way};
    size_t bytes = 0;
    do {
        const struct batch *group = &work->batches.items[flow->queued];
        for (size_t i = 0; i < group->count; i++) {
            struct cut *each = &work->cuts.items[group->first + i];
            TRY(courier_read(&carrier, &each->from->memory, each->local,
                             stage_place(ring, flow->queued, each), each->row->raw_size));
        }
        flow->queued++;
        bytes += group->staged_bytes;
    } while (flow->queued < end && bytes < flow->convoy_bytes &&
             stage_has_room(ring, flow->queued));
    TRY(courier_flush(&carrier));
    flow->ends[flow->sent % CONVOYS] = flow->queued;
    TRY(lane_mark(carrier.way, FIRST_CONVOY_EVENT + flow->sent++ % CONVOYS));
    if (flow->queued == work->prompt_batches)
        TRY(announce(flow->feed, FEED_PROMPT_QUEUED));
    return flow->queued == work->batches.count ? announce(flow->feed, FEED_ALL_QUEUED) : CKPT_OK;
}

static int receive_convoy(struct traffic *flow, bool wait)
{
    struct lane *way = &flow->feed->way;
    size_t turn = flow->arrived % CONVOYS;
    bool there = true;
    TRY(wait ? lane_await(way, FIRST_CONVOY_EVENT + turn)
             : lane_reached(&there, way, FIRST_CONVOY_EVENT + turn));
    flow->arrived += there;
    while (there && flow->captured < flow->ends[turn])
        stage_fill(flow->feed->ring, flow->captured++);
    return CKPT_OK;
}

static int copy_all(struct feeder *feed)
{
    struct stage *ring = feed->ring;
    size_t first = ring->work->host_batches, count = ring->work->batches.count;
    struct traffic flow = {feed, choose_convoy_bytes(ring), first, first, 0, 0, {0}};
    TRY(feed->way.cuda->adopt_thread(feed->way.device));
    while (flow.captured < count) {
        size_t on_their_way = flow.sent - flow.arrived;
        if (on_their_way == 0 && !stage_await_room(ring, flow.queued))
            break;
        bool sends =
            flow.queued < count && on_their_way < CONVOYS && stage_has_room(ring, flow.queued);
        if (sends)
            TRY(send_convoy(&flow));
        if (flow.sent > flow.arrived)
            TRY(receive_convoy(&flow, !sends));
    }
    return CKPT_OK;
}

static void *run_feeder(void *arg)
{
    struct feeder *feed = arg;
    int rc = copy_all(feed);
    stage_fail(feed->ring, rc);
    /* A lane that stays busy is not used again, and neither is the ring. */
    if (rc != CKPT_ETIMEDOUT)
        lane_drain(&feed->way);
    reach(feed, FEED_IDLE);
    return NULL;
}

void feeder_start(struct feeder *feed, struct stage *ring)
{
    if (!has_device_batches(ring->work))
        return;
    feed->ring = ring;
    reach(feed, FEED_STARTED);
    int rc = thread_start(&feed->thread, run_feeder, feed);
    if (rc == CKPT_OK)
        return;
    feed->ring = NULL;
    stage_fail(ring, rc);
    reach(feed, FEED_IDLE);
}

void feeder_join(struct feeder *feed)
{
    if (feed->ring)
        pthread_join(feed->thread, NULL);
    feed->ring = NULL;
}

static enum feed_mark await_mark(struct feeder *feed, enum feed_mark mark)
{
    pthread_mutex_lock(&feed->lock);
    while (feed->reached < mark)
        pthread_cond_wait(&feed->changed, &feed->lock);
    enum feed_mark reached = feed->reached;
    pthread_mutex_unlock(&feed->lock);
    return reached;
}

int feeder_fence(struct feeder *feed, enum feed_mark mark, void *stream)
{
    if (await_mark(feed, mark) == FEED_IDLE)
        return CKPT_OK;
    const struct lane *way = &feed->way;
    struct failure result = {0};
    if (failure_keep(&result, gpu_check_stream(way->cuda, stream)) == CKPT_OK)
        failure_keep(&result, way->cuda->stream_wait(stream, way->events[event_of(mark)]));
    /* Whatever the caller does next, it cannot change what is saved. */
    if (result.status != CKPT_OK)
        await_mark(feed, FEED_IDLE);
    return failure_raise(&result);
}
