/* Cases that depend on where memory happens to lie, or on which device is current. */
#include "tests/gpu/support/gathering.h"

/* Each writer has the whole of one tensor, so it keeps a chunk on the host and sends the next from
 * the device. One copy must not take both, however near the two windows are. */
static void move_whole_tensors(const ckpt_comm *comm, void *tensors)
{
    struct member member =
        member_join(comm, &(struct gathering){.by = BY_CREATED_NCCL, .writers = 2});
    ckpt_piece host = ((ckpt_piece *)tensors)[comm->rank], live = card_piece(host, member.stream);
    expect_ok(ckpt_run_save(member.run, 1, &live, 1, NULL));
    card_spoil(&live);
    expect_ok(member_scatter(&member, &live, 1));
    expect_true(card_holds(live.data, host.data, host.size));
    member_leave(&member);
}

Test(neighbours, a_piece_may_be_split_between_its_own_writer_and_another)
{
    ckpt_piece tensors[] = {fixture_tensor("first", 2 * MIB, 1),
                            fixture_tensor("second", 2 * MIB, 2)};
    ranks_as_processes(2, move_whole_tensors, tensors);
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, "run", tensors, 2));
    ckpt_store_close(store);
}

/* The default stream would be that of the other device, and order nothing. */
Test(neighbours, the_device_may_not_change_between_the_add_and_the_submit)
{
    struct rig on = rig_open((ckpt_store_options){0});
    ckpt_piece live = card_piece(fixture_tensor("w", KIB, 1), NULL);
    ckpt_save *save;
    ckpt_op *op;
    expect_ok(ckpt_save_begin(&save, on.run, 1, NULL));
    expect_ok(ckpt_save_add(save, &live, 1));
    expect_cuda(cudaSetDevice(1));
    expect_ok(ckpt_save_submit(&op, save));
    expect_error(fixture_finish(op), CKPT_EINVAL, "the current device has changed to GPU 1");
    expect_cuda(cudaSetDevice(0));
    expect_ok(ckpt_run_save(on.run, 1, &live, 1, NULL));
    rig_close(&on);
}
