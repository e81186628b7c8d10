/* Gathers beside the rest of the engine: upkeep, repeated steps, mirrors, and a communicator that
 * fails while every rank is alive. */
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

enum {
    WORLD = 3,
    BLIND_RANK = 1
};

static ckpt_piece whole;

static void set_up(void)
{
    whole = fixture_tensor("w", 2 * MIB + 7, 1);
}

TestSuite(gather_with_other_operations, .init = set_up);

static ckpt_run *open_run(const ckpt_comm *comm, const char *folder, ckpt_run_options options)
{
    ckpt_store *store = fixture_store(comm->rank == BLIND_RANK ? "elsewhere" : folder);
    options.flags |= CKPT_RUN_GATHER;
    options.comm = comm;
    options.writers = 2;
    options.window_bytes = options.window_bytes ? options.window_bytes : 4 * MIB;
    ckpt_run *run = fixture_run_with(store, "run", options);
    ckpt_store_close(store);
    return run;
}

static void save_two_steps(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm, "store", (ckpt_run_options){0});
    ckpt_piece state[] = {ranks_shard(comm, whole), fixture_tensor("cursor", 9, comm->rank)};
    state[1].flags = CKPT_PIECE_PER_RANK;
    ckpt_op *first, *again;
    expect_ok(fixture_submit(&first, run, 1, state, 2));
    expect_ok(fixture_submit(&again, run, 1, state, 2));
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    expect_true(strcmp(fixture_progress(first).id, fixture_progress(again).id) == 0);
    expect_ok(ckpt_run_save(run, 2, state, 2, NULL));
    expect_ok(ckpt_run_close(run));
}

static void expect_both_steps(const char *folder)
{
    ckpt_store *store = fixture_store(folder);
    ckpt_list *list;
    expect_text(fixture_steps(store, "run"), "1 2");
    expect_ok(fixture_compare(store, "run@2", &whole, 1));
    expect_ok(ckpt_store_resolve(&list, store, "run@2", 0));
    cr_assert_eq(ckpt_list_get(list, 0)->world_size, WORLD);
    ckpt_list_free(list);
    ckpt_store_close(store);
    expect_whole_and_clean(folder);
}

Test(gather_with_other_operations,
     checkpoints_with_fewer_parts_than_ranks_are_kept_up_like_any_others)
{
    ranks_as_processes(WORLD, save_two_steps, NULL);
    cr_assert_eq(fixture_objects("store", "/part-").count, 2 * (WORLD - 1));
    ckpt_store *store = fixture_store("store"), *copy = fixture_store("copy");
    ckpt_op *op;
    expect_ok(ckpt_store_sync(&op, store, copy, NULL, 0));
    expect_ok(fixture_finish(op));
    expect_both_steps("copy");

    ckpt_checkpoint *from, *to;
    ckpt_table *table;
    expect_ok(ckpt_checkpoint_open(&from, store, "run@1"));
    expect_ok(ckpt_checkpoint_open(&to, copy, "run@2"));
    expect_ok(ckpt_checkpoint_diff(&table, from, to));
    expect_text(table_text(table, "rank change"), "0|same; 1|same; 2|same; -|same");
    ckpt_table_free(table);
    expect_ok(ckpt_store_usage(&table, store));
    expect_text(table_text(table, "checkpoints dead_bytes"), "2|0; 2|0");
    ckpt_table_free(table);
    expect_ok(ckpt_checkpoint_export(&op, from, scratch_path("out.safetensors"), NULL));
    expect_ok(fixture_finish(op));
    ckpt_checkpoint_close(from);
    ckpt_checkpoint_close(to);

    ckpt_store_close(store);
    fixture_flip(fixture_objects("store", "/pack-").paths[0], 5);
    fixture_flip(record_path("store", 2), 20);
    store = fixture_store("store");
    expect_ok(repair(NULL, store, copy));
    ckpt_store_close(store);
    ckpt_store_close(copy);
    expect_both_steps("store");
}

static void save_then_resume_on_empty_disks(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run_options options = {.mirror = fixture_store(comm->rank == 2 ? "unseen" : "mirror")};
    ckpt_run *run = open_run(comm, "store", options);
    ckpt_piece shard = ranks_shard(comm, whole), loaded = shard;
    ckpt_op *op;
    expect_ok(fixture_submit(NULL, run, 1, &shard, 1));
    expect_ok(ckpt_run_await_mirror(&op, run));
    expect_ok(ckpt_run_agree(run, fixture_finish(op)));
    expect_ok(ckpt_run_close(run));

    run = open_run(comm, "empty", options);
    loaded.data = fixture_alloc(loaded.size);
    ckpt_checkpoint *resumed;
    ckpt_resume_options resume = {sizeof resume, CKPT_RESUME_MUST, .pieces = &loaded,
                                  .piece_count = 1};
    expect_ok(ckpt_run_resume(&resumed, run, &resume));
    expect_true(memcmp(loaded.data, shard.data, shard.size) == 0);
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(options.mirror);
}

