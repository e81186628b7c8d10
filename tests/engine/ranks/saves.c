/* Saves by many ranks: who writes what, and what the ranks must agree on. */
#include "engine/store/store.h"
#include "tests/support/ranks.h"

#include <stdatomic.h>
#include <unistd.h>

static void expect_loads(const char *address, const ckpt_piece *pieces, size_t count)
{
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, address, pieces, count));
    ckpt_store_close(store);
}

static void expect_steps(const char *steps)
{
    ckpt_store *store = fixture_store("store");
    cr_assert_str_eq(fixture_steps(store, "run"), steps);
    ckpt_store_close(store);
}

static void save_shards(const ckpt_comm *comm, void *arg)
{
    const ckpt_piece *whole = arg;
    ckpt_piece shards[] = {ranks_shard(comm, whole[0]), ranks_shard(comm, whole[1])};
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, shards, 2));
    ckpt_progress done = fixture_progress(op);
    expect_true(done.total_bytes == shards[0].size + shards[1].size);
    expect_loads(scratch_format("run@%s", done.id), whole, 2);
    expect_ok(ckpt_run_close(run));
}

static void resume_shards(const ckpt_comm *comm, void *arg)
{
    const ckpt_piece *whole = arg;
    ckpt_piece saved = ranks_shard(comm, *whole), wanted = saved;
    wanted.data = fixture_alloc(wanted.size);
    ckpt_run *run = ranks_run(comm, 0);
    faults_reset();
    ckpt_checkpoint *resumed;
    ckpt_resume_options options = {.struct_size = sizeof options,
                                   .pieces = &wanted,
                                   .piece_count = 1,
                                   .flags = CKPT_RESUME_ALLOW_UNUSED};
    expect_ok(ckpt_run_resume(&resumed, run, &options));
    expect_true(ckpt_checkpoint_info(resumed)->world_size == 4);
    expect_true(memcmp(wanted.data, saved.data, saved.size) == 0);
    expect_true(faults_bytes(FAULT_GET, "/pack-") <= saved.size + 2 * MIB);
    expect_true(faults_count(FAULT_GET, "/part-") <= (comm->world_size == 1 ? 4 : 2));
    expect_true(comm->rank == 0 || faults_count(FAULT_ANY, "log/") == 0);
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_close(run));
}

Test(ranks, four_processes_save_and_any_number_load_only_their_share)
{
    ckpt_piece whole[] = {fixture_tensor("w", 12 * MIB + 4, 1),
                          fixture_tensor("fewer rows than ranks", 2, 2)};
    cr_assert_eq(ranks_as_processes(4, save_shards, whole), 0);
    for (uint32_t world_size = 1; world_size <= 5; world_size++)
        cr_assert_eq(ranks_as_processes(world_size, resume_shards, whole), 0);
}

enum {
    REPLICAS = 600 /* more than one exchange holds */
};

static void save_replicas(const ckpt_comm *comm, void *arg)
{
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, arg, REPLICAS));
    expect_ok(fixture_finish(op));
    expect_ok(ckpt_run_close(run));
}

Test(ranks, replicas_are_written_once_and_spread_evenly)
{
    ckpt_piece *pieces = fixture_alloc(REPLICAS * sizeof *pieces);
    uint64_t total = 0;
    for (size_t i = 0; i < REPLICAS; total += pieces[i++].size)
        pieces[i] = fixture_tensor(scratch_format("t%zu", i), i ? 8 * KIB : 8 * MIB, 1000 * i);
    ranks_as_threads(4, save_replicas, pieces);
    cr_assert_lt(fixture_objects("store", "/pack-").bytes, total + total / 100);
    for (int rank = 0; rank < 4; rank++)
        cr_assert_lt(fixture_objects("store", scratch_format("/pack-%d-", rank)).bytes,
                     total * 28 / 100);
    expect_loads("run", pieces, REPLICAS);
}

