/* Gathers and scatters of device pieces, between processes that share the card. */
#include "tests/gpu/support/gathering.h"
#include "tests/support/upkeep.h"

#include <signal.h>

enum {
    ROWS = 1100,
    COLUMNS = 4099
};

/* How the ranks hold each tensor. */
enum {
    BY_COLUMNS,
    FLAT,
    REPLICATED,
    ON_THE_HOST,
    TENSORS
};

static const int64_t shape[] = {ROWS, COLUMNS};
static ckpt_piece state[TENSORS];

static void set_up(void)
{
    state[BY_COLUMNS] = fixture_tensor("matrix", ROWS * COLUMNS, 1);
    state[BY_COLUMNS].ndim = 2;
    state[BY_COLUMNS].shape = shape;
    state[FLAT] = fixture_tensor("ema", 2 * MIB + 7, 2);
    state[REPLICATED] = fixture_tensor("norm", MIB + 1, 3);
    state[ON_THE_HOST] = fixture_tensor("offloaded", 300 * KIB, 4);
}

TestSuite(gathers, .init = set_up);

static ckpt_piece columns_of(const ckpt_comm *comm)
{
    int64_t *offset = fixture_alloc(4 * sizeof *offset), *extent = offset + 2;
    offset[1] = COLUMNS * comm->rank / comm->world_size;
    extent[0] = ROWS;
    extent[1] = COLUMNS * (comm->rank + 1) / comm->world_size - offset[1];
    ckpt_piece box = state[BY_COLUMNS];
    box.offset = offset;
    box.extent = extent;
    box.size = (uint64_t)(ROWS * extent[1]);
    box.data = fixture_alloc(box.size);
    for (int64_t row = 0; row < ROWS; row++)
        memcpy((uint8_t *)box.data + row * extent[1],
               (uint8_t *)state[BY_COLUMNS].data + row * COLUMNS + offset[1], (size_t)extent[1]);
    return box;
}

static void share_out(ckpt_piece host[TENSORS], const ckpt_comm *comm)
{
    host[BY_COLUMNS] = columns_of(comm);
    host[FLAT] = ranks_shard(comm, state[FLAT]);
    host[REPLICATED] = state[REPLICATED];
    host[ON_THE_HOST] = ranks_shard(comm, state[ON_THE_HOST]);
}

static void gather_state(struct member *member, int64_t step)
{
    ckpt_piece live[TENSORS];
    share_out(live, &member->comm);
    for (size_t i = 0; i < ON_THE_HOST; i++)
        live[i] = card_piece(live[i], member->stream);
    expect_ok(fixture_submit(NULL, member->run, step, live, TENSORS));
    expect_ok(ckpt_run_wait(member->run, CKPT_FOREVER));
}

static void resume_state(struct member *member)
{
    ckpt_piece host[TENSORS], live[TENSORS];
    share_out(host, &member->comm);
    for (size_t i = 0; i < ON_THE_HOST; i++)
        live[i] = card_room(host[i], member->stream);
    live[ON_THE_HOST] = host[ON_THE_HOST];
    live[ON_THE_HOST].data = fixture_alloc(host[ON_THE_HOST].size);
    ckpt_checkpoint *resumed;
    ckpt_resume_options options = {sizeof options, .mode = CKPT_RESUME_MUST, .pieces = live,
                                   .piece_count = TENSORS};
    expect_ok(ckpt_run_resume(&resumed, member->run, &options));
    ckpt_checkpoint_close(resumed);
    for (size_t i = 0; i < ON_THE_HOST; i++)
        expect_true(card_holds(live[i].data, host[i].data, host[i].size));
    expect_true(!memcmp(live[ON_THE_HOST].data, host[ON_THE_HOST].data, host[ON_THE_HOST].size));
}

static void expect_saved(const char *address, const ckpt_piece *pieces, size_t count)
{
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, address, pieces, count));
    ckpt_store_close(store);
}

