/* Planning one round of a relay: from what each rank asks for to what it must read, receive and
 * send. It does no I/O. */
#ifndef ENGINE_NODES_RELAY_PLAN_H
#define ENGINE_NODES_RELAY_PLAN_H

#include "engine/nodes/relay.h"

#define RELAY_NOBODY UINT32_MAX
#define RELAY_WHOLE_PART UINT32_MAX

enum {
    RELAY_MOST_ASKS = 64,
    RELAY_MOST_TASKS = 64,
    RELAY_HEADER_BYTES = 8 /* before a span's bytes: the status of reading it */
};

/* The wants that start in one stretch of an object. */
struct relay_span {
    struct pack_id object;
    uint32_t stretch; /* or RELAY_WHOLE_PART */
    uint32_t server;
    uint32_t start, end;
};

/* Spans are asked about in this order, which is the same on every rank and has no pattern. */
uint64_t relay_span_key(const struct relay_span *span);

struct relay_asks {
    uint64_t through; /* the rank has no other span with a key up to this one */
    uint64_t count;
    struct relay_span spans[RELAY_MOST_ASKS];
};

struct relay_task {
    struct relay_span span; /* which covers what all asked for */
    uint32_t from, to[2];   /* ranks, or RELAY_NOBODY; from nobody means reading it */
    uint16_t depth;         /* it arrives in this exchange, and leaves in the next */
    uint16_t ask;           /* which of this rank's it answers, or RELAY_MOST_ASKS */
};

enum relay_answer {
    RELAY_ASK_AGAIN,
    RELAY_READ_ALONE,
    RELAY_HAS_TASK
};

struct relay_orders {
    uint32_t is_last, count;
    uint8_t answers[RELAY_MOST_ASKS];
    struct relay_task tasks[RELAY_MOST_TASKS];
};

union relay_slice {
    struct relay_asks asks;
    struct relay_orders orders;
};

/* Zero is empty. */
struct relay_planner {
    uint64_t window_bytes; /* for each rank's tasks, headers included */
    struct asked_span *asked;
    uint64_t *used; /* of each rank's window */
};

int relay_planner_init(struct relay_planner *planner, uint32_t world_size);
void relay_planner_free(struct relay_planner *planner);

/* A group_answer_fn over slices, whose `arg` is the planner. */
void relay_plan_round(void *arg, void *all, size_t size, uint32_t world_size);

#endif
