/* A resume whose pieces do not fit what was saved. */
#include "tests/support/ranks.h"

static ckpt_piece sized(ckpt_kind kind, const char *name, size_t size, int fill)
{
    return (ckpt_piece){sizeof(ckpt_piece), .name = name, .kind = kind, .size = size,
                        .data = memset(fixture_alloc(size + 1), fill, size)};
}

static int resume(ckpt_run *run, const ckpt_piece *pieces, size_t count, uint32_t flags)
{
    ckpt_resume_options options = {sizeof options, .pieces = pieces, .piece_count = count,
                                   .flags = flags};
    ckpt_checkpoint *resumed;
    int rc = ckpt_run_resume(&resumed, run, &options);
    ckpt_checkpoint_close(resumed);
    return rc;
}

static uint8_t byte_of(ckpt_piece piece, size_t index)
{
    return ((uint8_t *)piece.data)[index];
}

static ckpt_run *open_run(void)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_store_close(store);
    return run;
}

Test(resume_fit, an_entry_of_another_size_is_refused)
{
    ckpt_run *run = open_run();
    for (ckpt_kind kind = CKPT_TENSOR; kind <= CKPT_FILE; kind++) {
        ckpt_piece saved = kind == CKPT_TENSOR ? fixture_tensor("a", 8, 1) : sized(kind, "a", 8, 1);
        ckpt_piece grown = sized(kind, "a", 16, 7), shrunk = sized(kind, "a", 4, 7);
        expect_ok(ckpt_run_save(run, kind, &saved, 1, NULL));
        expect_error(resume(run, &grown, 1, 0), CKPT_EINVAL,
                     "\"a\" with 8 bytes, not 16: CKPT_RESUME_ALLOW_SHORTER");
        expect_error(resume(run, &shrunk, 1, CKPT_RESUME_ALLOW_SHORTER), CKPT_EINVAL,
                     "8 bytes, not 4");
        ckpt_piece emptied = sized(kind, "a", 0, 7);
        if (kind != CKPT_TENSOR)
            expect_error(resume(run, &emptied, 1, 0), CKPT_EINVAL, "8 bytes, not 0");
        cr_assert(byte_of(grown, 0) == 7 && byte_of(shrunk, 0) == 7);

        expect_ok(resume(run, &grown, 1, CKPT_RESUME_ALLOW_SHORTER));
        cr_assert(memcmp(grown.data, saved.data, 8) == 0 && byte_of(grown, 8) == 7);
        shrunk.flags = CKPT_PIECE_FLAT;
        shrunk.count = 4;
        expect_ok(resume(run, &shrunk, 1, 0));
        cr_assert_arr_eq(shrunk.data, saved.data, 4);
    }
    expect_ok(ckpt_run_close(run));
}

static int restore_nothing(void *arg, ckpt_checkpoint *checkpoint)
{
    (void)arg, (void)checkpoint;
    return CKPT_OK;
}

Test(resume_fit, entries_without_a_place_are_refused_though_an_older_checkpoint_fits)
{
    ckpt_run *run = open_run();
    ckpt_piece saved[] = {sized(CKPT_BLOB, "a", 8, 1), sized(CKPT_BLOB, "chunkpoint/note", 8, 1),
                          fixture_tensor("ema", 8, 1), sized(CKPT_FILE, "a", 0, 1)};
    ckpt_piece into = sized(CKPT_BLOB, "a", 8, 7);
    expect_ok(ckpt_run_save(run, 1, saved, 2, NULL));
    expect_ok(resume(run, &into, 1, 0));
    expect_ok(ckpt_run_save(run, 2, saved, 4, NULL));
    into = sized(CKPT_BLOB, "a", 8, 7);
    expect_error(resume(run, &into, 1, CKPT_RESUME_ALLOW_SHORTER), CKPT_EINVAL,
                 "has tensor \"ema\", file \"a\", which no piece names: add pieces, or pass "
                 "CKPT_RESUME_ALLOW_UNUSED");
    expect_error(resume(run, &into, 1, 1U << 9), CKPT_EUNSUPPORTED, "");
    cr_assert_eq(byte_of(into, 0), 7);
    expect_ok(resume(run, &into, 1, CKPT_RESUME_ALLOW_UNUSED));
    cr_assert_eq(byte_of(into, 0), 1);

    /* A caller that loads for itself answers for what it leaves. */
    ckpt_checkpoint *resumed;
    ckpt_resume_options options = {sizeof options, .pieces = &into, .piece_count = 1,
                                   .restore = restore_nothing};
    expect_ok(ckpt_run_resume(&resumed, run, &options));
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_resume(&resumed, run, NULL));
    expect_ok(ckpt_checkpoint_load(resumed, &into, 1));
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_close(run));
}