/* The first save warms up: a card may make pinning and connecting wait for a gate. */
static void save_and_load(const ckpt_comm *comm, void *how)
{
    struct member member = member_join(comm, how);
    gather_state(&member, 1);
    resume_state(&member);
    for (enum favour side = FAVOUR_CALLER; side <= FAVOUR_LIBRARY; side++) {
        ckpt_piece fresh = fixture_tensor("w", 100 * KIB, 10 + side);
        card_favour(side);
        member_race_gather(&member, fresh, 2 + side);
        expect_true(member_race_scatter(&member, fresh));
    }
    member_leave(&member);
}

static void two_ranks_save_and_load(struct gathering gathering)
{
    ranks_as_processes(2, save_and_load, &gathering);
    expect_saved("run@1", state, TENSORS);
}

Test(gathers, over_a_communicator_that_the_library_creates)
{
    two_ranks_save_and_load((struct gathering){.by = BY_CREATED_NCCL});
}

Test(gathers, over_the_callers_communicator_beside_its_all_gather)
{
    two_ranks_save_and_load((struct gathering){.by = BY_BLOCKING_NCCL, .writers = 2});
}

Test(gathers, over_the_callers_communicator_alone_from_a_rank_without_the_store)
{
    two_ranks_save_and_load((struct gathering){.by = BY_NCCL_ALONE, .others_are_blind = true});
    cr_assert_eq(fixture_objects("disk-of-1", "").count, 0);
}

Test(gathers, over_callbacks)
{
    two_ranks_save_and_load((struct gathering){.by = BY_CALLBACKS});
}

static void only_gather(const ckpt_comm *comm, void *how)
{
    struct member member = member_join(comm, how);
    gather_state(&member, 1);
    member_leave(&member);
}

static void only_resume(const ckpt_comm *comm, void *how)
{
    struct member member = member_join(comm, how);
    resume_state(&member);
    member_leave(&member);
}

static const char *changes_between(ckpt_store *store, const char *from, const char *to)
{
    ckpt_checkpoint *first, *second;
    ckpt_table *table;
    expect_ok(ckpt_checkpoint_open(&first, store, from));
    expect_ok(ckpt_checkpoint_open(&second, store, to));
    expect_ok(ckpt_checkpoint_diff(&table, first, second));
    const char *text = table_text(table, "change");
    ckpt_table_free(table);
    ckpt_checkpoint_close(first);
    ckpt_checkpoint_close(second);
    return text;
}

Test(gathers, one_to_four_ranks_make_the_same_chunks_and_three_resume_what_four_saved)
{
    struct gathering how = {.by = BY_CREATED_NCCL};
    for (uint32_t size = 1; size <= 4; size++) {
        how.run = scratch_format("of-%u", size);
        how.writers = (size + 1) / 2;
        ranks_as_processes(size, only_gather, &how);
    }
    how.writers = 1;
    ranks_as_processes(3, only_resume, &how);
    ckpt_store *store = fixture_store("store");
    for (uint32_t size = 2; size <= 4; size++)
        expect_text(changes_between(store, "of-1", scratch_format("of-%u", size)),
                    "same; same; same; same");
    ckpt_store_close(store);
}

static void move_a_large_tensor(const ckpt_comm *comm, void *whole)
{
    struct gathering gathering = {.by = BY_CREATED_NCCL};
    struct member member = member_connect(comm, &gathering);
    ckpt_piece host = ranks_shard(comm, *(ckpt_piece *)whole),
               live = card_piece(host, member.stream);
    if (doubles())
        doubles()->set_free_bytes(WINDOW);
    expect_ok(member_open_run(&member, &gathering));
    expect_ok(ckpt_run_save(member.run, 1, &live, 1, NULL));
    card_spoil(&live);
    expect_ok(member_scatter(&member, &live, 1));
    expect_true(card_holds(live.data, host.data, host.size));
    member_leave(&member);
}

