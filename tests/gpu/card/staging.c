/* Device state that does not fit the staging memory, and saves that end in the middle of the copy.
 */
#include "tests/gpu/support/card.h"
#include "tests/support/upkeep.h"

enum {
    STAGING = 16 << 20
};

static struct rig on;
static ckpt_piece host, live;

static void set_up(size_t size)
{
    on = rig_open((ckpt_store_options){.staging_bytes = STAGING});
    host = fixture_tensor("w", size, 1);
    live = card_piece(host, on.stream);
}

Test(staging, state_of_ten_times_the_staging_memory_is_saved_and_loaded)
{
    ckpt_op *op;
    set_up(10 * STAGING);
    expect_ok(fixture_submit(&op, on.run, 1, &live, 1));
    card_spoil(&live);
    expect_ok(fixture_finish(op));

    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, on.store, "run@1"));
    expect_ok(ckpt_checkpoint_load(checkpoint, &live, 1));
    ckpt_checkpoint_close(checkpoint);
    cr_assert(card_holds(live.data, host.data, host.size));
    rig_close(&on);
}

Test(staging, a_blocking_save_passes_through_it_with_its_host_pieces)
{
    set_up(STAGING + MIB);
    ckpt_piece wanted[] = {host, fixture_tensor("host", STAGING, 2)};
    ckpt_piece given[] = {live, wanted[1]};
    expect_ok(ckpt_run_save(on.run, 1, given, 2, NULL));
    expect_ok(fixture_compare(on.store, "run@1", wanted, 2));
    rig_close(&on);
}

/* Returns while storage hangs, so the ring is full or will be, and the rest cannot be copied. */
static ckpt_op *submit_to_hung_storage(void)
{
    ckpt_op *op;
    live.flags |= CKPT_PIECE_DEFERRED;
    faults_reset();
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .hang = true});
    expect_ok(fixture_submit(&op, on.run, 1, &live, 1));
    faults_await_hung(1);
    return op;
}

Test(staging, the_stream_is_free_until_the_fence)
{
    for (enum favour side = FAVOUR_CALLER; side <= FAVOUR_LIBRARY; side++) {
        card_favour(side);
        set_up(2 * STAGING);
        ckpt_piece activations = card_room(fixture_tensor("a", KIB, 2), on.stream);
        ckpt_op *op = submit_to_hung_storage();
        card_spoil(&activations);
        expect_cuda(cudaStreamSynchronize(on.stream));

        faults_release();
        expect_ok(ckpt_run_fence(on.run, on.stream));
        card_spoil(&live);
        expect_ok(fixture_finish(op));
        expect_ok(fixture_compare(on.store, "run@1", &host, 1));
        rig_close(&on);
    }
}

static void expect_the_next_save_to_work(void)
{
    ckpt_op *op;
    faults_reset();
    expect_text(fixture_steps(on.store, "run"), "");
    expect_ok(fixture_submit(&op, on.run, 2, &live, 1));
    expect_ok(fixture_finish(op));
    expect_ok(fixture_compare(on.store, "run@2", &host, 1));
    expect_ok(ckpt_run_close(on.run));
    ckpt_store_close(on.store);
    expect_all_released();
    expect_whole_and_clean(on.folder);
}

Test(staging, a_save_is_canceled_in_the_middle_of_the_copy)
{
    set_up(2 * STAGING);
    ckpt_op *op = submit_to_hung_storage();
    ckpt_op_cancel(op);
    expect_ok(ckpt_run_fence(on.run, on.stream));
    expect_cuda(cudaStreamSynchronize(on.stream));
    expect_error(fixture_finish(op), CKPT_ECANCELED, "");
    expect_the_next_save_to_work();
}

Test(staging, storage_fails_in_the_middle_of_the_copy)
{
    set_up(2 * STAGING);
    ckpt_op *op;
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_ENOSPACE});
    expect_ok(fixture_submit(&op, on.run, 1, &live, 1));
    expect_cuda(cudaStreamSynchronize(on.stream));
    expect_error(fixture_finish(op), CKPT_ENOSPACE, "run@1");
    expect_the_next_save_to_work();
}

Test(staging, a_load_whose_storage_fails_leaves_no_copy_behind)
{
    set_up(STAGING);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_save(on.run, 1, &live, 1, NULL));
    card_spoil(&live);
    expect_ok(ckpt_checkpoint_open(&checkpoint, on.store, "run@1"));
    faults_add(
        (struct fault){.ops = FAULT_GET, .key = "/pack-", .skip = 1, .status = CKPT_EACCESS});
    expect_error(ckpt_checkpoint_load(checkpoint, &live, 1), CKPT_EACCESS, "");
    ckpt_checkpoint_close(checkpoint);
    expect_cuda(cudaFree(live.data));
    faults_reset();
    expect_ok(card_compare(&on, "run@1", &host, 1));
    rig_close(&on);
}
