/* Gathers and scatters between real processes, on host memory. */
#include "tests/support/ranks.h"

#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    WORLD = 3,
    WINDOW = 4 << 20
};

struct setting {
    uint64_t writers;
    unsigned blind; /* a bit for each rank that has a folder of its own */
    ckpt_store_options store;
};

static struct setting given;
static ckpt_piece whole;

static ckpt_run *open_run(const ckpt_comm *comm)
{
    bool blind = given.blind >> comm->rank & 1;
    ckpt_store *store = fixture_store_with(blind ? "elsewhere" : "store", given.store);
    ckpt_run *run = fixture_run_with(store, "run",
                                     (ckpt_run_options){.flags = CKPT_RUN_GATHER,
                                                        .comm = comm,
                                                        .writers = given.writers,
                                                        .window_bytes = WINDOW});
    ckpt_store_close(store);
    return run;
}

static void expect_stored(const char *steps)
{
    ckpt_store *store = fixture_store("store");
    cr_assert_str_eq(fixture_steps(store, "run"), steps);
    expect_ok(fixture_compare(store, "run", &whole, 1));
    ckpt_op *op;
    expect_ok(ckpt_store_verify(&op, store, NULL));
    expect_ok(fixture_finish(op));
    ckpt_store_close(store);
    cr_assert_neq(access(scratch_path("elsewhere"), F_OK), 0);
}

static ckpt_piece emptied(ckpt_piece piece)
{
    piece.data = fixture_alloc(piece.size);
    return piece;
}

static bool same_bytes(ckpt_piece a, ckpt_piece b)
{
    return memcmp(a.data, b.data, a.size) == 0;
}

/* Shards, a replica, a buffer that differs by rank, an empty tensor, and a cursor for each rank
 * whose size changes with the step. */
static size_t make_state(ckpt_piece *state, const ckpt_comm *comm, int64_t step)
{
    state[0] = ranks_shard(comm, whole);
    state[1] = fixture_tensor("replica", MIB + 5, (uint64_t)step);
    state[2] = fixture_tensor("buffer", 100, comm->rank);
    state[2].flags = CKPT_PIECE_LOWEST_RANK;
    state[3] = fixture_tensor("empty", 0, 0);
    state[4] = fixture_tensor("cursor", (size_t)step * 10 + comm->rank, comm->rank);
    state[4].kind = CKPT_BLOB;
    state[4].flags = CKPT_PIECE_PER_RANK;
    state[4].rank = comm->rank;
    return 5;
}

static void save_and_resume(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_piece state[5], loaded[5];
    ckpt_run *run = open_run(comm);
    size_t count = make_state(state, comm, 1);
    expect_ok(ckpt_run_save(run, 1, state, count, NULL));
    make_state(state, comm, 2);
    expect_ok(fixture_submit(NULL, run, 2, state, count));
    expect_ok(ckpt_run_close(run));

    for (size_t i = 0; i < count; i++)
        loaded[i] = emptied(state[i]);
    ckpt_resume_options options = {
        .struct_size = sizeof options, .pieces = loaded, .piece_count = count};
    ckpt_checkpoint *resumed;
    run = open_run(comm);
    faults_reset();
    expect_ok(ckpt_run_resume(&resumed, run, &options));
    expect_true(ckpt_checkpoint_info(resumed)->step == 2);
    expect_true(ckpt_checkpoint_info(resumed)->world_size == comm->world_size);
    expect_true(ckpt_checkpoint_count(resumed) == 4 + comm->world_size);
    state[2] = fixture_tensor("buffer", 100, 0);
    for (size_t i = 0; i < count; i++)
        expect_true(same_bytes(loaded[i], state[i]));

    ckpt_role role = CKPT_ROLE_INIT;
    expect_ok(ckpt_run_role(&role, run));
    expect_true(role.is_blind == (given.blind >> comm->rank & 1));
    expect_true(role.blind_ranks == (uint32_t)__builtin_popcount(given.blind));
    expect_true(role.writers == max_u64(given.writers, 1));
    expect_true(role.writes == (faults_count(FAULT_GET, "/pack-") > 0));
    /* What every rank wants is still read once. */
    expect_true(faults_bytes(FAULT_GET, "/pack-") < whole.size + MIB + MIB / 2);
    if (role.is_blind)
        expect_error(ckpt_checkpoint_load(resumed, loaded, 1), CKPT_EINVAL, "only by a scatter");
    else
        expect_ok(ckpt_checkpoint_load(resumed, loaded, 1));
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_close(run));
}

