/* One rank's side of a relay: asking, reading, exchanging, and handing over what has arrived. */
#include "engine/nodes/relay.h"

#include "base/pool.h"
#include "engine/manifest/manifest.h"
#include "engine/nodes/relay_plan.h"

#include <inttypes.h>
#include <stddef.h>
#include <string.h>

enum {
    STRETCH_BYTES = 4 << 20,
    WINDOW_BYTES = 128 << 20
};

struct wanted_span {
    struct relay_span span;
    uint64_t key;
    struct relay_want *wants;
    size_t count;
};

struct relaying {
    const struct relay *relay;
    VEC(struct wanted_span) spans; /* by key; those before `next` are settled */
    size_t next;
    struct relay_planner planner;
    struct pages window;
    union relay_slice slice;
    uint8_t *places[RELAY_MOST_TASKS]; /* of each task's header, in the window */
};

static struct relay_span span_of(const struct relay_want *want)
{
    return (struct relay_span){want->object,
                               want->is_part ? RELAY_WHOLE_PART : want->offset / STRETCH_BYTES,
                               want->server, want->offset, want->offset + want->size};
}

static int compare_wants(const void *a, const void *b)
{
    struct relay_span x = span_of(a), y = span_of(b);
    int order = memcmp(&x, &y, offsetof(struct relay_span, start));
    return order != 0 ? order : COMPARE(x.start, y.start);
}

static int compare_keys(const void *a, const void *b)
{
    return COMPARE(((const struct wanted_span *)a)->key, ((const struct wanted_span *)b)->key);
}

/* `largest` gets a bound on any span that covers one of these. */
static int list_spans(uint64_t *largest, struct relaying *relaying, struct relay_wants *wants)
{
    VEC_SORT(wants, compare_wants);
    struct wanted_span *last = NULL;
    VEC_EACH (want, wants) {
        struct relay_span span = span_of(want);
        if (!last || memcmp(&last->span, &span, offsetof(struct relay_span, start)) != 0) {
            TRY(VEC_PUSH(&relaying->spans,
                         (struct wanted_span){span, relay_span_key(&span), want, 0}));
            last = &relaying->spans.items[relaying->spans.count - 1];
        }
        last->span.end = (uint32_t)max_u64(last->span.end, span.end);
        last->count++;
        *largest = max_u64(*largest, want->is_part ? want->size : STRETCH_BYTES + CHUNK_BYTES);
    }
    VEC_SORT(&relaying->spans, compare_keys);
    return CKPT_OK;
}

static size_t task_bytes(const struct relay_task *task)
{
    return task->span.end - task->span.start;
}

static struct object_key key_of_span(const struct relay_span *span)
{
    return span->stretch == RELAY_WHOLE_PART ? key_of_part(span->object.save, span->object.rank)
                                             : key_of_pack(span->object);
}

/* A failure travels in the header, to those whom it concerns. */
static int read_task(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct relaying *relaying = arg;
    const struct relay *relay = relaying->relay;
    const struct relay_task *task = &relaying->slice.orders.tasks[index];
    if (task->from != RELAY_NOBODY)
        return CKPT_OK;
    size_t got = 0;
    int64_t status = storage_get(task->span.server == RELAY_REMOTE ? relay->remote : relay->disk,
                                 key_of_span(&task->span).text, task->span.start,
                                 relaying->places[index] + RELAY_HEADER_BYTES, task_bytes(task),
                                 &got, &relay->meter->cancel);
    relay->meter->read_bytes += got;
    if (status == CKPT_ENOTFOUND || (status == CKPT_OK && got < task_bytes(task)))
        status = CKPT_ECORRUPT;
    memcpy(relaying->places[index], &status, RELAY_HEADER_BYTES);
    return CKPT_OK;
}

/* Both ends list their tasks in the order of the keys, so their messages pair up. */
static int exchange(struct relaying *relaying)
{
    const struct relay_orders *orders = &relaying->slice.orders;
    unsigned deepest = 0;
    for (size_t i = 0; i < orders->count; i++)
        deepest = (unsigned)max_u64(deepest, orders->tasks[i].depth);
    for (unsigned depth = 1; depth <= deepest + 1; depth++) {
        ckpt_message messages[2 * RELAY_MOST_TASKS];
        size_t count = 0;
        for (size_t i = 0; i < orders->count; i++) {
            const struct relay_task *task = &orders->tasks[i];
            size_t size = RELAY_HEADER_BYTES + task_bytes(task);
            if (task->depth == depth)
                messages[count++] = (ckpt_message){task->from, 0, relaying->places[i], size};
            for (size_t j = 0; task->depth + 1u == depth && j < COUNT_OF(task->to); j++)
                if (task->to[j] != RELAY_NOBODY)
                    messages[count++] = (ckpt_message){task->to[j], 1, relaying->places[i], size};
        }
        TRY(group_exchange(relaying->relay->group, messages, count));
    }
    return CKPT_OK;
}