Test(gathers, a_tensor_of_ten_windows_needs_no_more_free_memory_than_one)
{
    ckpt_piece whole = fixture_tensor("embedding", 10 * WINDOW + 3, 5);
    ranks_as_processes(2, move_a_large_tensor, &whole);
    expect_saved("run@1", &whole, 1);
}

static void gather_differing_replicas(const ckpt_comm *comm, void *how)
{
    struct member member = member_join(comm, how);
    ckpt_piece live = card_piece(state[REPLICATED], member.stream);
    if (comm->rank == 1)
        expect_cuda(cudaMemsetAsync((uint8_t *)live.data + MIB - 8, 0, 8, member.stream));
    expect_error(ckpt_run_save(member.run, 1, &live, 1, NULL), CKPT_EINVAL, "norm");
    gather_state(&member, 2);
    member_leave(&member);
}

Test(gathers, replicas_that_differ_fail_the_save_and_the_next_one_works)
{
    ranks_as_processes(2, gather_differing_replicas, &(struct gathering){.by = BY_CREATED_NCCL});
    expect_saved("run@2", state, TENSORS);
}

static void claim_the_other_rank(const ckpt_comm *comm, void *how)
{
    struct member member = member_connect(comm, how);
    member.comm.rank = 1 - comm->rank;
    expect_error(member_open_run(&member, how), CKPT_EINVAL, "the NCCL communicator is rank");
    member_leave(&member);
}

Test(gathers, a_communicator_of_other_ranks_is_refused)
{
    ranks_as_processes(2, claim_the_other_rank, &(struct gathering){.by = BY_NCCL_ALONE});
}

static int die(void *arg, uint64_t offset, void *bytes, size_t size)
{
    (void)arg, (void)offset, (void)bytes, (void)size;
    return raise(SIGKILL);
}

/* Rank 1 dies as it packs its fragments, so rank 0 is left waiting inside NCCL. */
static void lose_a_peer(const ckpt_comm *comm, void *how)
{
    struct member member = member_join(comm, how);
    gather_state(&member, 1);
    ckpt_piece host = ranks_shard(comm, state[FLAT]), live = card_piece(host, member.stream);
    card_spoil(&live); /* a card may not be able to load this kernel beside one that hangs */
    if (comm->rank == 1) {
        live = host;
        live.data = NULL;
        live.stream = die;
    }
    /* A card may notice that the connection has closed. */
    int rc = ckpt_run_save(member.run, 2, &live, 1, NULL);
    expect_error(rc, rc == CKPT_EDEVICE && !doubles() ? rc : CKPT_ETIMEDOUT, "rank 1");
    expect_true(ckpt_run_save(member.run, 3, &live, 1, NULL) != CKPT_OK);

    /* The caller's stream is not left waiting for the dead. */
    card_spoil(&live);
    expect_cuda(cudaStreamSynchronize(member.stream));
    ckpt_run_close(member.run);
    ckpt_store_close(member.store);
    if (member.comm.nccl)
        ncclCommAbort(member.comm.nccl);
    else
        expect_all_released();
    expect_cuda(cudaDeviceSynchronize());
}

static void expect_to_outlive_a_peer(enum transport by)
{
    /* NCCL itself takes seconds to start. */
    struct gathering gathering = {.by = by, .timeout_ms = doubles() ? 3000 : 10000};
    cr_assert_eq(ranks_as_processes(2, lose_a_peer, &gathering), 1);
    ckpt_store *store = fixture_store("store");
    expect_text(fixture_steps(store, "run"), "1");
    ckpt_store_close(store);
    expect_whole_and_clean("store");
}

Test(gathers, a_dead_peer_of_a_created_communicator_gives_an_error)
{
    expect_to_outlive_a_peer(BY_CREATED_NCCL);
}

Test(gathers, a_dead_peer_of_the_callers_communicator_gives_an_error)
{
    expect_to_outlive_a_peer(BY_NCCL_ALONE);
}
