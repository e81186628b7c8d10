/* What a blind rank is told of a save that was given up on, and then succeeds. */
#include "engine/run/blind.h"

#include "engine/store/op.h"
#include "tests/support/fixture.h"

#include <unistd.h>

enum {
    SAVES = 200
};

static atomic_bool storage_returns, save_may_end;

static int hang(void *arg, const struct fault_event *event)
{
    (void)arg, (void)event;
    while (!storage_returns)
        usleep(1000);
    return CKPT_OK;
}

static void *get_stuck(void *io)
{
    uint64_t size;
    storage_stat(io, "anything", &size, NULL);
    return NULL;
}

static int succeed_late(ckpt_op *op, void *arg)
{
    (void)arg;
    while (!save_may_end)
        usleep(50);
    op_set_id(op, "the id");
    return CKPT_OK;
}

static void keep(void *arg)
{
    (void)arg;
}

/* Both ranks run on the test's thread: rank 0 speaks, and then rank 1 hears what it said. */
static int replay(void *is_rank_0, const void *send, void *receive, size_t size)
{
    static uint8_t said[GROUP_SLICE_BYTES];
    if (is_rank_0)
        memcpy(said, send, size);
    memcpy(receive, said, size);
    return CKPT_OK;
}

/* Returns whether the blind rank heard of a success. */
static bool tell(ckpt_run both[2])
{
    expect_ok(op_stand_in(&both[1].in_flight));
    for (size_t rank = 0; rank < 2; rank++) {
        both[rank].outcome_pending = true;
        cr_assert(blind_tell_outcome(&both[rank], 0));
    }
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    expect_ok(ckpt_op_progress(&progress, both[1].in_flight));
    int rc = op_result(both[1].in_flight);
    op_release(both[1].in_flight);
    cr_assert(rc == CKPT_OK || rc == CKPT_ETIMEDOUT);
    cr_assert_str_eq(progress.id, rc == CKPT_OK ? "the id" : "");
    return rc == CKPT_OK;
}

/* Rank 0 tells the outcome again and again, so each save ends somewhere within a telling. */
Test(blind, a_success_always_comes_with_its_id)
{
    ckpt_store *store = fixture_store("store");
    struct storage *io;
    expect_ok(storage_open(&io, faults_address(scratch_path("store")), 100));
    faults_set_hook(hang, NULL);
    pthread_t stuck;
    expect_ok(thread_start(&stuck, get_stuck, io));
    ckpt_run *both = fixture_alloc(2 * sizeof *both);
    for (uint32_t rank = 0; rank < 2; rank++) {
        ckpt_comm comm = {
            .rank = rank, .world_size = 2, .all_gather = replay, .arg = rank ? NULL : both};
        expect_ok(group_init(&both[rank].group, &comm, &both[rank].gather.window.broken));
        both[rank].store = store;
        both[rank].part_number = rank;
        both[rank].part_count = 1;
    }
    for (int save = 0; save < SAVES; save++) {
        save_may_end = false;
        expect_ok(op_start(&both->in_flight, succeed_late, keep, NULL));
        op_detach(both->in_flight, io);
        op_join(both->in_flight, CKPT_FOREVER);
        cr_assert_not(tell(both));
        for (save_may_end = true; !tell(both);)
            continue;
        op_release(both->in_flight);
    }
    storage_returns = true;
    pthread_join(stuck, NULL);
    group_free(&both[0].group);
    group_free(&both[1].group);
    storage_close(io);
    ckpt_store_close(store);
}
