#include "engine/nodes/relay_plan.h"
#include "tests/support/fixture.h"

enum {
    WORLD_SIZE = 1024,
    SPAN_BYTES = 1000
};

/* Every rank but `idle` asks for the same spans. */
static union relay_slice *plan(uint32_t server, uint32_t idle, size_t spans, size_t room)
{
    union relay_slice *slices = fixture_alloc(WORLD_SIZE * sizeof *slices);
    for (uint32_t rank = 0; rank < WORLD_SIZE; rank++) {
        slices[rank].asks =
            (struct relay_asks){.through = UINT64_MAX, .count = rank == idle ? 0 : spans};
        for (uint32_t i = 0; i < spans; i++)
            slices[rank].asks.spans[i] =
                (struct relay_span){{.number = i}, 0, server, 0, SPAN_BYTES};
    }
    struct relay_planner planner = {.window_bytes = room * (RELAY_HEADER_BYTES + SPAN_BYTES)};
    expect_ok(relay_planner_init(&planner, WORLD_SIZE));
    relay_plan_round(&planner, slices, sizeof *slices, WORLD_SIZE);
    relay_planner_free(&planner);
    return slices;
}

/* Returns how many ranks the span reaches from this one on. */
static size_t follow(const union relay_slice *slices, uint32_t rank, size_t index)
{
    const struct relay_task *task = &slices[rank].orders.tasks[index];
    size_t reached = task->ask < RELAY_MOST_ASKS;
    cr_assert_leq(task->depth, 11);
    for (size_t i = 0; i < COUNT_OF(task->to); i++) {
        if (task->to[i] == RELAY_NOBODY)
            continue;
        const struct relay_task *next = &slices[task->to[i]].orders.tasks[index];
        cr_assert(next->from == rank && next->depth == task->depth + 1);
        cr_assert_eq(next->span.object.number, task->span.object.number);
        reached += follow(slices, task->to[i], index);
    }
    return reached;
}

Test(relay_plan, one_rank_reads_a_span_and_none_sends_it_more_than_twice)
{
    const union relay_slice *slices = plan(RELAY_REMOTE, WORLD_SIZE, 8, 8);
    cr_assert(slices[0].orders.is_last);
    for (size_t index = 0; index < 8; index++) {
        size_t readers = 0;
        for (uint32_t rank = 0; rank < WORLD_SIZE; rank++) {
            if (slices[rank].orders.tasks[index].from != RELAY_NOBODY)
                continue;
            cr_assert_eq(follow(slices, rank, index), WORLD_SIZE);
            readers++;
        }
        cr_assert_eq(readers, 1);
    }
}

Test(relay_plan, a_disks_server_reads_whether_or_not_it_wants_the_span)
{
    cr_assert_eq(follow(plan(7, 7, 1, 1), 7, 0), WORLD_SIZE - 1);
    cr_assert_eq(follow(plan(7, WORLD_SIZE, 1, 1), 7, 0), WORLD_SIZE);
}

Test(relay_plan, what_does_not_fit_the_windows_waits_on_every_rank)
{
    const union relay_slice *slices = plan(RELAY_REMOTE, WORLD_SIZE, 8, 3);
    for (uint32_t rank = 0; rank < WORLD_SIZE; rank++) {
        cr_assert(!slices[rank].orders.is_last && slices[rank].orders.count == 3);
        cr_assert_arr_eq(slices[rank].orders.answers, slices[0].orders.answers, RELAY_MOST_ASKS);
    }
}
