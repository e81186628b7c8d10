/* Saves that store deltas, and all that must follow their chains. */
#include "engine/manifest/manifest.h"
#include "tests/support/drift.h"
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum {
    SIZE = (2 << 20) + (256 << 10),
    STEP_BYTES = SIZE / 60 /* is more than a step's deltas take */
};

static ckpt_store *store, *other;
static ckpt_run *run;
static ckpt_piece w;
static int64_t step;
static const char *report;

static void set_up(void)
{
    fixture_in_memory();
    other = fixture_store("other");
    w = drift_tensor(SIZE, 0);
}

static void stop(void)
{
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    run = NULL;
    store = NULL;
}

static void tear_down(void)
{
    stop();
    ckpt_store_close(other);
}

TestSuite(deltas, .init = set_up, .fini = tear_down);

static void start_with(ckpt_store_options settings, ckpt_run_options options)
{
    stop();
    settings.flags = CKPT_STORE_DELTAS;
    store = fixture_store_with("store", settings);
    run = fixture_run_with(store, "run", options);
}

static void start(int64_t keep_last)
{
    start_with((ckpt_store_options){0},
               (ckpt_run_options){.rules = &(ckpt_rule)LAST(keep_last), .rule_count = 1});
}

static ckpt_progress save_pieces(const ckpt_piece *pieces, size_t count)
{
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, step, pieces, count));
    return fixture_progress(op);
}

static ckpt_progress advance(void)
{
    drift_on(&w, ++step);
    return save_pieces(&w, 1);
}

static void advance_to(int64_t last)
{
    while (step < last)
        advance();
}

static int load(ckpt_store *from, int64_t saved)
{
    ckpt_piece then = drift_tensor(SIZE, saved);
    return fixture_compare(from, scratch_format("run@%" PRId64, saved), &then, 1);
}

static void resume(void)
{
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(
        &resumed, run,
        &(ckpt_resume_options){sizeof(ckpt_resume_options), .pieces = &w, .piece_count = 1}));
    step = ckpt_checkpoint_info(resumed)->step;
    ckpt_checkpoint_close(resumed);
}

Test(deltas, a_step_takes_a_hundredth_and_its_base_comes_from_the_ring)
{
    start(0);
    advance();
    for (size_t size = 1; step < 5; size += 100) {
        ckpt_piece pieces[] = {fixture_tensor("growing", size, 2), w};
        pieces[0].kind = CKPT_BLOB;
        drift_on(&w, ++step);
        ckpt_progress done = save_pieces(pieces, 2);
        cr_assert(done.written_bytes < STEP_BYTES && done.read_bytes == 0, "step %d", (int)step);
    }
    drift_on(&w, ++step);
    faults_reset();
    expect_ok(ckpt_run_save(run, step, &w, 1, NULL));
    cr_assert_lt(faults_bytes(FAULT_PUT, "/pack-"), STEP_BYTES);
    for (int64_t saved = 1; saved <= step; saved++)
        expect_ok(load(store, saved));
    stop();
    expect_whole_and_clean("store");
}

Test(deltas, tied_weights_share_their_deltas)
{
    start(0);
    ckpt_piece pieces[] = {w, w};
    pieces[1].name = "tied";
    uint64_t alone = (advance(), advance()).written_bytes, both = 0;
    while (step < 5) {
        drift_on(&w, ++step);
        both = save_pieces(pieces, 2).written_bytes;
    }
    cr_assert_lt(both, alone * 5 / 4);
    expect_ok(fixture_compare(store, "run", pieces, 2));
    stop();
    expect_whole_and_clean("store");
}

Test(deltas, a_new_job_or_a_small_budget_reads_the_base_back)
{
    start(0);
    advance_to(2);
    start_with((ckpt_store_options){.staging_bytes = 16 * MIB}, (ckpt_run_options){0});
    resume();
    while (step < 4) {
        ckpt_progress done = advance();
        cr_assert(done.written_bytes < STEP_BYTES && done.read_bytes > SIZE);
    }
    expect_ok(load(store, 4));
}

Test(deltas, a_save_that_failed_leaves_the_next_its_true_base)
{
    start(0);
    advance_to(2);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_EACCESS});
    drift_on(&w, ++step);
    expect_error(ckpt_run_save(run, step, &w, 1, NULL), CKPT_EACCESS, "");
    faults_reset();
    cr_assert_lt(advance().written_bytes, 2 * (size_t)STEP_BYTES);
    expect_ok(load(store, 4));
}

