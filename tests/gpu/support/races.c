#include "tests/gpu/support/races.h"

struct track track_open(cudaStream_t stream)
{
    struct track at = {.on = rig_open((ckpt_store_options){0})};
    at.on.stream = stream;
    for (size_t i = 0; i < 2; i++) {
        at.old[i] = fixture_tensor(i ? "moments" : "weights", 100 * KIB, i);
        at.fresh[i] = fixture_tensor(at.old[i].name, at.old[i].size, 2 + i);
        at.live[i] = card_piece(at.old[i], stream);
        at.updates[i] = card_piece(at.fresh[i], stream);
    }
    ckpt_op *op;
    expect_ok(fixture_submit(&op, at.on.run, 1, at.live, 2));
    expect_ok(fixture_finish(op));
    expect_ok(ckpt_checkpoint_open(&at.checkpoint, at.on.store, "run@1"));
    expect_ok(ckpt_checkpoint_load(at.checkpoint, at.live, 2));
    at.weights = card_weights(&at.on, "run@1");
    expect_ok(ckpt_weights_load(&op, at.weights, at.live, 2));
    expect_ok(fixture_finish(op));
    return at;
}

void track_close(struct track *at)
{
    ckpt_weights_close(at->weights);
    ckpt_checkpoint_close(at->checkpoint);
    rig_close(&at->on);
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

static void update(struct track *at)
{
    for (size_t i = 0; i < 2; i++)
        card_assign(&at->live[i], &at->updates[i]);
}

static ckpt_op *update_and_submit(struct track *at)
{
    ckpt_op *op;
    gate_close(at->on.stream);
    update(at);
    expect_ok(fixture_submit(&op, at->on.run, 2, at->live, 2));
    return op;
}

static bool finish_save(struct track *at, ckpt_op *op)
{
    gate_is_passed_by(op);
    gate_open();
    expect_ok(fixture_finish(op));
    expect_cuda(cudaStreamSynchronize(at->on.stream));
    return race_was_saved(at->on.store, "run@2", at->fresh, 2);
}

bool race_save(struct track *at)
{
    ckpt_op *op = update_and_submit(at);
    card_spoil(&at->live[1]);
    card_spoil(&at->live[0]);
    return finish_save(at, op);
}

/* The deferred piece comes first, so the library cannot simply copy in the order given. */
bool race_deferred_save(struct track *at)
{
    at->live[0].flags |= CKPT_PIECE_DEFERRED;
    ckpt_op *op = update_and_submit(at);
    card_spoil(&at->live[1]);
    expect_ok(ckpt_run_fence(at->on.run, at->on.stream));
    card_spoil(&at->live[0]);
    return finish_save(at, op);
}

bool race_fence_of_another_stream(struct track *at)
{
    cudaStream_t optimizer = card_stream();
    at->live[0].flags |= CKPT_PIECE_DEFERRED;
    at->live[1].flags |= CKPT_PIECE_DEFERRED;
    ckpt_op *op = update_and_submit(at);
    cudaEvent_t updated;
    expect_cuda(cudaEventCreateWithFlags(&updated, cudaEventDisableTiming));
    expect_cuda(cudaEventRecord(updated, at->on.stream));
    expect_cuda(cudaStreamWaitEvent(optimizer, updated, 0));
    expect_ok(ckpt_run_fence(at->on.run, optimizer));
    at->live[1].device_stream = optimizer;
    card_spoil(&at->live[1]);
    return finish_save(at, op);
}

bool race_blocking_save(struct track *at)
{
    gate_close_for_a_while(at->on.stream);
    update(at);
    expect_ok(ckpt_run_save(at->on.run, 2, at->live, 2, NULL));
    gate_open();
    expect_cuda(cudaStreamSynchronize(at->on.stream));
    return race_was_saved(at->on.store, "run@2", at->fresh, 2);
}

/* One tensor is wrong from the start, and the stream is yet to spoil the other. */
static void spoil_behind_gate(struct track *at)
{
    card_spoil(&at->live[0]);
    expect_cuda(cudaStreamSynchronize(at->on.stream));
    gate_close(at->on.stream);
    card_spoil(&at->live[1]);
}

static bool holds_old(const struct track *at, size_t index)
{
    return card_holds(at->live[index].data, at->old[index].data, at->old[index].size);
}

static bool finish_load(struct track *at, ckpt_op *op)
{
    bool was_there_when_it_ended = !gate_is_passed_by(op) || holds_old(at, 0);
    gate_open();
    expect_ok(fixture_finish(op));
    was_there_when_it_ended &= holds_old(at, 0);
    expect_cuda(cudaStreamSynchronize(at->on.stream));
    return was_there_when_it_ended && holds_old(at, 1);
}

bool race_load(struct track *at)
{
    ckpt_load *load;
    ckpt_op *op;
    expect_ok(ckpt_load_begin(&load, at->checkpoint));
    expect_ok(ckpt_load_add(load, at->live, 2));
    spoil_behind_gate(at);
    expect_ok(ckpt_load_submit(&op, load));
    return finish_load(at, op);
}

bool race_weights_load(struct track *at)
{
    ckpt_op *op;
    spoil_behind_gate(at);
    expect_ok(ckpt_weights_load(&op, at->weights, at->live, 2));
    return finish_load(at, op);
}
