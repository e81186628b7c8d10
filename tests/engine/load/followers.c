/* Loads that read only what their destinations lack, and watches that skip to the newest. */
#include "tests/support/drift.h"
#include "tests/support/upkeep.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ROWS = 1152,
    COLUMNS = 1024,
    SIZE = ROWS * COLUMNS * 2,
    STEP_BYTES = SIZE / 60
};

static const int64_t shape[] = {ROWS, COLUMNS};
static ckpt_store *trainers, *store;
static ckpt_run *follower;
static ckpt_watch *watch;

static ckpt_piece weights_at(int64_t step)
{
    ckpt_piece piece = drift_tensor(SIZE, step);
    piece.ndim = 2;
    piece.shape = shape;
    return piece;
}

static void set_up(void)
{
    fixture_in_memory();
    trainers = fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_DELTAS});
    ckpt_run *run = fixture_run(trainers, "run");
    for (int64_t step = 1; step <= 5; step++)
        expect_ok(ckpt_run_save(run, step, (ckpt_piece[]){weights_at(step)}, 1, NULL));
    expect_ok(ckpt_run_close(run));
    reopen(&trainers, "store");
    store = fixture_store("store");
    follower = fixture_run(store, "run");
}

static void tear_down(void)
{
    ckpt_watch_close(watch);
    ckpt_run_close(follower);
    ckpt_store_close(store);
    ckpt_store_close(trainers);
}

TestSuite(followers, .init = set_up, .fini = tear_down);

static uint64_t load(const char *ref, const ckpt_piece *pieces, size_t count)
{
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, follower, ref));
    expect_ok(ckpt_checkpoint_load(checkpoint, pieces, count));
    uint64_t read = ckpt_checkpoint_read_bytes(checkpoint);
    ckpt_checkpoint_close(checkpoint);
    return read;
}

static void expect_step(ckpt_piece piece, int64_t step)
{
    cr_assert_arr_eq(piece.data, weights_at(step).data, SIZE);
}

Test(followers, an_equal_destination_needs_nothing_and_one_behind_only_deltas)
{
    ckpt_piece w = weights_at(1);
    cr_assert_eq(load("1", &w, 1), 0);
    uint64_t one = load("2", &w, 1), three = load("5", &w, 1);
    cr_assert(one > 0 && one < STEP_BYTES && three > 2 * one && three < 4 * one);
    expect_step(w, 5);
    cr_assert_gt(load("3", &w, 1), SIZE);
    expect_step(w, 3);
}

Test(followers, only_the_bytes_count_and_not_what_was_loaded_last)
{
    ckpt_piece w = weights_at(0);
    load("2", &w, 1);
    ((uint8_t *)w.data)[MIB + 1] ^= 1;
    uint64_t read = load("3", &w, 1);
    cr_assert(read > MIB && read < MIB + 3 * (size_t)STEP_BYTES);
    expect_step(w, 3);
}

Test(followers, a_resume_reads_the_store_whatever_it_is_given)
{
    ckpt_piece w = weights_at(5);
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(
        &resumed, follower,
        &(ckpt_resume_options){sizeof(ckpt_resume_options), .pieces = &w, .piece_count = 1}));
    cr_assert_gt(ckpt_checkpoint_read_bytes(resumed), SIZE);
    ckpt_checkpoint_close(resumed);
}

static ckpt_piece columns_of(uint16_t *memory)
{
    static const int64_t offset[] = {0, 256}, extent[] = {ROWS, 512};
    return (ckpt_piece){sizeof(ckpt_piece), .name = "w",      .ndim = 2,     .shape = shape,
                        .offset = offset,   .extent = extent, .data = memory};
}

static void expect_columns(const uint16_t *memory, int64_t step)
{
    const uint16_t *whole = weights_at(step).data;
    for (size_t row = 0; row < ROWS; row++)
        cr_assert_arr_eq(memory + row * 512, whole + row * COLUMNS + 256, 512 * sizeof *whole);
}

Test(followers, a_shard_that_has_part_of_every_chunk_follows_too)
{
    uint16_t *memory = fixture_alloc(SIZE / 2);
    ckpt_piece shard = columns_of(memory);
    cr_assert_geq(load("1", &shard, 1), SIZE);
    cr_assert_eq(load("1", &shard, 1), 0);
    cr_assert_lt(load("3", &shard, 1), 2 * (size_t)STEP_BYTES);
    expect_columns(memory, 3);
    memory[0]++;
    cr_assert_gt(load("4", &shard, 1), MIB);
    expect_columns(memory, 4);
}

Test(followers, pieces_in_the_same_memory_get_each_delta_once)
{
    ckpt_piece w = weights_at(1), shard = columns_of(fixture_alloc(SIZE / 2));
    load("1", &shard, 1);
    load("4", (ckpt_piece[]){w, w, shard, shard, w}, 5);
    expect_step(w, 4);
    expect_columns(shard.data, 4);
}