Test(resume_fit, many_mismatches_are_counted_and_the_flag_still_shows)
{
    ckpt_run *run = open_run();
    ckpt_piece saved[100];
    for (size_t i = 0; i < COUNT_OF(saved); i++)
        saved[i] = sized(CKPT_BLOB, scratch_format("%0300zu", i), 1, 1);
    expect_ok(ckpt_run_save(run, 1, saved, COUNT_OF(saved), NULL));
    expect_error(resume(run, saved, 1, 0), CKPT_EINVAL, "and 97 more");
    expect_error(resume(run, saved, 1, 0), CKPT_EINVAL, "CKPT_RESUME_ALLOW_UNUSED");
    expect_ok(ckpt_run_close(run));
}

/* A rank's own cursor, and its stage of a pipeline. */
static void describe_rank(ckpt_piece pieces[2], uint32_t rank, int fill)
{
    pieces[0] = sized(CKPT_BLOB, "cursor", 8, fill);
    pieces[0].flags = CKPT_PIECE_PER_RANK;
    pieces[0].rank = rank;
    pieces[1] = sized(CKPT_BLOB, rank == 0 ? "first" : rank == 1 ? "second" : "third", 8, fill);
}

static void resume_on_ranks(const ckpt_comm *comm, void *gathers)
{
    bool last = comm->rank == 2;
    ckpt_store *store = fixture_store(gathers && last ? "elsewhere" : "store");
    ckpt_run *run = fixture_run_with(
        store, "run", (ckpt_run_options){.comm = comm, .flags = gathers ? CKPT_RUN_GATHER : 0});
    ckpt_piece pieces[2];
    describe_rank(pieces, comm->rank, 1);
    expect_ok(ckpt_run_save(run, 1, pieces, 2, NULL));

    describe_rank(pieces, comm->rank, 7);
    expect_error(resume(run, pieces, last ? 1 : 2, 0), CKPT_EINVAL, "has blob \"third\", which");
    expect_error(resume(run, pieces, last ? 0 : 2, last ? CKPT_RESUME_ALLOW_UNUSED : 0),
                 CKPT_EINVAL, "blob \"cursor\"");
    pieces[1].size -= last;
    expect_error(resume(run, pieces, 2, 0), CKPT_EINVAL, "\"third\" with 8 bytes, not 7");
    pieces[1].name = last ? "fourth" : pieces[1].name;
    expect_error(resume(run, pieces, 2, 0), CKPT_ENOTFOUND, "fourth");
    expect_true(byte_of(pieces[0], 0) == 7 && byte_of(pieces[1], 0) == 7);

    describe_rank(pieces, comm->rank, 7);
    expect_ok(resume(run, pieces, 2, 0));
    expect_true(byte_of(pieces[0], 0) == 1 && byte_of(pieces[1], 0) == 1);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(resume_fit, an_entry_has_a_place_if_any_rank_names_it)
{
    ranks_as_threads(3, resume_on_ranks, NULL);
}

Test(resume_fit, a_blind_rank_takes_part)
{
    ranks_as_threads(3, resume_on_ranks, "gathers");
}

static void resume_without_collectives(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_comm without_collectives = {sizeof without_collectives, .rank = comm->rank,
                                     .world_size = comm->world_size};
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run_with(store, "run",
                                     (ckpt_run_options){.comm = &without_collectives, .job = "j"});
    ckpt_piece pieces[2];
    describe_rank(pieces, comm->rank, 1);
    expect_ok(ckpt_run_save(run, 1, pieces, 2, NULL));
    expect_error(resume(run, pieces + 1, 1, 0), CKPT_EINVAL, "blob \"cursor\"");
    expect_ok(resume(run, pieces, 2, 0));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(resume_fit, a_rank_without_collectives_answers_for_its_own_entries)
{
    ranks_as_threads(2, resume_without_collectives, NULL);
}

Test(resume_fit, start_from_forks_only_while_the_run_is_empty)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *parent = fixture_run(store, "parent");
    ckpt_piece saved = fixture_tensor("a", 8, 1), own = fixture_tensor("a", 8, 2);
    expect_ok(ckpt_run_save(parent, 10, &saved, 1, NULL));
    ckpt_resume_options options = {sizeof options, .pieces = &own, .piece_count = 1,
                                   .start_from = "parent@10"};
    for (int64_t step = 10; step <= 11; step++) {
        ckpt_run *run = fixture_run(store, "fork");
        ckpt_checkpoint *resumed;
        expect_ok(ckpt_run_resume(&resumed, run, &options));
        cr_assert_eq(ckpt_checkpoint_info(resumed)->step, step);
        cr_assert_str_eq(ckpt_checkpoint_info(resumed)->run, step == 10 ? "parent" : "fork");
        cr_assert_arr_eq(own.data, saved.data, 8);
        expect_ok(ckpt_run_save(run, step + 1, &own, 1, NULL));
        ckpt_checkpoint_close(resumed);
        expect_ok(ckpt_run_close(run));
    }
    expect_ok(ckpt_run_close(parent));
    ckpt_store_close(store);
}
