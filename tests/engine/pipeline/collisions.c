/* Two chunks that differ and have one XXH3-128 stay apart by every route, and equal ones do not. */
#include "engine/object/ids.h"
#include "tests/support/upkeep.h"

#include <stdio.h>

enum {
    SIZE = 256 * KIB
};

static ckpt_store *store, *other;

static void open_stores(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    other = fixture_store("other");
}

static void close_stores(void)
{
    ckpt_store_close(store);
    ckpt_store_close(other);
}

TestSuite(collisions, .init = open_stores, .fini = close_stores);

/* XXH3 adds each 64-bit word to a sum, and also the product of its halves once they are mixed with
 * a public secret. These low halves make two such products 0, so the high halves can trade. */
static ckpt_piece colliding(const char *name, uint32_t variant)
{
    ckpt_piece piece = fixture_tensor(name, SIZE, 1);
    uint32_t *words = (uint32_t *)piece.data;
    words[0] = 0x396cfeb8;
    words[16] = 0x2c81017c;
    words[1] += variant;
    words[17] -= variant;
    return piece;
}

static ckpt_piece good(const char *name)
{
    return colliding(name, 0);
}

static ckpt_piece planted(const char *name)
{
    return colliding(name, 1);
}

static void save_as_job(ckpt_store *into, const char *name, ckpt_piece piece)
{
    ckpt_run *run = fixture_run(into, name);
    expect_ok(ckpt_run_save(run, 1, &piece, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

static void expect_piece(ckpt_store *in, const char *address, ckpt_piece piece)
{
    expect_ok(fixture_compare(in, address, &piece, 1));
}

static void expect_chunks(const char *folder, size_t count)
{
    cr_assert_eq(fixture_objects(folder, "/pack-").bytes / SIZE, count);
}

Test(collisions, the_planted_chunk_differs_and_has_the_same_checksum)
{
    const void *a = good("w").data, *b = planted("w").data;
    cr_assert_arr_neq(a, b, SIZE);
    cr_assert(checksum_equal(checksum_of(a, SIZE), checksum_of(b, SIZE)));
}

static void save_twins_around(size_t filler_bytes, uint32_t flags)
{
    ckpt_piece pieces[] = {good("a"), fixture_tensor("filler", filler_bytes, 2), planted("b"),
                           good("c")};
    for (size_t i = 0; i < COUNT_OF(pieces); i++)
        pieces[i].flags = flags;
    ckpt_store *small =
        fixture_store_with("small", (ckpt_store_options){.staging_bytes = 16 * MIB});
    ckpt_run *run = fixture_run(small, "run");
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, pieces, COUNT_OF(pieces)));
    cr_assert_eq(fixture_progress(op).reused_bytes, SIZE);
    expect_ok(ckpt_run_close(run));
    expect_ok(fixture_compare(small, "run", pieces, COUNT_OF(pieces)));
    expect_ok(sync_stores(small, other, NULL));
    expect_ok(fixture_compare(other, "run", pieces, COUNT_OF(pieces)));
    expect_chunks("other", 2 + filler_bytes / SIZE);
    ckpt_store_close(small);
}

Test(collisions, twins_are_compared_with_a_pack_that_is_being_filled)
{
    save_twins_around(SIZE, 0);
}

Test(collisions, twins_are_compared_with_a_pack_that_has_been_written)
{
    save_twins_around(24 * MIB, 0);
}

Test(collisions, frozen_twins_are_compared_by_sha256)
{
    save_twins_around(SIZE, CKPT_PIECE_FROZEN);
}

Test(collisions, a_job_trusts_a_checksum_only_at_the_same_position)
{
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece first[] = {good("a"), fixture_tensor("b", SIZE, 2), fixture_tensor("c", SIZE, 3)};
    ckpt_piece second[] = {good("a"), planted("b"), good("c")};
    first[0].flags = second[0].flags = CKPT_PIECE_FROZEN;
    expect_ok(ckpt_run_save(run, 1, first, 3, NULL));
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 2, second, 3));
    cr_assert_geq(fixture_progress(op).reused_bytes, SIZE);
    expect_ok(ckpt_run_close(run));
    expect_ok(fixture_compare(store, "run@2", second, 3));
}

Test(collisions, what_a_job_has_loaded_stands_for_no_other_tensor)
{
    save_as_job(store, "base", planted("w"));
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", SIZE, 0), v = good("v");
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(&resumed, run,
                              &(ckpt_resume_options){sizeof(ckpt_resume_options), .ref = "base@1",
                                                     .pieces = &w, .piece_count = 1}));
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_save(run, 2, &v, 1, NULL));
    expect_ok(ckpt_run_close(run));
    expect_piece(store, "run@2", v);
}

