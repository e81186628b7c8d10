/* Several processes that each write their own device pieces. */
#include "tests/gpu/support/card.h"
#include "tests/support/upkeep.h"

static ckpt_piece state[2]; /* one is sharded, and every rank has the other */

static void set_up(void)
{
    fixture_in_memory();
    state[0] = fixture_tensor("sharded", 4 * MIB + 5, 1);
    state[1] = fixture_tensor("replicated", 5 * MIB, 2);
}

TestSuite(replicas, .init = set_up);

static void save_and_resume(const ckpt_comm *comm, void *resumes)
{
    cudaStream_t stream = card_stream();
    card_favour(comm->rank % 2 ? FAVOUR_LIBRARY : FAVOUR_CALLER);
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece host[] = {ranks_shard(comm, state[0]), state[1]}, live[2];
    for (size_t i = 0; i < 2; i++)
        live[i] = resumes ? card_room(host[i], stream) : card_piece(host[i], stream);
    if (resumes) {
        ckpt_checkpoint *resumed;
        ckpt_resume_options options = {sizeof options, .pieces = live, .piece_count = 2};
        expect_ok(ckpt_run_resume(&resumed, run, &options));
        ckpt_checkpoint_close(resumed);
        for (size_t i = 0; i < 2; i++)
            expect_true(card_holds(live[i].data, host[i].data, host[i].size));
    } else {
        /* A replica may be in host memory on one rank and on the device on others. */
        ckpt_piece given[] = {live[0], comm->rank == 1 ? host[1] : live[1]};
        expect_ok(fixture_submit(NULL, run, 1, given, 2));
        card_spoil(&live[0]);
        card_spoil(&live[1]);
    }
    expect_ok(ckpt_run_close(run));
    expect_all_released();
}

Test(replicas, three_ranks_write_each_byte_once_and_two_resume)
{
    ranks_as_processes(3, save_and_resume, NULL);
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, "run@1", state, 2));
    ckpt_store_close(store);
    cr_assert_lt(fixture_objects("store", "/pack-").bytes, state[0].size + state[1].size + MIB);
    ranks_as_processes(2, save_and_resume, state);
}

static void save_differing_copies(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_op *op;
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece live = card_piece(state[1], card_stream());
    if (comm->rank == 1)
        card_spoil(&live);
    expect_ok(fixture_submit(&op, run, 1, &live, 1));
    expect_error(fixture_finish(op), CKPT_EINVAL, "replicated");
    live.flags |= CKPT_PIECE_LOWEST_RANK;
    expect_ok(ckpt_run_save(run, 2, &live, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(replicas, copies_that_differ_fail_the_save_unless_the_lowest_rank_counts)
{
    ranks_as_processes(2, save_differing_copies, NULL);
    ckpt_store *store = fixture_store("store");
    expect_text(fixture_steps(store, "run"), "2");
    expect_ok(fixture_compare(store, "run@2", &state[1], 1));
    ckpt_store_close(store);
}

/* Of 61 MiB, in pieces that do not fill their chunks. */
static void save_a_large_replica(const ckpt_comm *comm, void *spoiled_at)
{
    cudaStream_t stream = card_stream();
    card_favour(comm->rank % 2 ? FAVOUR_LIBRARY : FAVOUR_CALLER);
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece host[12], live[COUNT_OF(host)];
    for (size_t i = 0; i < COUNT_OF(host); i++) {
        host[i] =
            fixture_tensor(scratch_format("w%zu", i), i % 2 ? 10 * MIB + 64 * i : 170 * KIB, i);
        live[i] = card_piece(host[i], stream);
        live[i].flags |= i > 6 ? CKPT_PIECE_DEFERRED : 0;
    }
    ckpt_op *op;
    if (spoiled_at && comm->rank == 2)
        cudaMemsetAsync((uint8_t *)live[7].data + *(size_t *)spoiled_at, 0, 8, stream);
    expect_ok(fixture_submit(&op, run, 1, live, COUNT_OF(live)));
    expect_ok(ckpt_run_fence(run, stream));
    for (size_t i = 0; i < COUNT_OF(live); i++)
        card_spoil(&live[i]);
    if (spoiled_at)
        expect_error(fixture_finish(op), CKPT_EINVAL, "w7");
    else
        expect_ok(fixture_finish(op));
    expect_true(!doubles() || doubles()->counts().pins.peak_bytes < (61 / 3 + 12 + 5) * MIB);
    expect_ok(ckpt_run_close(run));
    if (spoiled_at)
        return;
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, "run@1", host, COUNT_OF(host)));
    ckpt_store_close(store);
}

Test(replicas, a_rank_pins_its_share_and_a_window_and_still_compares_every_byte)
{
    for (size_t at = 0; at < 10 * MIB; at += 5 * MIB - 8)
        ranks_as_processes(3, save_a_large_replica, &at);
    ranks_as_processes(3, save_a_large_replica, NULL);
}

static void save_with_one_bad_pointer(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece host = ranks_shard(comm, state[0]), live = card_piece(host, card_stream());
    live.data = comm->rank == 1 ? host.data : live.data;
    expect_error(ckpt_run_save(run, 1, &live, 1, NULL), CKPT_EINVAL, "not in GPU memory");
    expect_ok(ckpt_run_close(run));
    expect_all_released();
}

Test(replicas, a_bad_pointer_on_one_rank_fails_the_save_on_all)
{
    ranks_as_processes(2, save_with_one_bad_pointer, NULL);
    cr_assert_eq(fixture_objects("store", "/pack-").count, 0);
}