Test(gather_with_other_operations, a_resume_from_the_mirror_is_read_by_the_ranks_that_see_it)
{
    ranks_as_processes(WORLD, save_then_resume_on_empty_disks, NULL);
    cr_assert_neq(access(scratch_path("unseen"), F_OK), 0);
}

/* Each rank asks for `count` ranges that differ from all others, and cover the second chunk. */
static int scatter_overlaps(ckpt_run *run, uint32_t rank, size_t count)
{
    ckpt_piece *ranges = fixture_alloc(count * sizeof *ranges);
    for (size_t i = 0; i < count; i++) {
        ranges[i] = whole;
        ranges[i].flags |= CKPT_PIECE_FLAT;
        ranges[i].first = (int64_t)(rank * count + i);
        ranges[i].count = 2 * MIB;
        ranges[i].data = fixture_alloc(ranges[i].size = 2 * MIB);
    }
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, NULL));
    int rc = ckpt_checkpoint_scatter(checkpoint, ranges, count);
    for (size_t i = 0; i < count && rc == CKPT_OK; i++)
        expect_true(memcmp(ranges[i].data, (uint8_t *)whole.data + ranges[i].first, 2 * MIB) == 0);
    ckpt_checkpoint_close(checkpoint);
    return rc;
}

static void overfill_the_window(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = open_run(comm, "store", (ckpt_run_options){0});
    ckpt_piece shard = ranks_shard(comm, whole);
    expect_ok(ckpt_run_save(run, 1, &shard, 1, NULL));
    expect_error(scatter_overlaps(run, comm->rank, 2), CKPT_ELIMIT, "a larger window_bytes");
    expect_ok(scatter_overlaps(run, comm->rank, 1));
    expect_ok(ckpt_run_close(run));

    run = open_run(comm, "store", (ckpt_run_options){.window_bytes = 6 * MIB});
    expect_ok(scatter_overlaps(run, comm->rank, 2));
    expect_ok(ckpt_run_close(run));
}

Test(gather_with_other_operations,
     every_rank_refuses_a_scatter_whose_overlaps_in_one_chunk_outgrow_the_window)
{
    cr_assert_eq(ranks_as_processes(WORLD, overfill_the_window, NULL), 0);
}

/* Each rank is a process, with its own copy of these. */
static ckpt_comm real;
static bool exchanges_fail;
static unsigned all_gathers;

static int count_all_gather(void *arg, const void *send, void *receive, size_t size)
{
    all_gathers++;
    return real.all_gather(arg, send, receive, size);
}

static int exchange_or_fail(void *arg, const ckpt_message *messages, size_t count)
{
    return exchanges_fail ? ckpt_error_set(CKPT_EIO, "the link is down")
                          : real.exchange(arg, messages, count);
}

/* Rank 1's scatter fails while rank 0 is still inside it, and a save's outcome is yet to be told.
 */
static void lose_the_link(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_comm flaky = real = *comm;
    flaky.all_gather = count_all_gather;
    flaky.exchange = exchange_or_fail;
    ckpt_run *run = open_run(&flaky, "store", (ckpt_run_options){0});
    ckpt_piece shard = ranks_shard(comm, whole);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_save(run, 1, &shard, 1, NULL));
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, NULL));
    expect_ok(fixture_submit(NULL, run, 2, &shard, 1));
    exchanges_fail = comm->rank == 1;
    int status = exchanges_fail ? CKPT_EIO : CKPT_ETIMEDOUT;
    const char *words = exchanges_fail ? "the link is down" : "rank 1 is gone";
    expect_error(ckpt_checkpoint_scatter(checkpoint, &shard, 1), status, words);
    ckpt_checkpoint_close(checkpoint);

    unsigned before = all_gathers, due;
    expect_error(ckpt_run_due(&due, run, 3), status, words);
    expect_error(ckpt_run_agree(run, CKPT_OK), status, words);
    expect_true(ckpt_run_close(run) == (comm->rank == BLIND_RANK ? CKPT_EUNKNOWN : CKPT_OK));
    expect_true(all_gathers == before);
}

Test(gather_with_other_operations, a_rank_that_is_out_of_step_joins_no_more_collectives)
{
    ranks_as_processes(2, lose_the_link, NULL);
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, "run@2", &whole, 1));
    ckpt_store_close(store);
}