Test(collisions, the_catalog_only_suggests)
{
    save_as_job(store, "first", planted("w"));
    reopen(&store, "store");
    save_as_job(store, "second", good("w"));
    reopen(&store, "store");
    save_as_job(store, "third", good("w"));
    expect_piece(store, "first", planted("w"));
    expect_piece(store, "second", good("w"));
    expect_piece(store, "third", good("w"));
    expect_chunks("store", 2);
}

Test(collisions, an_import_is_not_taken_for_a_saved_chunk)
{
    save_as_job(store, "run", planted("w"));
    reopen(&store, "store");
    FILE *file = fopen(scratch_path("w"), "w");
    cr_assert_eq(fwrite(good("w").data, SIZE, 1, file), 1);
    fclose(file);
    ckpt_op *op;
    expect_ok(ckpt_store_import(&op, store, scratch_path("w"), "import", 1, NULL));
    expect_ok(fixture_finish(op));
    expect_piece(store, "import",
                 (ckpt_piece){sizeof(ckpt_piece), .name = "w", .kind = CKPT_FILE,
                              .data = good("w").data, .size = SIZE});
}

Test(collisions, a_sync_sends_the_one_and_not_what_was_saved_there_too)
{
    save_as_job(other, "there", planted("w"));
    save_as_job(store, "good", good("w"));
    save_as_job(store, "planted", planted("w"));
    reopen(&other, "other");
    expect_ok(sync_stores(store, other, NULL));
    expect_piece(other, "good", good("w"));
    expect_piece(other, "planted", planted("w"));
    expect_chunks("other", 2);
}

Test(collisions, a_later_sync_does_not_read_what_it_has_sent)
{
    ckpt_store *source;
    expect_ok(ckpt_store_open(&source, faults_address(scratch_path("source")), NULL));
    ckpt_store *plain;
    expect_ok(ckpt_store_open(&plain, scratch_path("plain"), NULL));
    save_as_job(source, "first", good("w"));
    expect_ok(sync_stores(source, plain, NULL));
    ckpt_store_close(source);
    source = fixture_store("source");
    save_as_job(source, "second", good("w"));
    faults_reset();
    expect_ok(sync_stores(source, plain, "second"));
    cr_assert_eq(faults_bytes(FAULT_GET, "/pack-"), 0);
    expect_piece(plain, "second", good("w"));
    expect_chunks("plain", 1);
    ckpt_store_close(plain);
    ckpt_store_close(source);
}

static void save_and_mirror(ckpt_run *run, int64_t step, ckpt_piece piece)
{
    expect_ok(ckpt_run_save(run, step, &piece, 1, NULL));
    ckpt_op *op;
    expect_ok(ckpt_run_await_mirror(&op, run));
    expect_ok(fixture_finish(op));
}

Test(collisions, a_mirror_gets_both_and_stands_in_with_the_right_one)
{
    ckpt_run *run = fixture_run_with(store, "run", (ckpt_run_options){.mirror = other});
    save_and_mirror(run, 1, good("a"));
    save_and_mirror(run, 2, planted("b"));
    expect_piece(other, "run@1", good("a"));
    expect_piece(other, "run@2", planted("b"));

    fixture_flip(file_of(store, "store", "run@1", "pack-"), 30);
    ckpt_piece a = fixture_tensor("a", SIZE, 0);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, "1"));
    expect_ok(ckpt_checkpoint_load(checkpoint, &a, 1));
    cr_assert_arr_eq(a.data, good("a").data, SIZE);
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_run_close(run));
}

Test(collisions, a_repair_takes_only_a_copy_of_the_damaged_chunk)
{
    const char *report;
    ckpt_store *backup = fixture_store("backup");
    save_as_job(store, "run", good("w"));
    expect_ok(sync_stores(store, backup, NULL));
    save_as_job(store, "planted", planted("w"));
    save_as_job(other, "run", planted("w"));
    expect_ok(sync_stores(store, backup, "planted"));
    fixture_flip(file_of(store, "store", "run", "pack-"), 30);
    ckpt_piece w = good("w");

    repair(&report, store, other);
    cr_assert_neq(fixture_compare(store, "run@1", &w, 1), CKPT_OK);
    expect_ok(repair(&report, store, backup));
    expect_piece(store, "run", w);
    ckpt_store_close(backup);
}

static const char *change_between(const char *from, const char *to)
{
    ckpt_checkpoint *before, *after;
    ckpt_table *table;
    expect_ok(ckpt_checkpoint_open(&before, store, from));
    expect_ok(ckpt_checkpoint_open(&after, other, to));
    expect_ok(ckpt_checkpoint_diff(&table, before, after));
    const char *change = table_text(table, "change");
    ckpt_table_free(table);
    ckpt_checkpoint_close(before);
    ckpt_checkpoint_close(after);
    return change;
}

Test(collisions, a_diff_tells_them_apart)
{
    save_as_job(store, "good", good("w"));
    save_as_job(other, "good", good("w"));
    save_as_job(other, "planted", planted("w"));
    expect_text(change_between("good", "good"), "same");
    expect_text(change_between("good", "planted"), "changed");
}
