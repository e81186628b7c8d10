/* What the library takes of the GPU, and what overlaps with what. */
#include "tests/gpu/support/races.h"

#include <pthread.h>

enum {
    STAGING = 16 << 20,
    LOAD_BUFFERS = 32 << 20
};

Test(resources, saves_and_loads_reuse_bounded_buffers_and_never_wait_for_the_device)
{
    struct rig on = rig_open((ckpt_store_options){.staging_bytes = STAGING});
    ckpt_piece host = fixture_tensor("w", STAGING + MIB, 1), live = card_piece(host, on.stream);
    struct double_counts first = {0}, last = {0};
    for (int step = 1; step <= 6; step++) {
        ckpt_checkpoint *checkpoint;
        expect_ok(step % 2 ? fixture_submit(NULL, on.run, step, &live, 1)
                           : ckpt_run_save(on.run, step, &live, 1, NULL));
        expect_ok(ckpt_run_wait(on.run, CKPT_FOREVER));
        card_spoil(&live);
        expect_ok(ckpt_checkpoint_open(&checkpoint, on.store, "run"));
        expect_ok(ckpt_checkpoint_load(checkpoint, &live, 1));
        ckpt_checkpoint_close(checkpoint);
        last = doubles()->counts();
        first = step == 1 ? last : first;
    }
    cr_assert(card_holds(live.data, host.data, host.size));
    cr_assert_eq(last.device_syncs, 0);
    cr_assert_eq(last.allocations.made, 0);
    cr_assert_leq(last.pins.peak_bytes, STAGING + LOAD_BUFFERS);
    cr_assert_eq(last.pins.made, first.pins.made);
    cr_assert_eq(last.streams.made, first.streams.made);
    cr_assert_eq(last.events.made, first.events.made);
    rig_close(&on);
}

Test(resources, a_blob_that_grows_a_little_does_not_pin_again_and_a_larger_state_does)
{
    struct rig on = rig_open((ckpt_store_options){0});
    ckpt_piece host[] = {fixture_tensor("w", 4 * MIB, 1), fixture_tensor("log", 12 * MIB, 2)};
    ckpt_piece given[] = {card_piece(host[0], on.stream), host[1]};
    given[1] = (ckpt_piece){sizeof *given, .name = "log", .kind = CKPT_BLOB, .data = host[1].data};
    for (int step = 1; step <= 5; step++) {
        given[1].size = step * 100 * KIB;
        expect_ok(fixture_submit(NULL, on.run, step, given, 2));
    }
    cr_assert_eq(doubles()->counts().pins.made, 1);

    /* The ring is pinned, and now a save with no device pieces outgrows it. */
    expect_ok(fixture_submit(NULL, on.run, 6, host, 2));
    given[1] = host[1];
    expect_ok(fixture_submit(NULL, on.run, 7, given, 2));
    expect_ok(ckpt_run_wait(on.run, CKPT_FOREVER));
    expect_ok(fixture_compare(on.store, "run@7", host, 2));
    cr_assert_eq(doubles()->counts().pins.live, 1);
    rig_close(&on);
}

Test(resources, host_pieces_never_touch_the_gpu)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece host = fixture_tensor("w", KIB, 1);
    expect_ok(fixture_submit(NULL, run, 1, &host, 1));
    expect_ok(ckpt_run_fence(run, NULL));
    expect_ok(ckpt_run_close(run));
    expect_ok(fixture_compare(store, "run", &host, 1));
    ckpt_store_close(store);
    cr_assert_eq(doubles()->counts().contexts, 0);
}

Test(resources, a_large_tensor_moves_in_few_copies)
{
    const int64_t shape[] = {4096, 2048}, padded[] = {4096, 1};
    struct rig on = rig_open((ckpt_store_options){0});
    ckpt_piece live = card_room(fixture_tensor("w", 16 * MIB, 1), on.stream);
    live.ndim = 2;
    live.shape = shape;
    live.strides = padded;
    expect_ok(ckpt_run_save(on.run, 1, &live, 1, NULL));
    cr_assert_eq(doubles()->counts().copied_bytes, 8 * MIB);
    cr_assert_leq(doubles()->counts().copies, 8);
    rig_close(&on);
}

Test(resources, early_chunks_are_written_while_later_ones_are_still_on_the_device)
{
    /* This has room for the whole state, and makes packs smaller than it. */
    struct rig on = rig_open((ckpt_store_options){.staging_bytes = 128 * MIB, .timeout_ms = 30000});
    ckpt_piece host = fixture_tensor("w", 24 * MIB, 1), live = card_piece(host, on.stream);
    ckpt_op *op;
    doubles()->hang_after(host.size - 1);
    expect_ok(fixture_submit(&op, on.run, 1, &live, 1));
    while (faults_bytes(FAULT_PUT, "/pack-") == 0)
        expect_error(ckpt_op_wait(op, 1), CKPT_EPENDING, "");
    cr_assert_lt(doubles()->counts().copied_bytes, host.size);
    doubles()->repair();
    expect_ok(fixture_finish(op));
    expect_ok(fixture_compare(on.store, "run@1", &host, 1));
    rig_close(&on);
}

static bool is_held_up(cudaStream_t stream)
{
    cudaError_t state = cudaStreamQuery(stream);
    cudaGetLastError();
    return state == cudaErrorNotReady;
}

Test(resources, the_stream_waits_for_prompt_pieces_at_once_and_for_deferred_ones_at_the_fence)
{
    for (enum favour side = FAVOUR_CALLER; side <= FAVOUR_LIBRARY; side++) {
        doubles()->favour(side);
        struct track at = track_open(card_stream());
        uint64_t copied = doubles()->counts().copied_bytes;
        doubles()->hang_after(copied);
        at.live[0].flags |= CKPT_PIECE_DEFERRED;
        expect_ok(fixture_submit(NULL, at.on.run, 2, at.live, 2));
        cr_assert(is_held_up(at.on.stream));
        doubles()->hang_after(copied + at.live[1].size);
        cr_assert_not(is_held_up(at.on.stream));
        expect_ok(ckpt_run_fence(at.on.run, at.on.stream));
        cr_assert(is_held_up(at.on.stream));
        doubles()->repair();
        cr_assert_not(is_held_up(at.on.stream));
        track_close(&at);
    }
}

static void *close_track(void *at)
{
    track_close(at);
    return NULL;
}

/* A context on GPU 0 would cost every rank of a node hundreds of MB there. */
Test(resources, a_rank_on_the_second_gpu_never_touches_the_first)
{
    pthread_t stranger;
    expect_cuda(cudaSetDevice(1));
    struct track at = track_open(card_stream());
    cr_assert(race_deferred_save(&at));
    cr_assert(race_load(&at));
    cr_assert_eq(pthread_create(&stranger, NULL, close_track, &at), 0);
    pthread_join(stranger, NULL);
    cr_assert_eq(doubles()->counts().contexts, 1 << 1);
}

Test(resources, one_run_may_move_from_one_gpu_to_another)
{
    struct rig on = rig_open((ckpt_store_options){0});
    for (int step = 1; step <= 3; step++) {
        int current;
        expect_cuda(cudaSetDevice(step % 2));
        on.stream = card_stream();
        ckpt_piece host = fixture_tensor("w", MIB, step), live = card_piece(host, on.stream);
        expect_ok(ckpt_run_save(on.run, step, &live, 1, NULL));
        expect_ok(card_compare(&on, "run", &host, 1));
        expect_cuda(cudaGetDevice(&current));
        cr_assert_eq(current, step % 2);
    }
    rig_close(&on);
}
