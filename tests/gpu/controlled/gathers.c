/* Gathers and scatters under the doubles' counts, faults and planted bugs. */
#include "tests/gpu/support/gathering.h"
#include "tests/gpu/support/races.h"
#include "tests/support/upkeep.h"

#include <sys/mman.h>

static ckpt_piece whole;

/* What the ranks are told and what they find. */
static struct trial {
    struct gathering gathering;
    uint32_t victim;
    struct double_fault fault;
    bool struck, saved, failed;
    bool in_scatter, scattered_wrongly;
    uint64_t waits;
} * trial;

static void set_up(void)
{
    fixture_in_memory();
    whole = fixture_tensor("w", 40 * KIB, 1);
    trial = mmap(NULL, sizeof *trial, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(trial, MAP_FAILED);
}

TestSuite(gathers, .init = set_up);

static struct gathering in_a_new_store(enum transport by)
{
    static unsigned made;
    return (struct gathering){.by = by, .folder = scratch_format("store-%u", made++)};
}

static void go_round(const ckpt_comm *comm, void *how)
{
    expect_cuda(cudaSetDevice(1));
    struct member member = member_join(comm, how);
    ckpt_piece shard = ranks_shard(comm, whole);
    ckpt_piece live[] = {card_piece(shard, member.stream),
                         card_piece(fixture_tensor("replica", 50 * KIB, 2), member.stream)};
    struct double_counts first = {0}, last = {0};
    for (int step = 1; step <= 4; step++) {
        expect_ok(fixture_submit(NULL, member.run, step, live, 2));
        expect_ok(ckpt_run_wait(member.run, CKPT_FOREVER));
        expect_ok(member_scatter(&member, live, 2));
        last = doubles()->counts();
        first = step == 1 ? last : first;
    }
    expect_true(last.device_syncs == 0 && last.communicators.made == 1);
    expect_true(last.allocations.made == 1 && last.allocations.peak_bytes == WINDOW);
    expect_true(last.pins.made == first.pins.made && last.pins.peak_bytes == WINDOW);
    expect_true(last.streams.made == first.streams.made && last.events.made == first.events.made);
    expect_true(last.sent_bytes >= 4 * shard.size);

    /* The run closes with a save in flight, and a checkpoint outlives it. */
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, member.run, NULL));
    expect_ok(fixture_submit(NULL, member.run, 5, live, 2));
    expect_ok(ckpt_run_close(member.run));
    expect_true(doubles()->counts().communicators.live == 0);
    ckpt_checkpoint_close(checkpoint);
    member.run = NULL;
    member_leave(&member);
    expect_true(doubles()->counts().contexts == 1 << 1);
}

Test(gathers, the_window_is_all_that_they_take_and_it_is_reused)
{
    ranks_as_processes(2, go_round, &(struct gathering){.by = BY_CREATED_NCCL});
}

static void open_without_room(const ckpt_comm *comm, void *how)
{
    struct member member = member_connect(comm, how);
    if (comm->rank == 1)
        doubles()->set_free_bytes(WINDOW - 1);
    expect_error(member_open_run(&member, how), CKPT_EDEVICE, "a window of 4 MiB");
    member_leave(&member);
}

Test(gathers, no_room_for_the_window_on_one_rank_fails_all_at_the_start)
{
    ranks_as_processes(2, open_without_room, &(struct gathering){.by = BY_CREATED_NCCL});
    ranks_as_processes(2, open_without_room, &(struct gathering){.by = BY_BLOCKING_NCCL});
}

static void use_the_other_device(const ckpt_comm *comm, void *how)
{
    struct member member = member_join(comm, how);
    expect_cuda(cudaSetDevice((int)comm->rank));
    ckpt_piece live = card_piece(ranks_shard(comm, whole), card_stream());
    expect_error(ckpt_run_save(member.run, 1, &live, 1, NULL), CKPT_EINVAL,
                 "the communicator is on GPU 0");

    /* Host pieces have no device to be wrong about. */
    live = ranks_shard(comm, whole);
    expect_ok(ckpt_run_save(member.run, 2, &live, 1, NULL));
    int current;
    expect_cuda(cudaGetDevice(&current));
    expect_true(current == (int)comm->rank);
    member_leave(&member);
}

Test(gathers, pieces_on_another_device_than_the_communicators_are_refused)
{
    ranks_as_processes(2, use_the_other_device, &(struct gathering){.by = BY_CREATED_NCCL});
    ranks_as_processes(2, use_the_other_device,
                       &(struct gathering){.by = BY_NCCL_ALONE, .folder = "other"});
}

static cudaStream_t training;

static void *training_stream(void *arg)
{
    (void)arg;
    return training;
}

static void gather_behind_training(const ckpt_comm *comm, void *how)
{
    struct member member = member_connect(comm, how);
    training = member.stream;
    member.comm.training_stream = training_stream;
    expect_ok(member_open_run(&member, how));
    expect_true(doubles()->counts().sent_bytes == (comm->rank == 0 ? 2 : 1)); /* to connect */
    doubles()->favour(FAVOUR_LIBRARY);
    ckpt_piece host = ranks_shard(comm, whole);
    gate_close_for_a_while(training);
    expect_ok(ckpt_run_save(member.run, 1, &host, 1, NULL));
    expect_cuda(cudaStreamQuery(training));
    gate_close_for_a_while(training);
    expect_ok(member_scatter(&member, &host, 1));
    expect_cuda(cudaStreamQuery(training));
    member_leave(&member);
}