static void start_watch_with(const ckpt_piece *piece, ckpt_watch_options options)
{
    options.struct_size = sizeof options;
    options.idle_ms = 1;
    options.pieces = piece;
    options.piece_count = 1;
    options.flags = CKPT_WATCH_NEWEST;
    ckpt_watch_close(watch);
    expect_ok(ckpt_watch_open(&watch, follower, &options));
}

static void start_watch(const ckpt_piece *piece)
{
    start_watch_with(piece, (ckpt_watch_options){0});
}

static int64_t next_step(void)
{
    ckpt_checkpoint *next;
    expect_ok(ckpt_watch_next(&next, watch, CKPT_FOREVER));
    int64_t step = next ? ckpt_checkpoint_info(next)->step : -1;
    ckpt_checkpoint_close(next);
    return step;
}

Test(followers, a_watch_skips_to_the_newest_and_never_goes_back)
{
    ckpt_piece w = weights_at(1);
    start_watch(&w);
    faults_reset();
    cr_assert_eq(next_step(), 5);
    cr_assert_lt(faults_bytes(FAULT_GET, "/pack-"), 4 * (size_t)STEP_BYTES);
    expect_step(w, 5);
    expect_ok(ckpt_store_remove(trainers, "run@5", 0));
    cr_assert_eq(next_step(), -1);
    expect_text(take_warnings(store), "");
}

Test(followers, it_takes_no_older_one_because_the_newest_is_not_wanted)
{
    ckpt_piece w = weights_at(1);
    expect_ok(ckpt_run_set_metrics(follower, "5", &(ckpt_metric){"score", 1}, 1));
    start_watch_with(&w, (ckpt_watch_options){.metric = "score"});
    cr_assert_eq(next_step(), -1);
}

Test(followers, it_says_so_if_its_last_step_is_gone)
{
    ckpt_piece w = weights_at(1);
    expect_ok(ckpt_store_remove(trainers, "run@4", 0));
    start_watch_with(&w, (ckpt_watch_options){.until = "4"});
    cr_assert_eq(next_step(), 3);
    cr_assert_eq(next_step(), -1);
    cr_assert_not_null(strstr(take_warnings(store), "run@4 was removed before the watch"));
}

Test(followers, it_takes_the_one_before_if_the_newest_is_damaged)
{
    ckpt_piece w = weights_at(1);
    fixture_flip(file_of(store, "store", "run@5", "pack-"), 30);
    start_watch(&w);
    cr_assert_eq(next_step(), 4);
    expect_step(w, 4);
}

/* The last chunk is not held, so the update has a whole chunk too. */
Test(followers, storage_that_fails_at_any_read_leaves_the_old_weights_whole)
{
    ckpt_piece w = weights_at(1), old = weights_at(1);
    ((uint8_t *)w.data)[SIZE - 1] = ++((uint8_t *)old.data)[SIZE - 1];
    start_watch(&w);
    unsigned reads = 0;
    for (ckpt_checkpoint *next = NULL; !next; reads++) {
        cr_assert_arr_eq(w.data, old.data, SIZE);
        faults_reset();
        faults_add((struct fault){
            .ops = FAULT_GET, .key = "/pack-", .skip = reads, .status = CKPT_EACCESS});
        int rc = ckpt_watch_next(&next, watch, CKPT_FOREVER);
        cr_assert_eq(rc, next ? CKPT_OK : CKPT_EACCESS);
        ckpt_checkpoint_close(next);
    }
    cr_assert_gt(reads, 5);
    expect_step(w, 5);
}

static int prefetch(ckpt_checkpoint *checkpoint, const ckpt_piece *piece)
{
    ckpt_load *begun;
    ckpt_op *op;
    TRY(ckpt_load_begin(&begun, checkpoint));
    ckpt_load_add(begun, piece, 1);
    TRY(ckpt_load_prefetch(&op, begun));
    return fixture_finish(op);
}

Test(followers, what_exceeds_the_budget_waits_in_a_file)
{
    ckpt_piece large = fixture_tensor("large", 20 * MIB, 1), room = large;
    room.data = fixture_alloc(large.size);
    ckpt_store *small =
        fixture_store_with("store", (ckpt_store_options){.staging_bytes = 16 * MIB});
    ckpt_run *run = fixture_run(small, "large");
    expect_ok(ckpt_run_save(run, 1, &large, 1, NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, small, "large"));

    const char *usual = scratch_format("%s", getenv("TMPDIR")), *present = scratch_path("store");
    setenv("TMPDIR", scratch_path("absent"), 1);
    expect_error(prefetch(checkpoint, &room), CKPT_EIO, "TMPDIR");
    setenv("TMPDIR", present, 1);
    expect_ok(prefetch(checkpoint, &room));
    setenv("TMPDIR", usual, 1);
    cr_assert_arr_eq(room.data, fixture_alloc(large.size), large.size);
    faults_add((struct fault){.ops = FAULT_GET, .key = "/pack-", .status = CKPT_EACCESS});
    expect_ok(ckpt_checkpoint_load(checkpoint, &room, 1));
    cr_assert_arr_eq(room.data, large.data, large.size);
    ckpt_checkpoint_close(checkpoint);
    ckpt_store_close(small);
}