Test(deltas, what_has_all_changed_is_stored_whole_and_nothing_is_read)
{
    start(2);
    for (step = 1; step <= 4; step++) {
        fixture_fill(w.data, SIZE, (uint64_t)step);
        cr_assert_eq(save_pieces(&w, 1).read_bytes, 0);
    }
    expect_text(fixture_steps(store, "run"), "3 4");
}

Test(deltas, an_unchanged_chain_is_reused_until_it_is_old)
{
    start(1);
    advance_to(2);
    uint64_t written = 0;
    while (++step < 80)
        written += save_pieces(&w, 1).written_bytes;
    cr_assert(written > SIZE && written < SIZE + 78 * KIB);
    expect_ok(fixture_compare(store, "run", &w, 1));
}

Test(deltas, chains_end_and_cleanup_frees_what_lay_before)
{
    start(1);
    uint64_t written = 0, most = 0;
    while (step < 130) {
        written += advance().written_bytes;
        most = max_u64(most, fixture_objects("store", "/pack-").bytes);
    }
    expect_ok(fixture_compare(store, "run", &w, 1));
    cr_assert(written > 3 * (size_t)SIZE && written < 9 * (size_t)SIZE && most < 3 * (size_t)SIZE);
    expect_text(fixture_steps(store, "run"), "130");
    stop();
    expect_whole_and_clean("store");
}

Test(deltas, a_spare_survives_the_loss_of_the_base_of_all_the_last)
{
    start(2);
    int64_t based = 1; /* the last step that was written whole */
    advance();
    while (based == 1 || step < based + 4)
        based = advance().written_bytes > SIZE ? step : based;
    expect_text(fixture_steps(store, "run"), scratch_format("%d %d %d %d", (int)based - 1,
                                                            (int)based, (int)step - 1, (int)step));
    ckpt_table *table;
    expect_ok(ckpt_store_prune(&table, store, "run", CKPT_PRUNE_DRY_RUN));
    cr_assert_not_null(strstr(table_text(table, NULL), "spare: shares no chain with the latest"));
    ckpt_table_free(table);
    cr_assert_eq(unlink(file_of(store, "store", scratch_format("run@%d", (int)based), "pack-")), 0);
    start(2);
    resume();
    cr_assert_eq(step, based - 1);
    cr_assert_arr_eq(w.data, drift_tensor(SIZE, step).data, SIZE);
}

Test(deltas, damage_names_every_checkpoint_that_needs_it_and_a_copy_mends_them)
{
    start(0);
    advance_to(4);
    expect_ok(sync_stores(store, other, "run@4"));
    fixture_flip(file_of(store, "store", "run@3", "pack-"), 30);
    expect_error(load(store, 4), CKPT_ECORRUPT, "\"w\"");
    expect_error(verify(&report, store, NULL), CKPT_ECORRUPT, "");
    expect_text(report, "run|3|w; run|4|w");
    fixture_flip(file_of(store, "store", "run@1", "pack-"), 30);
    expect_error(verify(&report, store, NULL), CKPT_ECORRUPT, "");
    cr_assert_not_null(strstr(report, "run|1|w; run|2|w; run|3|w"));

    expect_ok(repair(&report, store, other));
    expect_ok(verify(NULL, store, NULL));
    for (int64_t saved = 1; saved <= 4; saved++)
        expect_ok(load(store, saved));
}

Test(deltas, a_save_builds_on_no_link_that_is_gone)
{
    start(0);
    advance_to(3);
    cr_assert_eq(unlink(file_of(store, "store", "run@2", "pack-")), 0);
    cr_assert_gt(advance().written_bytes, SIZE);
    expect_ok(load(store, 4));
}

Test(deltas, rot_in_a_link_is_left_behind_within_the_read_backs_turns)
{
    start(1);
    advance_to(2);
    fixture_flip(file_of(store, "store", "run@2", "pack-"), 30);
    advance_to(34);
    expect_ok(fixture_compare(store, "run", &w, 1));
}

Test(deltas, a_base_moves_out_of_a_pack_that_has_become_sparse)
{
    start(1);
    for (step = 1; step <= 3; step++) {
        drift_on(&w, step);
        ckpt_piece pieces[] = {w, fixture_tensor("moment", 2 * MIB, (uint64_t)step + 1)};
        save_pieces(pieces, 2);
    }
    expect_ok(load(store, 3));
    stop();
    cr_assert_lt(fixture_objects("store", "/pack-").bytes, SIZE + 2 * MIB + 2 * (size_t)STEP_BYTES);
}

