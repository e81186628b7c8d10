/* What a store says about differences and space: diff, usage and history. */
#include "tests/support/upkeep.h"

static ckpt_store *store;

static void open_store(void)
{
    store = fixture_store("store");
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(questions, .init = open_store, .fini = close_store);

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

Test(questions, diff_tells_what_changed_without_reading_a_chunk)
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

Test(questions, diff_does_not_call_a_tensor_changed_that_was_only_cut_differently)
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

Test(questions, usage_adds_up_to_the_bytes_on_disk)
{
    enum {
        CHECKPOINTS = 1,
        LOGICAL,
        STORED,
        SHARED,
        DEAD
    };
    ckpt_piece base = fixture_tensor("base", 300 * KIB, 1);
    save("a", 1, (ckpt_piece[]){base, fixture_tensor("head", 100 * KIB, 2)}, 2);
    save("a", 2, (ckpt_piece[]){base, fixture_tensor("head", 100 * KIB, 3)}, 2);
    save("b", 1, &base, 1);
    expect_ok(ckpt_store_remove(store, "a@1", 0));
    reopen(&store, "store");

    ckpt_table *table;
    expect_ok(ckpt_store_usage(&table, store));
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
    ckpt_table_free(table);
}

Test(questions, history_follows_saves_and_removals_and_counts_shared_packs_once)
{
    ckpt_table *table;
    expect_ok(ckpt_store_history(&table, store));
    cr_assert_eq(ckpt_table_rows(table), 0);
    ckpt_table_free(table);
    save_steps(store, "a", 1, 2);
    reopen(&store, "store");
    save_steps(store, "b", 2, 2);
    uint64_t pack = fixture_objects("store", "/pack-").bytes / 2;
    expect_ok(ckpt_store_remove(store, "a@2", 0));
    expect_ok(ckpt_store_remove(store, "b@2", 0));
    reopen(&store, "store");

    expect_ok(ckpt_store_history(&table, store));
    expect_text(table_text(table, "logical_bytes"), "65536; 131072; 196608; 131072; 65536");
    static const uint64_t packs[] = {1, 2, 2, 2, 1};
    for (size_t row = 0; row < COUNT_OF(packs); row++) {
        cr_assert_eq(cell(table, row, 2), packs[row] * pack);
        cr_assert(row == 0 || cell(table, row, 0) >= cell(table, row - 1, 0));
    }
    ckpt_table_free(table);
}
