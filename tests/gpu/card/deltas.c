/* Deltas from device memory, and followers whose weights are there. */
#include "tests/gpu/support/card.h"
#include "tests/support/drift.h"
#include "tests/support/upkeep.h"

enum {
    SIZE = 3 << 20,
    STEP_BYTES = SIZE / 60
};

static uint64_t load(struct rig *on, const char *address, const ckpt_piece *piece)
{
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, on->store, address));
    expect_ok(ckpt_checkpoint_load(checkpoint, piece, 1));
    uint64_t read = ckpt_checkpoint_read_bytes(checkpoint);
    ckpt_checkpoint_close(checkpoint);
    return read;
}

Test(device_deltas, a_step_is_saved_and_followed_for_a_hundredth)
{
    struct rig on = rig_open((ckpt_store_options){.flags = CKPT_STORE_DELTAS});
    for (int64_t step = 1; step <= 3; step++) {
        ckpt_piece w = card_piece(drift_tensor(SIZE, step), on.stream);
        ckpt_op *op;
        expect_ok(fixture_submit(&op, on.run, step, &w, 1));
        cr_assert_eq(fixture_progress(op).written_bytes<STEP_BYTES, step> 1);
    }
    ckpt_piece held = card_piece(drift_tensor(SIZE, 1), on.stream);
    cr_assert_eq(load(&on, "run@1", &held), 0);
    cr_assert_lt(load(&on, "run@3", &held), 2 * (size_t)STEP_BYTES);
    cr_assert(card_holds(held.data, drift_tensor(SIZE, 3).data, SIZE));
    rig_close(&on);
}