Test(deltas, a_sync_that_skips_steps_sends_only_their_deltas)
{
    start(1);
    advance();
    expect_ok(sync_stores(store, other, NULL));
    advance_to(5);
    faults_reset();
    expect_ok(sync_stores(store, other, NULL));
    cr_assert_lt(faults_bytes(FAULT_PUT, "/pack-"), 4 * (size_t)STEP_BYTES);
    expect_ok(load(other, 5));
    reopen(&other, "other");
    expect_whole_and_clean("other");
}

Test(deltas, a_mirror_has_the_chain_and_stands_in_for_a_damaged_link)
{
    start_with((ckpt_store_options){0}, (ckpt_run_options){.mirror = other});
    advance_to(4);
    ckpt_op *op;
    expect_ok(ckpt_run_await_mirror(&op, run));
    expect_ok(fixture_finish(op));
    cr_assert_lt(fixture_objects("other", "/pack-").bytes, SIZE + 3 * (size_t)STEP_BYTES);
    fixture_flip(file_of(store, "store", "run@2", "pack-"), 30);
    memset(w.data, 0, SIZE);
    resume();
    cr_assert_eq(step, 4);
    cr_assert_arr_eq(w.data, drift_tensor(SIZE, 4).data, SIZE);
}

Test(deltas, usage_counts_the_links_of_removed_steps_as_stored)
{
    start(1);
    advance_to(4);
    start(1);
    ckpt_table *table;
    expect_ok(ckpt_store_usage(&table, store));
    expect_text(table_text(table, "dead_bytes"), "0; 0");
    ckpt_table_free(table);
}

static void save_shards(const ckpt_comm *comm, void *first)
{
    ckpt_store *own = fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_DELTAS});
    ckpt_run *job = fixture_run_with(own, "run", (ckpt_run_options){.comm = comm});
    for (int64_t next = *(int64_t *)first; next < *(int64_t *)first + 3; next++) {
        ckpt_piece piece = drift_tensor(SIZE, next);
        piece.flags = CKPT_PIECE_FLAT;
        piece.count = *piece.shape / comm->world_size;
        piece.first = piece.count * comm->rank;
        piece.data = (uint16_t *)piece.data + piece.first;
        piece.size = 0;
        expect_ok(ckpt_run_save(job, next, &piece, 1, NULL));
    }
    expect_ok(ckpt_run_close(job));
    ckpt_store_close(own);
}

Test(deltas, each_rank_has_chains_of_its_own_and_a_new_sharding_starts_afresh)
{
    ranks_as_threads(2, save_shards, &(int64_t){1});
    ranks_as_threads(3, save_shards, &(int64_t){4});
    cr_assert_lt(fixture_objects("store", "/pack-").bytes, 2 * SIZE + 4 * (size_t)STEP_BYTES);
    start(0);
    for (int64_t saved = 1; saved <= 6; saved++)
        expect_ok(load(store, saved));
}

/* Each link is the same stored chunk, which is as near to a loop as a manifest can come. */
static int decode_chain_of(uint32_t count)
{
    struct chunk row = {.raw_size = 2, .stored_size = 2, .pack.size = 100};
    struct chain *chain = fixture_alloc(sizeof *chain + count * sizeof(struct link));
    while (chain->count < count)
        chain->links[chain->count++].stored = row;
    struct chunk chunk = chunk_of_chain(chain);
    struct stored_piece piece = {{"w", CKPT_TENSOR, CKPT_U8, 1, CKPT_SHARED, &(int64_t){2}, 2},
                                 {.size = 2},
                                 &chunk,
                                 1,
                                 false};
    struct part part = {.world_size = 1, .pieces = &piece, .piece_count = 1};
    struct buffer object = {0};
    expect_ok(part_encode(&object, &part));
    int rc = part_decode(&part, &object);
    part_free(&part);
    buffer_free(&object);
    return rc;
}

Test(deltas, an_overlong_chain_is_refused_as_its_manifest_is_read)
{
    expect_ok(decode_chain_of(CHAIN_MOST_LINKS));
    expect_error(decode_chain_of(CHAIN_MOST_LINKS + 1), CKPT_ECORRUPT, "");
}