Test(gathers, they_connect_at_the_start_and_follow_training_even_with_host_pieces)
{
    ranks_as_processes(3, gather_behind_training,
                       &(struct gathering){.by = BY_CREATED_NCCL, .writers = 1});
}

static void race_without_a_wait(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    struct member member = member_join(comm, &trial->gathering);
    doubles()->favour(FAVOUR_LIBRARY);
    if (comm->rank == trial->victim)
        doubles()->ignore_wait(trial->in_scatter ? 2 : 1);
    member_race_gather(&member, whole, 1);
    if (!member_race_scatter(&member, whole))
        trial->scattered_wrongly = true;
    if (comm->rank == trial->victim)
        trial->waits = doubles()->counts().waits;
    member_leave(&member);
}

Test(gathers, every_removed_wait_gives_wrong_data)
{
    for (unsigned i = 0; i < 8; i++) {
        *trial = (struct trial){in_a_new_store(i & 1 ? BY_CREATED_NCCL : BY_CALLBACKS),
                                .victim = i >> 1 & 1, .in_scatter = i >> 2};
        ranks_as_processes(2, race_without_a_wait, NULL);
        ckpt_store *store = fixture_store(trial->gathering.folder);
        cr_expect_eq(race_was_saved(store, "run", &whole, 1), trial->in_scatter, "trial %u", i);
        ckpt_store_close(store);
        cr_expect(trial->scattered_wrongly, "trial %u", i);
        cr_assert_eq(trial->waits, 2, "this test knows of one wait in each direction");
    }
}

/* The timeout is short, so on a busy machine it may also pass where no fault is. */
static bool went_well(int status)
{
    if (status == CKPT_OK)
        return true;
    trial->failed = true;
    if (status == CKPT_EDEVICE)
        expect_error(status, status,
                     strstr(ckpt_error_message(), "NCCL error") ? "" : "CUDA error");
    else if (status != CKPT_EUNKNOWN && status != CKPT_ECONFLICT)
        expect_error(status, CKPT_ETIMEDOUT, "");
    return false;
}

static void meet_a_fault(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    struct member member = member_connect(comm, &trial->gathering);
    ckpt_piece host = ranks_shard(comm, whole);
    ckpt_piece live = card_piece(host, member.stream), room = card_room(host, member.stream);
    if (comm->rank == trial->victim)
        doubles()->plan_fault(trial->fault);
    if (went_well(member_open_run(&member, &trial->gathering)) &&
        went_well(ckpt_run_save(member.run, 1, &live, 1, NULL))) {
        trial->saved = true;
        if (went_well(member_scatter(&member, &room, 1))) {
            doubles()->repair();
            expect_true(card_holds(room.data, host.data, host.size));
        }
    }
    ckpt_run_close(member.run);
    ckpt_store_close(member.store);
    if (doubles()->struck())
        trial->struck = true;
    expect_true(doubles()->counts().communicators.live == 0);
    if (member.comm.nccl)
        ncclCommAbort(member.comm.nccl);
    doubles()->repair();
    expect_cuda(cudaDeviceSynchronize());
}

static void expect_whole_store(void)
{
    ckpt_store *store = fixture_store(trial->gathering.folder);
    if (trial->saved || *fixture_steps(store, "run")) {
        expect_ok(fixture_compare(store, "run@1", &whole, 1));
        expect_ok(verify(NULL, store, NULL));
    }
    ckpt_store_close(store);
    scratch_remove(scratch_path(trial->gathering.folder));
}

/* Fails every `stride`th call of the victim in turn. */
static void sweep(enum transport by, uint32_t victim, const char *calls, unsigned stride)
{
    unsigned failures = 0;
    int64_t timeout_ms = 100;
    for (unsigned skip = 0;;) {
        *trial = (struct trial){in_a_new_store(by), victim, .fault = {calls, .skip = skip}};
        trial->gathering.timeout_ms = timeout_ms;
        ranks_as_processes(2, meet_a_fault, NULL);
        expect_whole_store();
        if (!trial->struck && !trial->failed)
            break;
        cr_assert(trial->struck || timeout_ms < 10000, "it fails without a fault");
        timeout_ms = trial->struck ? 100 : 4 * timeout_ms;
        skip += trial->struck ? stride : 0;
        failures += trial->struck && trial->failed;
    }
    cr_assert_geq(failures, 5);
}

Test(gathers, any_nccl_call_of_the_writer_may_fail)
{
    sweep(BY_CREATED_NCCL, 0, "nccl", 1);
}

Test(gathers, any_call_of_another_rank_may_fail)
{
    sweep(BY_CREATED_NCCL, 1, NULL, 1);
}

Test(gathers, calls_may_fail_where_nccl_is_the_only_communicator)
{
    sweep(BY_NCCL_ALONE, 1, NULL, 11);
}