static void save_what_differs(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece w = fixture_tensor("w", 3 * MIB, 1);
    ((uint8_t *)w.data)[2 * MIB] ^= comm->rank == 2;
    expect_error(ckpt_run_save(run, 1, &w, 1, NULL), CKPT_EINVAL,
                 "different values under the name \"w\"");
    expect_ok(fixture_submit(NULL, run, 1, &w, 1));
    expect_error(ckpt_run_wait(run, CKPT_FOREVER), CKPT_EINVAL, "different values");

    w = fixture_tensor("w", comm->rank == 1 ? 11 : 10, 1);
    expect_error(ckpt_run_save(run, 1, &w, 1, NULL), CKPT_EINVAL, "U8 [11] on rank 1");
    w = ranks_shard(comm, fixture_tensor("w", 30, 1));
    expect_error(ckpt_run_save(run, 1, &w, comm->rank != 1, NULL), CKPT_EINVAL,
                 "20 of the 30 bytes");
    w.first -= comm->rank == 2;
    expect_error(ckpt_run_save(run, 1, &w, 1, NULL), CKPT_EINVAL, "ranks 1 and 2 overlap");
    expect_error(ckpt_run_save(run, 1 + (comm->rank == 2), NULL, 0, NULL), CKPT_EINVAL,
                 "rank 0 has 1, and rank 2 has 2");

    ckpt_piece twice[] = {w, w};
    expect_error(ckpt_run_save(run, 1, twice, 1 + (comm->rank == 1), NULL), CKPT_EINVAL,
                 "rank 1: tensor \"w\" was added twice");
    w.dtype = comm->rank == 2 ? CKPT_DTYPE_NONE : w.dtype;
    expect_error(ckpt_run_save(run, 1, &w, 1, NULL), CKPT_EINVAL,
                 "rank 2: tensor \"w\": unknown dtype");
    ckpt_save_options options = {.struct_size = sizeof options, .metadata = comm->rank ? "1" : "{"};
    expect_error(ckpt_run_save(run, 1, NULL, 0, &options), CKPT_EINVAL, "rank 0: the metadata");
    expect_ok(ckpt_run_save(run, 2, NULL, 0, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(ranks, any_disagreement_fails_on_every_rank_and_the_job_goes_on)
{
    ranks_as_threads(3, save_what_differs, NULL);
    expect_steps("2");
    cr_assert_eq(fixture_objects("store", "/pack-").count, 0);
}

struct flaky_comm {
    const ckpt_comm *real;
    bool fails;
};

static int flaky_all_gather(void *arg, const void *send, void *receive, size_t size)
{
    const struct flaky_comm *comm = arg;
    return comm->fails ? ckpt_error_set(CKPT_EIO, "the link is down")
                       : comm->real->all_gather(comm->real->arg, send, receive, size);
}

static void save_across_an_outage(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    struct flaky_comm link = {comm, false};
    ckpt_comm flaky = *comm;
    flaky.all_gather = flaky_all_gather;
    flaky.arg = &link;
    ckpt_run *run = ranks_run(&flaky, 0);
    link.fails = true;
    expect_error(ckpt_run_save(run, 1, NULL, 0, NULL), CKPT_EIO, "the link is down");
    link.fails = false;
    expect_error(ckpt_run_save(run, 2, NULL, 0, NULL), CKPT_EIO, "open the run again");
    expect_ok(ckpt_run_close(run));
    run = ranks_run(&flaky, 0);
    expect_ok(ckpt_run_save(run, 3, NULL, 0, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(ranks, a_communicator_that_has_failed_is_not_trusted_until_the_run_is_opened_again)
{
    ranks_as_threads(2, save_across_an_outage, NULL);
    expect_steps("3");
}

static ckpt_piece own_entry(const char *name, uint32_t flags, uint32_t rank, size_t size)
{
    ckpt_piece piece = fixture_tensor(name, size, 1 + rank);
    piece.flags = flags;
    piece.rank = rank;
    return piece;
}

static void save_own_entries(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    uint32_t rank = comm->rank;
    ckpt_piece pieces[] = {
        own_entry("rng", CKPT_PIECE_PER_RANK, rank, 10 + rank),
        own_entry("statistics", CKPT_PIECE_LOWEST_RANK, rank, 2 * MIB),
        own_entry(scratch_format("stage%u", rank), 0, rank, 50),
        own_entry("late statistics", CKPT_PIECE_LOWEST_RANK, rank, 60),
    };
    ckpt_run *run = ranks_run(comm, 0);
    expect_ok(ckpt_run_save(run, 1, pieces, rank == 0 ? 3 : 4, NULL));
    expect_ok(ckpt_run_save(run, 2, pieces, rank <= 1 ? 3 : 4, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(ranks, entries_may_be_per_rank_from_the_lowest_rank_or_on_some_ranks_only)
{
    ranks_as_threads(3, save_own_entries, NULL);
    ckpt_piece wanted[] = {
        own_entry("late statistics", 0, 1, 60),
        own_entry("statistics", 0, 0, 2 * MIB),
        own_entry("rng", CKPT_PIECE_PER_RANK, 0, 10),
        own_entry("rng", CKPT_PIECE_PER_RANK, 2, 12),
        own_entry("stage0", 0, 0, 50),
        own_entry("stage2", 0, 2, 50),
    };
    expect_loads("run@1", wanted, COUNT_OF(wanted));
    wanted[0] = own_entry("late statistics", 0, 2, 60);
    expect_loads("run@2", wanted, COUNT_OF(wanted));
    ckpt_store *store = fixture_store("store");
    wanted[2].rank = 3;
    expect_error(fixture_compare(store, "run", &wanted[2], 1), CKPT_ENOTFOUND, "\"rng\" of rank 3");
    ckpt_store_close(store);
}

static void open_differently(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    bool odd = comm->rank == 1;
    ckpt_run_options options = {.struct_size = sizeof options, .comm = comm};
    ckpt_run *run;
    ckpt_store *store = fixture_store(odd ? "local" : "store");
    expect_error(ckpt_run_open(&run, store, "run", &options), CKPT_EINVAL,
                 "local is not the store that rank 0 sees");
    ckpt_store_close(store);

    store =
        fixture_store_with("store", (ckpt_store_options){.flags = odd ? CKPT_STORE_READ_ONLY : 0});
    expect_error(ckpt_run_open(&run, store, odd ? "other" : "run", &options), CKPT_EINVAL,
                 "rank 1: it opened the run \"other\"");
    expect_error(ckpt_run_open(&run, store, odd ? "a@b" : "run", &options), CKPT_EINVAL,
                 "rank 1: ");
    expect_ok(ckpt_run_open(&run, store, "run", &options));
    expect_error(ckpt_run_agree(run, odd ? ckpt_error_set(CKPT_EIO, "mine") : CKPT_OK), CKPT_EIO,
                 "rank 1: mine");
    expect_error(ckpt_run_save(run, 1, NULL, 0, NULL), CKPT_EACCESS, "read-only");
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(ranks, opening_checks_that_all_ranks_see_one_store_and_one_run)
{
    ranks_as_threads(3, open_differently, NULL);
    cr_assert_eq(fixture_objects("local", "").count, 0);
    expect_steps("");
}

static atomic_int hellos_to_delete;

static int delete_hello(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op == FAULT_PUT && event->after && strstr(event->key, ".hello") &&
        hellos_to_delete-- > 0)
        unlink(scratch_format("%s/%s", scratch_path("store"), event->key));
    return CKPT_OK;
}

static void open_beside_a_cleanup(const ckpt_comm *comm, void *flags)
{
    ckpt_run_options options = {sizeof options, .flags = *(uint32_t *)flags, .comm = comm};
    ckpt_store *store = fixture_store("store");
    ckpt_run *run;
    expect_error(ckpt_run_open(&run, store, "run", &options), CKPT_ECONFLICT,
                 "deleted 10 times: a cleanup does that if its clock is an hour ahead");
    expect_ok(ckpt_run_open(&run, store, "run", &options));
    ckpt_role role = CKPT_ROLE_INIT;
    expect_ok(ckpt_run_role(&role, run));
    expect_true(role.blind_ranks == 0);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(ranks, a_hello_that_a_cleanup_deletes_is_sent_again_and_never_blamed_on_a_rank)
{
    faults_set_hook(delete_hello, NULL);
    for (uint32_t flags = 0; flags <= CKPT_RUN_GATHER; flags += CKPT_RUN_GATHER) {
        hellos_to_delete = 10 + 2;
        ranks_as_threads(2, open_beside_a_cleanup, &flags);
        cr_assert_eq(fixture_objects("store", "signals/").count, 0);
    }
}

static void save_often(const ckpt_comm *comm, void *arg)
{
    ckpt_piece shard = ranks_shard(comm, *(ckpt_piece *)arg);
    ckpt_run *run = ranks_run(comm, 0);
    for (int64_t step = 1; step <= 5; step++)
        expect_ok(fixture_submit(NULL, run, step, &shard, 1));
    expect_ok(ckpt_run_save(run, 5, &shard, 1, NULL));
    expect_ok(ckpt_run_close(run));
    expect_true((faults_count(FAULT_ANY, "log/") > 0) == (comm->rank == 0));
    expect_true(faults_bytes(FAULT_PUT, "/pack-") < shard.size + 8 * KIB);
}

Test(ranks, only_rank_0_deals_with_the_log_and_signals_do_not_pile_up)
{
    ckpt_piece w = fixture_tensor("w", 6 * MIB, 1);
    cr_assert_eq(ranks_as_processes(3, save_often, &w), 0);
    expect_steps("1 2 3 4 5");
    cr_assert_leq(fixture_objects("store", "signals/").count, 3);
    expect_loads("run", &w, 1);
}

static void request_on_one_rank(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = ranks_run(comm, 0);
    unsigned due;
    if (comm->rank == 1)
        ckpt_run_request_save(run);
    expect_ok(ckpt_run_due(&due, run, 1));
    expect_true(due);
    expect_ok(ckpt_run_save(run, 1, NULL, 0, NULL));
    expect_ok(ckpt_run_due(&due, run, 2));
    expect_true(!due);
    if (comm->rank == 0)
        expect_error(ckpt_run_due(&due, run, 3), CKPT_ETIMEDOUT,
                     "could not reach each other: rank 1");
    expect_ok(ckpt_run_close(run));
}

Test(ranks, a_request_on_one_rank_makes_a_save_due_on_all)
{
    ranks_as_threads(2, request_on_one_rank, NULL);
}

static int open_without_collectives(ckpt_run **run, const ckpt_comm *comm, const char *name,
                                    const char *job)
{
    ckpt_comm mute = *comm;
    mute.all_gather = NULL;
    ckpt_run_options options = {.struct_size = sizeof options, .comm = &mute, .job = job};
    ckpt_store *store = fixture_store("store");
    int rc = ckpt_run_open(run, store, name, &options);
    ckpt_store_close(store);
    return rc;
}

static void save_without_collectives(const ckpt_comm *comm, void *arg)
{
    ckpt_piece shard = ranks_shard(comm, *(ckpt_piece *)arg);
    ckpt_run *run;
    expect_error(open_without_collectives(&run, comm, "run", NULL), CKPT_EINVAL, "`job`");
    expect_ok(open_without_collectives(&run, comm, "run", "job 1"));
    expect_ok(ckpt_run_save(run, 1, &shard, 1, NULL));
    expect_error(ckpt_run_save(run, 2 + (comm->rank == 1), &shard, 1, NULL), CKPT_EINVAL,
                 "rank 1 saved step 3");
    for (uint32_t culprit = 0; culprit < 2; culprit++) {
        ckpt_piece bad = shard;
        bad.dtype = comm->rank == culprit ? CKPT_DTYPE_NONE : bad.dtype;
        expect_error(ckpt_run_save(run, 4, &bad, 1, NULL), CKPT_EINVAL, "unknown dtype");
        expect_error(ckpt_run_save(run, comm->rank == culprit ? -1 : 4, &shard, 1, NULL),
                     CKPT_EINVAL, "negative");
    }
    expect_ok(fixture_submit(NULL, run, 5, &shard, 1));
    expect_ok(ckpt_run_close(run));
}

Test(ranks, without_collectives_they_stay_in_step_through_one_ranks_mistakes)
{
    ckpt_piece w = fixture_tensor("w", MIB, 1);
    ranks_as_threads(3, save_without_collectives, &w);
    expect_steps("1 5");
    expect_loads("run@5", &w, 1);
}

static void reuse_job_text(const ckpt_comm *comm, void *arg)
{
    const ckpt_piece *whole = arg;
    const char *names[] = {"run", "average"};
    ckpt_run *run;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        ckpt_piece shard = ranks_shard(comm, whole[i]);
        expect_ok(open_without_collectives(&run, comm, names[i], "job 1"));
        expect_ok(ckpt_run_save(run, 1, &shard, 1, NULL));
        expect_ok(ckpt_run_close(run));
    }
    expect_error(open_without_collectives(&run, comm, "run", "job 1"), CKPT_EEXISTS,
                 "`job` text before");
    expect_ok(open_without_collectives(&run, comm, "run", "job 2"));
    expect_ok(ckpt_run_close(run));
}

Test(ranks, a_job_text_that_is_used_again_overwrites_nothing)
{
    ckpt_piece whole[] = {fixture_tensor("w", 1000, 1), fixture_tensor("w", 1000, 2)};
    ranks_as_threads(2, reuse_job_text, whole);
    expect_loads("run", &whole[0], 1);
    expect_loads("average", &whole[1], 1);
}

static void count_threads(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_store *store = fixture_store("store"),
               *set = fixture_store_with("store", (ckpt_store_options){.threads = 5});
    unsigned cores = store->cores;
    ckpt_run_close(fixture_run_with(store, "run", (ckpt_run_options){.comm = comm}));
    ckpt_run_close(fixture_run_with(set, "run", (ckpt_run_options){.comm = comm}));
    expect_true(store->cores == (cores + 1) / 2 && store_threads(store) <= store->cores);
    expect_true(store_threads(set) == 5);
    ckpt_store_close(set);
    ckpt_store_close(store);
}

Test(rank_cores, two_on_a_host_each_take_half_of_its_cores_unless_they_are_told_a_number)
{
    ranks_as_threads(2, count_threads, NULL);
}