Test(gather, a_whole_state_returns_whichever_ranks_write_and_see_the_store)
{
    const struct setting settings[] = {
        {0}, {.writers = 3}, {.blind = 6}, {.writers = 2, .blind = 2}};
    whole = fixture_tensor("w", 9 * MIB + 7, 1);
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        given = settings[i];
        ranks_as_processes(WORLD, save_and_resume, NULL);
        expect_stored("1 2");
        scratch_remove(scratch_path("store"));
    }
}

static int make_bytes(void *arg, uint64_t offset, void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)((*(int64_t *)arg + offset + i) >> 20);
    return CKPT_OK;
}

static long peak_kib(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static void save_more_than_fits(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    const int64_t shape[] = {200 * (int64_t)MIB};
    int64_t first = shape[0] * comm->rank / WORLD;
    ckpt_piece shard = {.struct_size = sizeof shard,
                        .flags = CKPT_PIECE_FLAT,
                        .name = "w",
                        .dtype = CKPT_U8,
                        .ndim = 1,
                        .shape = shape,
                        .first = first,
                        .count = shape[0] * (comm->rank + 1) / WORLD - first,
                        .stream = make_bytes,
                        .stream_arg = &first};
    ckpt_run *run = open_run(comm);
    long before = peak_kib();
    expect_ok(fixture_submit(NULL, run, 1, &shard, 1));
    expect_ok(ckpt_run_close(run));
    expect_true(peak_kib() - before < shape[0] / 2 / 1024);
}

Test(gather, a_tensor_many_times_the_window_and_the_budget_is_saved_within_them)
{
    given.store.staging_bytes = 16 * MIB;
    ranks_as_processes(WORLD, save_more_than_fits, NULL);
    uint8_t bytes[2];
    ckpt_store *store = fixture_store("store");
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    for (int64_t mib = 1; mib < 200; mib += 11) {
        ckpt_piece edge = {.struct_size = sizeof edge,
                           .flags = CKPT_PIECE_FLAT,
                           .name = "w",
                           .first = mib * (int64_t)MIB - 1,
                           .count = 2,
                           .data = bytes};
        expect_ok(ckpt_checkpoint_load(checkpoint, &edge, 1));
        cr_assert(bytes[0] == mib - 1 && bytes[1] == mib);
    }
    ckpt_checkpoint_close(checkpoint);
    ckpt_store_close(store);
}

static void submit_pieces_that_do_not_fit(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm);
    ckpt_piece shard = ranks_shard(comm, whole), odd = shard;
    expect_error(fixture_submit(NULL, run, 1, &shard, comm->rank != 1), CKPT_EINVAL, "leave a gap");
    odd.first -= comm->rank == 2;
    expect_error(fixture_submit(NULL, run, 1, &odd, 1), CKPT_EINVAL, "ranks 1 and 2 overlap");
    odd = shard;
    odd.dtype = comm->rank == 2 ? CKPT_I8 : CKPT_U8;
    expect_error(fixture_submit(NULL, run, 1, &odd, 1), CKPT_EINVAL, "but I8");
    odd = fixture_tensor("replica", 5 * MIB, 1);
    ((uint8_t *)odd.data)[odd.size - 1] += comm->rank == 2;
    expect_error(fixture_submit(NULL, run, 1, &odd, 1), CKPT_EINVAL,
                 "ranks 0 and 2 hold different");
    expect_error(fixture_submit(NULL, run, comm->rank, &shard, 1), CKPT_EINVAL,
                 "disagree on the step");
    expect_true(faults_count(FAULT_PUT, "saves/") == 0);
    expect_ok(ckpt_run_save(run, 2, &shard, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(gather, pieces_that_do_not_make_one_checkpoint_fail_on_every_rank_before_any_write)
{
    whole = fixture_tensor("w", 3 * MIB, 1);
    ranks_as_processes(WORLD, submit_pieces_that_do_not_fit, NULL);
    expect_stored("2");
}

static int fail_at_the_end(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const ckpt_piece *shard = arg;
    memcpy(bytes, (uint8_t *)shard->data + offset, size);
    return offset + size < shard->size ? CKPT_OK : ckpt_error_set(CKPT_EIO, "the source broke");
}

static void meet_failures(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm);
    ckpt_piece shard = ranks_shard(comm, whole), failing = shard;
    if (comm->rank == 1) {
        failing.data = NULL;
        failing.stream = fail_at_the_end;
        failing.stream_arg = &shard;
    }
    expect_error(fixture_submit(NULL, run, 1, &failing, 1), CKPT_EIO,
                 "rank 1: tensor \"w\": the source broke");
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));

    if (comm->rank == 2)
        faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_ENOSPACE});
    expect_ok(fixture_submit(NULL, run, 2, &shard, 1));
    expect_error(ckpt_run_wait(run, CKPT_FOREVER), CKPT_ENOSPACE, "rank 2: ");
    faults_reset();
    expect_ok(fixture_submit(NULL, run, 3, &shard, 1));
    ckpt_checkpoint *resumed;
    ckpt_resume_options options = {sizeof options, .mode = comm->rank == 2 ? 99 : 0};
    expect_error(ckpt_run_resume(&resumed, run, &options), CKPT_EINVAL, "rank 2: unknown resume");
    expect_ok(ckpt_run_close(run));
}

