/* What a store says about differences and space: diff, usage and history. */
#include "engine/store/uncommitted.h"
#include "tests/engine/clock.h"
#include "tests/support/upkeep.h"

#include <stdio.h>
#include <unistd.h>

/* The columns of usage. */
enum {
    STORED = 3,
    SHARED,
    DEAD,
    HELD,
    DISK
};

static ckpt_store *store;

static void open_store(void)
{
    store = fixture_store("store");
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(diff_usage_history, .init = open_store, .fini = close_store);

static void save(const char *name, int64_t step, const ckpt_piece *pieces, size_t count)
{
    ckpt_run *run = fixture_run(store, name);
    expect_ok(ckpt_run_save(run, step, pieces, count, NULL));
    expect_ok(ckpt_run_close(run));
    reopen(&store, "store");
}

static const char *diff(const char *first, const char *second)
{
    ckpt_checkpoint *from, *to;
    ckpt_table *table;
    expect_ok(ckpt_checkpoint_open(&from, store, first));
    expect_ok(ckpt_checkpoint_open(&to, store, second));
    expect_ok(ckpt_checkpoint_diff(&table, from, to));
    const char *text = table_text(table, "name change changed_bytes");
    ckpt_table_free(table);
    ckpt_checkpoint_close(from);
    ckpt_checkpoint_close(to);
    return text;
}

static uint64_t cell(const ckpt_table *table, size_t row, size_t column)
{
    return (uint64_t)ckpt_table_get(table, row, column)->integer;
}

Test(diff_usage_history, diff_tells_what_changed_without_reading_a_chunk)
{
    ckpt_piece before[] = {fixture_tensor("edited", 2 * MIB + 5, 1),
                           fixture_tensor("empty", 0, 0),
                           fixture_tensor("gone", 10, 2),
                           fixture_tensor("grown", 10, 3),
                           fixture_tensor("same", 10, 4),
                           fixture_tensor("typed", 10, 5)};
    ckpt_piece after[] = {
        fixture_tensor("edited", 2 * MIB + 5, 1), before[1], fixture_tensor("new", 7, 2),
        fixture_tensor("grown", 11, 3),           before[4], before[5]};
    ((uint8_t *)after[0].data)[MIB + 1] ^= 1;
    after[5].dtype = CKPT_I8;
    save("a", 1, before, COUNT_OF(before));
    save("b", 1, after, COUNT_OF(after));
    faults_reset();
    expect_text(diff("a", "b"), "edited|changed|1048576; empty|same|0; gone|removed|10; "
                                "grown|reshaped|11; new|added|7; same|same|0; typed|reshaped|10");
    cr_assert_eq(faults_count(FAULT_ANY, "/pack-"), 0);
}

Test(diff_usage_history, diff_does_not_call_a_tensor_changed_that_was_only_cut_differently)
{
    ckpt_piece whole = fixture_tensor("w", 100, 1), halves[] = {whole, whole};
    for (int i = 0; i < 2; i++) {
        halves[i].flags = CKPT_PIECE_FLAT;
        halves[i].first = 50 * i;
        halves[i].count = 50;
        halves[i].size = 50;
        halves[i].data = (uint8_t *)whole.data + 50 * i;
    }
    save("run", 1, &whole, 1);
    save("run", 2, halves, 2);
    expect_text(diff("run@1", "run@2"), "w|resharded|100");
}

/* Whatever the store holds, the total is what its files take. */
static ckpt_table *usage(void)
{
    ckpt_table *table;
    expect_ok(ckpt_store_usage(&table, store));
    cr_assert_eq(cell(table, ckpt_table_rows(table) - 1, DISK),
                 fixture_objects("store", "").bytes - fixture_objects("store", ".ckpt-").bytes);
    return table;
}

Test(diff_usage_history, usage_adds_up_to_the_bytes_on_disk)
{
    ckpt_piece base = fixture_tensor("base", 300 * KIB, 1);
    save("a", 1, (ckpt_piece[]){base, fixture_tensor("head", 100 * KIB, 2)}, 2);
    save("a", 2, (ckpt_piece[]){base, fixture_tensor("head", 100 * KIB, 3)}, 2);
    save("b", 1, &base, 1);
    expect_ok(ckpt_store_remove(store, "a@1", 0));
    reopen(&store, "store");

    ckpt_table *table = usage();
    expect_text(table_text(table, "run checkpoints logical_bytes"),
                "a|1|409600; b|1|307200; -|2|716800");
    cr_assert_eq(cell(table, 2, STORED) + cell(table, 2, DEAD),
                 fixture_objects("store", "saves/").bytes);
    cr_assert_eq(cell(table, 0, STORED) + cell(table, 1, STORED) - cell(table, 2, SHARED),
                 cell(table, 2, STORED));
    for (size_t row = 0; row < 3; row++)
        cr_assert_eq(cell(table, row, SHARED) / KIB, 300);
    /* The first head lies in one pack with the base, which is still in use. */
    cr_assert(cell(table, 0, DEAD) / KIB == 100 && cell(table, 1, DEAD) == 0);
    cr_assert_eq(cell(table, 0, DISK), cell(table, 0, STORED) + cell(table, 0, DEAD));
    ckpt_table_free(table);
}

Test(diff_usage_history, usage_counts_nothing_of_a_missing_pack_and_only_the_rest_of_a_short_one)
{
    for (int64_t step = 1; step <= 3; step++)
        save("a", step, (ckpt_piece[]){fixture_tensor("w", 100 * KIB, (uint64_t)step)}, 1);
    cr_assert_eq(unlink(file_of(store, "store", "a@1", "pack-")), 0);
    cr_assert_eq(truncate(file_of(store, "store", "a@2", "pack-"), 40 * KIB), 0);
    ckpt_table *table = usage();
    cr_assert_eq(cell(table, 0, STORED), fixture_objects("store", "saves/").bytes);
    cr_assert_eq(cell(table, 0, STORED) / (10 * KIB), 14);
    expect_text(table_text(table, "dead_bytes"), "0; 0");
    ckpt_table_free(table);
}

/* Leaves step 1 committed, and step 2 written whole in this standing. Returns its id. */
static const char *lose_outcome(enum save_status status)
{
    ckpt_piece base = fixture_tensor("base", 300 * KIB, 1);
    save("a", 1, &base, 1);
    save("a", 2, (ckpt_piece[]){base, fixture_tensor("head", 100 * KIB, 2)}, 2);
    const char *id = id_of(store, "a@2");
    for (uint64_t number = status == SAVE_STATUS_UNKNOWN ? 3 : 4; number <= 4; number++)
        cr_assert_eq(unlink(record_path("store", number)), 0);
    reopen(&store, "store");
    if (status == SAVE_STATUS_HELD) {
        clock_ahead_ms += 60000;
        expect_ok(collect(NULL, store, 1));
    }
    return id;
}

static void expect_held_until_removed(enum save_status status, bool by_id)
{
    const char *id = lose_outcome(status);
    char name[64];
    snprintf(name, sizeof name, "2:%s; -", id);
    ckpt_table *table = usage();
    expect_text(table_text(table, "held_saves"), name);
    expect_text(table_text(table, "checkpoints dead_bytes"), "1|0; 1|0");
    cr_assert_eq(cell(table, 0, HELD), fixture_objects("store", id).bytes);
    cr_assert_eq(cell(table, 1, HELD) / KIB, 100);
    cr_assert_eq(cell(table, 0, DISK), fixture_objects("store", "saves/").bytes);
    ckpt_table_free(table);

    cr_assert_eq(ckpt_store_remove(store, "b@2", 0), CKPT_ENOTFOUND);
    cr_assert_eq(ckpt_store_remove(store, "a@3", 0), CKPT_ENOTFOUND);
    snprintf(name, sizeof name, "a@%.12s", by_id ? id : "2");
    expect_ok(ckpt_store_remove(store, name, 0));
    reopen(&store, "store");
    cr_assert_eq(fixture_objects("store", id).count, 0);
    table = usage();
    expect_text(table_text(table, "checkpoints held_bytes held_saves"), "1|0|-; 1|0|-");
    ckpt_table_free(table);
}

Test(diff_usage_history, usage_names_a_save_that_the_log_has_as_held)
{
    expect_held_until_removed(SAVE_STATUS_HELD, true);
}

Test(diff_usage_history, usage_names_a_whole_save_that_the_log_has_as_open)
{
    expect_held_until_removed(SAVE_STATUS_OPEN, false);
}

Test(diff_usage_history, usage_names_a_whole_save_that_the_log_lacks)
{
    expect_held_until_removed(SAVE_STATUS_UNKNOWN, true);
}

Test(diff_usage_history, usage_gives_held_bytes_that_a_removed_checkpoint_left)
{
    lose_outcome(SAVE_STATUS_HELD);
    expect_ok(ckpt_store_remove(store, "a@1", 0));
    reopen(&store, "store");
    ckpt_table *table = usage();
    expect_text(table_text(table, "stored_bytes dead_bytes"), "0|0; 0|0");
    cr_assert_eq(cell(table, 0, HELD) / KIB, 400);
    ckpt_table_free(table);
}

Test(diff_usage_history, usage_has_a_save_without_a_root_on_disk_and_nowhere_else)
{
    const char *id = lose_outcome(SAVE_STATUS_OPEN);
    struct fixture_files own = fixture_objects("store", id);
    cr_assert_eq(unlink(own.paths[own.count - 1]), 0);
    ckpt_table *table = usage();
    expect_text(table_text(table, "dead_bytes held_bytes held_saves"), "0|0|-; 0|0|-");
    cr_assert_eq(cell(table, 0, DISK) - cell(table, 0, STORED), fixture_objects("store", id).bytes);
    ckpt_table_free(table);
}

Test(diff_usage_history, history_follows_saves_and_removals_and_counts_shared_packs_once)
{
    ckpt_table *table;
    expect_ok(ckpt_store_history(&table, store));
    cr_assert_eq(ckpt_table_rows(table), 0);
    ckpt_table_free(table);
    ckpt_piece first = fixture_tensor("w", 100000, 1), second = fixture_tensor("w", 100000, 2);
    save("a", 1, &first, 1);
    save("a", 2, &second, 1);
    save("b", 2, &second, 1);
    uint64_t pack = fixture_objects("store", "/pack-").bytes / 2;
    expect_ok(ckpt_store_remove(store, "a@2", 0));
    expect_ok(ckpt_store_remove(store, "b@2", 0));
    reopen(&store, "store");

    expect_ok(ckpt_store_history(&table, store));
    expect_text(table_text(table, "logical_bytes"), "100000; 200000; 300000; 200000; 100000");
    static const uint64_t packs[] = {1, 2, 2, 2, 1};
    for (size_t row = 0; row < COUNT_OF(packs); row++) {
        cr_assert_eq(cell(table, row, 2), packs[row] * pack);
        cr_assert(row == 0 || cell(table, row, 0) >= cell(table, row - 1, 0));
    }
    ckpt_table_free(table);
}
