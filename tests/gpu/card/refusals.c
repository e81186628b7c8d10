/* Device pieces that cannot be used. */
#include "tests/gpu/support/races.h"
#include "tests/support/upkeep.h"

static struct track at;

static void set_up(void)
{
    at = track_open(card_stream());
}

static void tear_down(void)
{
    expect_text(fixture_steps(at.on.store, "run"), "1");
    cr_assert(race_save(&at));
    track_close(&at);
}

TestSuite(refusals, .init = set_up, .fini = tear_down);

static void expect_refused(const ckpt_piece *pieces, size_t count, const char *words)
{
    ckpt_op *op;
    expect_error(fixture_submit(NULL, at.on.run, 2, pieces, count), CKPT_EINVAL, words);
    expect_error(ckpt_checkpoint_load(at.checkpoint, pieces, count), CKPT_EINVAL, words);
    expect_error(ckpt_weights_load(&op, at.weights, pieces, count), CKPT_EINVAL, words);
}

Test(refusals, host_memory_that_is_marked_as_a_device_piece)
{
    ckpt_piece piece = at.live[0];
    piece.data = at.old[0].data;
    expect_refused(&piece, 1, "weights");
    expect_refused(&piece, 1, "not in GPU memory");
    expect_cuda(cudaHostRegister(piece.data, piece.size, cudaHostRegisterDefault));
    expect_refused(&piece, 1, "not in GPU memory");
    expect_cuda(cudaHostUnregister(piece.data));
}

Test(refusals, pieces_on_two_streams)
{
    ckpt_piece pieces[] = {at.live[0], at.live[1]};
    pieces[1].device_stream = card_stream();
    expect_refused(pieces, 2, "its stream is not");
}

static void end_capture(cudaStream_t stream)
{
    cudaGraph_t graph;
    expect_cuda(cudaStreamEndCapture(stream, &graph));
    expect_cuda(cudaGraphDestroy(graph));
}

Test(refusals, a_stream_that_is_being_captured_and_its_graph_survives)
{
    expect_cuda(cudaStreamBeginCapture(at.on.stream, cudaStreamCaptureModeGlobal));
    expect_refused(at.live, 2, "CUDA graph");
    end_capture(at.on.stream);
}

Test(refusals, a_capture_that_begins_between_the_add_and_the_submit)
{
    ckpt_save *save;
    ckpt_load *load;
    ckpt_op *op;
    expect_ok(ckpt_save_begin(&save, at.on.run, 2, NULL));
    expect_ok(ckpt_save_add(save, at.live, 2));
    expect_ok(ckpt_load_begin(&load, at.checkpoint));
    expect_ok(ckpt_load_add(load, at.live, 2));
    expect_cuda(cudaStreamBeginCapture(at.on.stream, cudaStreamCaptureModeGlobal));
    expect_ok(ckpt_save_submit(&op, save));
    expect_error(fixture_finish(op), CKPT_EINVAL, "CUDA graph");
    expect_error(ckpt_load_submit(&op, load), CKPT_EINVAL, "CUDA graph");
    end_capture(at.on.stream);
}
