/* What is saved and loaded follows the order of the caller's stream, whichever kind that is. */
#include "tests/gpu/support/races.h"

static void run_every_way(race_fn race)
{
    cudaStream_t streams[] = {card_stream(), NULL, cudaStreamPerThread, NULL};
    const char *kinds[] = {"non-blocking", "legacy", "per-thread", "blocking"};
    expect_cuda(cudaStreamCreateWithFlags(&streams[3], cudaStreamDefault));
    for (enum favour side = FAVOUR_CALLER; side <= FAVOUR_LIBRARY; side++)
        for (size_t i = 0; i < COUNT_OF(streams); i++) {
            card_favour(side);
            struct track track = track_open(streams[i]);
            cr_assert(race(&track), "wrong data on a %s stream, with favour %d", kinds[i], side);
            track_close(&track);
        }
}

Test(ordering, work_before_the_submit_is_saved_and_work_after_it_is_not)
{
    run_every_way(race_save);
}

Test(ordering, deferred_pieces_may_change_after_the_fence_and_others_at_once)
{
    run_every_way(race_deferred_save);
}

Test(ordering, the_fence_may_be_on_another_stream)
{
    run_every_way(race_fence_of_another_stream);
}

Test(ordering, a_blocking_save_waits_for_earlier_work)
{
    run_every_way(race_blocking_save);
}

Test(ordering, a_load_writes_after_earlier_work)
{
    run_every_way(race_load);
}

Test(ordering, a_load_of_safetensors_writes_after_earlier_work)
{
    run_every_way(race_weights_load);
}

Test(ordering, each_step_of_a_training_loop_is_saved_as_it_was)
{
    enum {
        STEPS = 8,
        SIZE = 300 * KIB
    };
    for (enum favour side = FAVOUR_CALLER; side <= FAVOUR_LIBRARY; side++) {
        card_favour(side);
        struct rig on = rig_open((ckpt_store_options){0});
        ckpt_piece host = fixture_tensor("w", SIZE, 1), live = card_piece(host, on.stream);
        for (int step = 1; step <= STEPS; step++) {
            expect_ok(ckpt_run_fence(on.run, on.stream));
            expect_cuda(cudaMemsetAsync(live.data, step, SIZE, on.stream));
            live.flags ^= CKPT_PIECE_DEFERRED;
            expect_ok(fixture_submit(NULL, on.run, step, &live, 1));
        }
        expect_ok(ckpt_run_wait(on.run, CKPT_FOREVER));
        for (int step = 1; step <= STEPS; step++) {
            memset(host.data, step, SIZE);
            expect_ok(fixture_compare(on.store, scratch_format("run@%d", step), &host, 1));
        }
        rig_close(&on);
    }
}

/* In the global mode, which is PyTorch's, a careless call on any thread would spoil the graph. */
Test(ordering, a_save_goes_on_while_a_graph_is_captured)
{
    struct track at = track_open(card_stream());
    cudaStream_t capturing = card_stream();
    ckpt_op *op;
    cudaGraph_t graph;
    gate_close(at.on.stream);
    expect_ok(fixture_submit(&op, at.on.run, 2, at.updates, 2));
    expect_cuda(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal));
    gate_open();
    expect_ok(fixture_finish(op));
    expect_cuda(cudaStreamEndCapture(capturing, &graph));
    expect_cuda(cudaGraphDestroy(graph));
    expect_ok(fixture_compare(at.on.store, "run@2", at.fresh, 2));
    track_close(&at);
}