static int hand_over(void *arg, unsigned worker, size_t index)
{
    struct relaying *relaying = arg;
    const struct relay *relay = relaying->relay;
    const struct relay_task *task = &relaying->slice.orders.tasks[index];
    if (task->ask == RELAY_MOST_ASKS)
        return CKPT_OK;
    const struct wanted_span *wanted = &relaying->spans.items[relaying->next + task->ask];
    const uint8_t *bytes = relaying->places[index] + RELAY_HEADER_BYTES;
    int64_t status;
    memcpy(&status, relaying->places[index], RELAY_HEADER_BYTES);
    for (struct relay_want *want = wanted->wants; want < wanted->wants + wanted->count; want++) {
        int rc =
            status == CKPT_OK
                ? relay->take(relay->arg, worker, want, bytes + (want->offset - task->span.start))
                : fail((int)status, "%s %s", key_of_span(&task->span).text,
                       status == CKPT_ECORRUPT ? "is missing or cut short" : "cannot be read");
        if (rc == CKPT_OK || (status == CKPT_OK && rc != CKPT_ECORRUPT))
            TRY(rc);
        else if (want->server == RELAY_REMOTE)
            want->is_left = true;
        else if (fail_within(rc, "on the disk of rank %" PRIu32, want->server) != CKPT_ECORRUPT)
            return rc;
        else
            TRY(relay->damaged(relay->arg, want));
    }
    return CKPT_OK;
}

/* Those that must be asked about again move up behind the settled ones, in their order. */
static void settle_asks(struct relaying *relaying, size_t count)
{
    struct wanted_span *spans = relaying->spans.items + relaying->next;
    size_t kept = count;
    for (size_t i = count; i-- > 0;) {
        uint8_t answer = relaying->slice.orders.answers[i];
        for (size_t j = 0; answer == RELAY_READ_ALONE && j < spans[i].count; j++)
            spans[i].wants[j].is_left = true;
        if (answer == RELAY_ASK_AGAIN)
            spans[--kept] = spans[i];
    }
    relaying->next += kept;
}

static int run_round(struct relaying *relaying, struct failure *own)
{
    const struct relay *relay = relaying->relay;
    size_t left = own->status == CKPT_OK ? relaying->spans.count - relaying->next : 0;
    size_t count = min_u64(left, RELAY_MOST_ASKS);
    memset(&relaying->slice, 0, sizeof relaying->slice);
    struct relay_asks *asks = &relaying->slice.asks;
    asks->count = count;
    asks->through =
        count < left ? relaying->spans.items[relaying->next + count - 1].key : UINT64_MAX;
    for (size_t i = 0; i < count; i++)
        asks->spans[i] = relaying->spans.items[relaying->next + i].span;
    TRY(group_request(relay->group, &relaying->slice, sizeof relaying->slice, relay_plan_round,
                      &relaying->planner));
    const struct relay_orders *orders = &relaying->slice.orders;
    uint8_t *place = relaying->window.data;
    for (size_t i = 0; i < orders->count;
         place += RELAY_HEADER_BYTES + task_bytes(&orders->tasks[i++]))
        relaying->places[i] = place;
    unsigned readers = storage_traits(relay->remote ? relay->remote : relay->disk)->concurrency;
    parallel_for(orders->count, readers, read_task, relaying);
    TRY(exchange(relaying));
    failure_keep(own, parallel_for(orders->count, relay->threads, hand_over, relaying));
    if (count > 0)
        settle_asks(relaying, count);
    return CKPT_OK;
}

static int run_rounds(struct relaying *relaying, struct relay_wants *wants, struct failure *own)
{
    struct group *group = relaying->relay->group;
    uint64_t largest = 0;
    if (own->status == CKPT_OK)
        failure_keep(own, list_spans(&largest, relaying, wants));
    TRY(group_max(group, CKPT_OK, &largest));
    if (largest == 0)
        return CKPT_OK;
    relaying->planner.window_bytes = max_u64(WINDOW_BYTES, RELAY_HEADER_BYTES + largest);
    int rc = pages_reserve(&relaying->window, relaying->planner.window_bytes);
    if (rc == CKPT_OK && group_receives_all(group))
        rc = relay_planner_init(&relaying->planner, group->comm.world_size);
    TRY(group_agree(group, rc));
    do
        TRY(run_round(relaying, own));
    while (!relaying->slice.orders.is_last);
    return CKPT_OK;
}

int relay_run(const struct relay *relay, struct relay_wants *wants, struct failure *own)
{
    struct relaying relaying = {.relay = relay};
    int rc = run_rounds(&relaying, wants, own);
    VEC_FREE(&relaying.spans);
    relay_planner_free(&relaying.planner);
    pages_free(&relaying.window);
    return rc;
}
