/* A round settles only spans that every rank which wants them has asked about, so each is read
 * once. One that does not fit all their windows waits for the next round. */
#include "engine/nodes/relay_plan.h"

#include <assert.h>
#include <stddef.h>
#include <string.h>

static_assert(sizeof(union relay_slice) <= GROUP_SLICE_BYTES, "a round is one request");

struct asked_span {
    struct relay_span span;
    uint64_t key;
    uint32_t rank, ask;
};

struct relay_round {
    struct relay_planner *planner;
    union relay_slice *slices;
};

uint64_t relay_span_key(const struct relay_span *span)
{
    struct checksum sum = checksum_of(span, offsetof(struct relay_span, start));
    uint64_t key;
    memcpy(&key, &sum, sizeof key);
    return key;
}

int relay_planner_init(struct relay_planner *planner, uint32_t world_size)
{
    planner->asked =
        mem_resize(NULL, (size_t)world_size * RELAY_MOST_ASKS * sizeof *planner->asked);
    planner->used = mem_alloc(world_size, sizeof *planner->used);
    return planner->asked && planner->used ? CKPT_OK : CKPT_ENOMEM;
}

void relay_planner_free(struct relay_planner *planner)
{
    mem_free(planner->asked);
    mem_free(planner->used);
}

static int compare_spans(const struct asked_span *x, const struct asked_span *y)
{
    return x->key != y->key ? COMPARE(x->key, y->key)
                            : memcmp(&x->span, &y->span, offsetof(struct relay_span, start));
}

static int compare_asked(const void *a, const void *b)
{
    const struct asked_span *x = a, *y = b;
    int order = compare_spans(x, y);
    return order != 0 ? order : COMPARE(x->rank, y->rank);
}

static bool has_room(const struct relay_round *round, uint32_t rank, const struct relay_span *span)
{
    return round->slices[rank].orders.count < RELAY_MOST_TASKS &&
           round->planner->used[rank] + RELAY_HEADER_BYTES + (span->end - span->start) <=
               round->planner->window_bytes;
}

static void add_task(const struct relay_round *round, uint32_t rank, struct relay_task task)
{
    struct relay_orders *orders = &round->slices[rank].orders;
    round->planner->used[rank] += RELAY_HEADER_BYTES + (task.span.end - task.span.start);
    orders->tasks[orders->count++] = task;
    if (task.ask < RELAY_MOST_ASKS)
        orders->answers[task.ask] = RELAY_HAS_TASK;
}

/* The tree's root is chosen by the key, which spreads the reading and the sending over the ranks. A
 * server that did not ask sends its disk's bytes to that root alone. */
static void add_tree(const struct relay_round *round, const struct asked_span *asked, size_t count,
                     struct relay_span span)
{
    size_t root = asked->key % count;
    bool is_served = span.server != RELAY_REMOTE;
    for (size_t i = 0; i < count; i++) {
        root = asked[i].rank == span.server ? i : root;
        is_served &= asked[i].rank != span.server;
    }
    if (is_served)
        add_task(round, span.server,
                 (struct relay_task){
                     span, RELAY_NOBODY, {asked[root].rank, RELAY_NOBODY}, 0, RELAY_MOST_ASKS});
    for (size_t i = 0, depth = is_served; i < count; i++) {
        depth += i > 0 && (i & (i + 1)) == 0;
        const struct asked_span *own = &asked[(root + i) % count];
        struct relay_task task = {
            .span = span, .depth = (uint16_t)depth, .ask = (uint16_t)own->ask};
        task.from = i > 0       ? asked[(root + (i - 1) / 2) % count].rank
                    : is_served ? span.server
                                : RELAY_NOBODY;
        for (size_t j = 0, child = 2 * i + 1; j < COUNT_OF(task.to); j++, child++)
            task.to[j] = child < count ? asked[(root + child) % count].rank : RELAY_NOBODY;
        add_task(round, own->rank, task);
    }
}

/* Returns whether it is settled. */
static bool plan_span(const struct relay_round *round, const struct asked_span *asked, size_t count)
{
    struct relay_span span = asked->span;
    if (span.server == RELAY_REMOTE && count == 1) {
        round->slices[asked->rank].orders.answers[asked->ask] = RELAY_READ_ALONE;
        return true;
    }
    for (size_t i = 1; i < count; i++) {
        span.start = (uint32_t)min_u64(span.start, asked[i].span.start);
        span.end = (uint32_t)max_u64(span.end, asked[i].span.end);
    }
    bool fits = span.server == RELAY_REMOTE || has_room(round, span.server, &span);
    for (size_t i = 0; fits && i < count; i++)
        fits = has_room(round, asked[i].rank, &span);
    if (fits)
        add_tree(round, asked, count, span);
    return fits;
}

void relay_plan_round(void *arg, void *all, size_t size, uint32_t world_size)
{
    struct relay_round round = {arg, all};
    struct asked_span *asked = round.planner->asked;
    uint64_t through = UINT64_MAX;
    for (uint32_t rank = 0; rank < world_size; rank++)
        through = min_u64(through, round.slices[rank].asks.through);
    size_t count = 0;
    for (uint32_t rank = 0; rank < world_size; rank++) {
        const struct relay_asks *asks = &round.slices[rank].asks;
        for (uint32_t ask = 0; ask < min_u64(asks->count, RELAY_MOST_ASKS); ask++) {
            asked[count] =
                (struct asked_span){asks->spans[ask], relay_span_key(&asks->spans[ask]), rank, ask};
            count += asked[count].key <= through;
        }
        round.planner->used[rank] = 0;
    }
    memset(all, 0, size * world_size);
    sort_items(asked, count, sizeof *asked, compare_asked);
    bool is_last = through == UINT64_MAX;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && compare_spans(&asked[first], &asked[end]) == 0)
            end++;
        is_last &= plan_span(&round, &asked[first], end - first);
    }
    for (uint32_t rank = 0; rank < world_size; rank++)
        round.slices[rank].orders.is_last = is_last;
}