Test(gather, the_failure_of_a_sender_or_a_writer_reaches_every_rank_and_commits_nothing)
{
    given = (struct setting){.writers = 2, .blind = 2};
    whole = fixture_tensor("w", 12 * MIB, 1);
    ranks_as_processes(WORLD, meet_failures, NULL);
    expect_stored("3");
}

static void wait_blindly(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm);
    ckpt_piece shard = ranks_shard(comm, whole);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .hang = true});
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, &shard, 1));
    if (comm->rank == 2)
        expect_error(ckpt_op_wait(op, CKPT_FOREVER), CKPT_EUNKNOWN, "ckpt_run_wait");
    expect_error(ckpt_run_wait(run, comm->rank == 0 ? 30 : CKPT_FOREVER), CKPT_EPENDING, "");
    faults_release();
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    ckpt_progress progress = fixture_progress(op);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, NULL));
    expect_true(strcmp(progress.id, ckpt_checkpoint_info(checkpoint)->id) == 0);
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_run_close(run));
}

Test(gather, a_blind_rank_learns_the_outcome_from_a_collective_wait)
{
    given.blind = 4;
    whole = fixture_tensor("w", MIB, 1);
    ranks_as_processes(WORLD, wait_blindly, NULL);
    expect_stored("1");
}

static void only_read(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm);
    ckpt_role role = CKPT_ROLE_INIT;
    expect_ok(ckpt_run_role(&role, run));
    expect_true(role.blind_ranks == 1 && role.is_blind == (comm->rank == 1));
    ckpt_list *list = NULL;
    expect_error(ckpt_run_list(&list, run, 0), role.is_blind ? CKPT_EINVAL : CKPT_OK,
                 role.is_blind ? "cannot see the store" : "");
    ckpt_list_free(list);
    ckpt_piece shard = ranks_shard(comm, whole), loaded = emptied(shard);
    ckpt_resume_options options = {sizeof options, .pieces = &loaded, .piece_count = 1};
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(&resumed, run, &options));
    expect_true(same_bytes(loaded, shard));
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_close(run));
}

Test(gather, a_read_only_run_knows_a_rank_with_another_store_as_blind)
{
    const char *folders[] = {"elsewhere", "store"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        whole = fixture_tensor("w", KIB, i);
        ckpt_store *store = fixture_store(folders[i]);
        ckpt_run *run = fixture_run(store, "run");
        expect_ok(ckpt_run_save(run, 1, &whole, 1, NULL));
        expect_ok(ckpt_run_close(run));
        ckpt_store_close(store);
    }
    given = (struct setting){.blind = 2, .store.flags = CKPT_STORE_READ_ONLY};
    ranks_as_processes(WORLD, only_read, NULL);
}

