#include "tests/gpu/support/races.h"

struct track track_open(cudaStream_t stream)
{
    struct track track = {.on = rig_open((ckpt_store_options){0})};
    track.on.stream = stream;
    for (size_t i = 0; i < 2; i++) {
        track.old[i] = fixture_tensor(i ? "moments" : "weights", 100 * KIB, i);
        track.fresh[i] = fixture_tensor(track.old[i].name, track.old[i].size, 2 + i);
        track.live[i] = card_piece(track.old[i], stream);
        track.updates[i] = card_piece(track.fresh[i], stream);
    }
    ckpt_op *op;
    expect_ok(fixture_submit(&op, track.on.run, 1, track.live, 2));
    expect_ok(fixture_finish(op));
    expect_ok(ckpt_checkpoint_open(&track.checkpoint, track.on.store, "run@1"));
    expect_ok(ckpt_checkpoint_load(track.checkpoint, track.live, 2));
    track.weights = card_weights(&track.on, "run@1");
    expect_ok(ckpt_weights_load(&op, track.weights, track.live, 2));
    expect_ok(fixture_finish(op));
    return track;
}

void track_close(struct track *track)
{
    ckpt_weights_close(track->weights);
    ckpt_checkpoint_close(track->checkpoint);
    rig_close(&track->on);
}

bool race_was_saved(ckpt_store *store, const char *address, const ckpt_piece *pieces, size_t count)
{
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, address));
    bool same = true;
    for (size_t i = 0; i < count; i++) {
        ckpt_piece found = pieces[i];
        found.data = fixture_alloc(found.size);
        expect_ok(ckpt_checkpoint_load(checkpoint, &found, 1));
        same &= memcmp(found.data, pieces[i].data, found.size) == 0;
    }
    ckpt_checkpoint_close(checkpoint);
    return same;
}

static void update(struct track *track)
{
    for (size_t i = 0; i < 2; i++)
        card_assign(&track->live[i], &track->updates[i]);
}

static ckpt_op *update_and_submit(struct track *track)
{
    ckpt_op *op;
    gate_close(track->on.stream);
    update(track);
    expect_ok(fixture_submit(&op, track->on.run, 2, track->live, 2));
    return op;
}

static bool finish_save(struct track *track, ckpt_op *op)
{
    gate_is_passed_by(op);
    gate_open();
    expect_ok(fixture_finish(op));
    expect_cuda(cudaStreamSynchronize(track->on.stream));
    return race_was_saved(track->on.store, "run@2", track->fresh, 2);
}

bool race_save(struct track *track)
{
    ckpt_op *op = update_and_submit(track);
    card_spoil(&track->live[1]);
    card_spoil(&track->live[0]);
    return finish_save(track, op);
}

/* The deferred piece comes first, so the library cannot simply copy in the order given. */
bool race_deferred_save(struct track *track)
{
    track->live[0].flags |= CKPT_PIECE_DEFERRED;
    ckpt_op *op = update_and_submit(track);
    card_spoil(&track->live[1]);
    expect_ok(ckpt_run_fence(track->on.run, track->on.stream));
    card_spoil(&track->live[0]);
    return finish_save(track, op);
}

bool race_fence_of_another_stream(struct track *track)
{
    cudaStream_t optimizer = card_stream();
    track->live[0].flags |= CKPT_PIECE_DEFERRED;
    track->live[1].flags |= CKPT_PIECE_DEFERRED;
    ckpt_op *op = update_and_submit(track);
    cudaEvent_t updated;
    expect_cuda(cudaEventCreateWithFlags(&updated, cudaEventDisableTiming));
    expect_cuda(cudaEventRecord(updated, track->on.stream));
    expect_cuda(cudaStreamWaitEvent(optimizer, updated, 0));
    expect_ok(ckpt_run_fence(track->on.run, optimizer));
    track->live[1].device_stream = optimizer;
    card_spoil(&track->live[1]);
    return finish_save(track, op);
}

bool race_blocking_save(struct track *track)
{
    gate_close_for_a_while(track->on.stream);
    update(track);
    expect_ok(ckpt_run_save(track->on.run, 2, track->live, 2, NULL));
    gate_open();
    expect_cuda(cudaStreamSynchronize(track->on.stream));
    return race_was_saved(track->on.store, "run@2", track->fresh, 2);
}

/* One tensor is wrong from the start, and the stream is yet to spoil the other. */
static void spoil_behind_gate(struct track *track)
{
    card_spoil(&track->live[0]);
    expect_cuda(cudaStreamSynchronize(track->on.stream));
    gate_close(track->on.stream);
    card_spoil(&track->live[1]);
}

static bool holds_old(const struct track *track, size_t index)
{
    return card_holds(track->live[index].data, track->old[index].data, track->old[index].size);
}

static bool finish_load(struct track *track, ckpt_op *op)
{
    bool was_there_when_it_ended = !gate_is_passed_by(op) || holds_old(track, 0);
    gate_open();
    expect_ok(fixture_finish(op));
    was_there_when_it_ended &= holds_old(track, 0);
    expect_cuda(cudaStreamSynchronize(track->on.stream));
    return was_there_when_it_ended && holds_old(track, 1);
}

bool race_load(struct track *track)
{
    ckpt_load *load;
    ckpt_op *op;
    expect_ok(ckpt_load_begin(&load, track->checkpoint));
    expect_ok(ckpt_load_add(load, track->live, 2));
    spoil_behind_gate(track);
    expect_ok(ckpt_load_submit(&op, load));
    return finish_load(track, op);
}

bool race_weights_load(struct track *track)
{
    ckpt_op *op;
    spoil_behind_gate(track);
    expect_ok(ckpt_weights_load(&op, track->weights, track->live, 2));
    return finish_load(track, op);
}