static int die(void *arg, uint64_t offset, void *bytes, size_t size)
{
    (void)arg, (void)bytes, (void)size;
    return offset > 0 ? raise(SIGKILL) : CKPT_OK;
}

static void lose_a_rank(const ckpt_comm *comm, void *arg)
{
    ckpt_run *run = open_run(comm);
    ckpt_piece shard = ranks_shard(comm, whole);
    expect_ok(ckpt_run_save(run, 1, &shard, 1, NULL));
    if (comm->rank == *(uint32_t *)arg) {
        shard.data = NULL;
        shard.stream = die;
    }
    expect_error(fixture_submit(NULL, run, 2, &shard, 1), CKPT_ETIMEDOUT, "is gone");
    expect_error(fixture_submit(NULL, run, 3, &shard, 1), CKPT_ETIMEDOUT, "is gone");
    expect_ok(ckpt_run_close(run));
}

Test(gather, a_peer_that_dies_midway_fails_the_save_on_every_survivor)
{
    given.blind = 6;
    whole = fixture_tensor("w", 12 * MIB, 1);
    for (uint32_t rank = 0; rank < 2; rank++) {
        cr_assert_eq(ranks_as_processes(2, lose_a_rank, &rank), 1);
        expect_stored("1");
        scratch_remove(scratch_path("store"));
    }
}

static void resume_past_damage(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm);
    ckpt_piece shard = ranks_shard(comm, whole), loaded = emptied(shard);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, "2"));
    ckpt_piece absent = loaded;
    absent.name = comm->rank == 2 ? "absent" : absent.name;
    expect_error(ckpt_checkpoint_scatter(checkpoint, &absent, 1), CKPT_ENOTFOUND, "rank 2: ");
    expect_error(ckpt_checkpoint_scatter(checkpoint, &loaded, 1), CKPT_ECORRUPT, "tensor \"w\"");
    ckpt_checkpoint_close(checkpoint);
    ckpt_resume_options options = {
        .struct_size = sizeof options, .pieces = &loaded, .piece_count = 1};
    expect_ok(ckpt_run_resume(&checkpoint, run, &options));
    expect_true(ckpt_checkpoint_info(checkpoint)->step == 1 && same_bytes(loaded, shard));
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_run_close(run));
}

Test(gather, damage_fails_a_scatter_on_every_rank_and_a_resume_falls_back)
{
    given.blind = 6;
    whole = fixture_tensor("w", 6 * MIB, 1);
    ckpt_piece newer = fixture_tensor("w", 6 * MIB, 2);
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    expect_ok(ckpt_run_save(run, 1, &whole, 1, NULL));
    const char *first = fixture_objects("store", "/pack-").paths[0];
    expect_ok(ckpt_run_save(run, 2, &newer, 1, NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    struct fixture_files packs = fixture_objects("store", "/pack-");
    fixture_flip(packs.paths[strcmp(packs.paths[0], first) == 0], 5 * (int64_t)MIB);
    ranks_as_processes(WORLD, resume_past_damage, NULL);
}

static void open_with_bad_options(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_store *store = fixture_store("store");
    ckpt_comm mute = *comm;
    mute.exchange = NULL;
    const struct {
        ckpt_run_options options;
        const char *words;
    } cases[] = {
        {{.flags = CKPT_RUN_GATHER, .comm = &mute}, "an exchange function or NCCL"},
        {{.flags = CKPT_RUN_GATHER, .comm = comm, .window_bytes = MIB}, "at least 4 MiB"},
        {{.flags = CKPT_RUN_GATHER, .comm = comm, .writers = comm->rank}, "not those of rank 0"},
        {{.flags = comm->rank ? CKPT_RUN_GATHER : 0, .comm = comm}, "not those of rank 0"},
        {{.comm = comm, .writers = 1}, "for a run that gathers"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ckpt_run_options options = cases[i].options;
        options.struct_size = sizeof options;
        ckpt_run *run;
        expect_error(ckpt_run_open(&run, store, "run", &options), CKPT_EINVAL, cases[i].words);
    }
    ckpt_store_close(store);
}

Test(gather, options_that_cannot_work_are_refused_on_every_rank)
{
    ranks_as_processes(2, open_with_bad_options, NULL);
}
