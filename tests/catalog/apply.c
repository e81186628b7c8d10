/* What the engine puts in is what the views and the chunk index give back. */
#include "tests/catalog/fixture.h"

#include <math.h>

static struct catalog *db;

static void set_up(void)
{
    db = open_catalog(scratch_path("catalog.db"));
    cr_assert_eq(begin_changes(db), 0);
}

static void tear_down(void)
{
    catalog_free(db);
}

TestSuite(catalog_apply, .init = set_up, .fini = tear_down);

static void put(struct catalog_checkpoint checkpoint)
{
    expect_ok(catalog_put_checkpoint(db, &checkpoint));
}

static void put_removed(struct catalog_checkpoint checkpoint)
{
    checkpoint.state = "removed";
    checkpoint.removed_ms = 86400000;
    put(checkpoint);
}

static void add_chunk(const char *id, uint32_t seed, uint8_t pack)
{
    struct catalog_chunk chunk = made_up_chunk(seed, pack);
    expect_ok(catalog_add_chunks(db, id, &chunk, 1));
}

static void next_transaction(void)
{
    commit_changes(db, 1);
    begin_changes(db);
}

static const char *unindexed(size_t limit)
{
    ckpt_table *table;
    expect_ok(catalog_unindexed(db, &table, limit));
    const char *text = table_as_text(table);
    ckpt_table_free(table);
    return text;
}

Test(catalog_apply, a_checkpoint_shows_every_field)
{
    put((struct catalog_checkpoint){.id = "0012",
                                    .run = "007",
                                    .step = INT64_MAX,
                                    .generation = 3,
                                    .state = "damaged",
                                    .created_ms = 1709251199999,
                                    .logical_bytes = 5000000000,
                                    .new_bytes = 7,
                                    .world_size = 8,
                                    .parent = "1e10",
                                    .base = "bb",
                                    .metadata = "{\"lr\": 3e-4}"});
    commit_changes(db, 1);
    expect_rows(db, "SELECT * FROM checkpoints",
                "0012|007|9223372036854775807|damaged|2024-02-29T23:59:59.999Z|5000000000|7|"
                "{\"lr\": 3e-4}|3|1e10|bb|null|8|0|0;");
}

Test(catalog_apply, a_removed_checkpoint_stays_with_its_metrics_and_metadata)
{
    struct catalog_checkpoint row = live_row("a", "sft", 5);
    row.metadata = "{}";
    row.metrics = (struct catalog_metric[]){{"loss", 2.5}, {"gone", 1}};
    row.metric_count = 2;
    put(row);
    row.metadata = NULL;
    row.metrics = (struct catalog_metric[]){{"loss", 1.5}};
    row.metric_count = 1;
    put_removed(row);
    commit_changes(db, 1);
    expect_rows(db, "SELECT state, removed_at, metadata FROM checkpoints",
                "removed|1970-01-02T00:00:00.000Z|{};");
    expect_rows(db, "SELECT run, step, name, value, id FROM metrics", "sft|5|loss|1.5|a;");
}

Test(catalog_apply, nan_is_null_and_every_value_keeps_its_bits)
{
    struct catalog_checkpoint row = live_row("a", "sft", 5);
    row.metrics = (struct catalog_metric[]){
        {"a", NAN}, {"b", INFINITY}, {"c", -INFINITY}, {"d", -0.0}, {"e", 2}};
    row.metric_count = 5;
    put(row);
    commit_changes(db, 1);
    expect_rows(db, "SELECT value, typeof(value), printf('%x', bits) FROM metrics ORDER BY name",
                "null|null|7ff8000000000000;inf|real|7ff0000000000000;-inf|real|fff0000000000000;"
                "0|real|8000000000000000;2|real|4000000000000000;");
}

Test(catalog_apply, names_stay_text)
{
    const char *name = "x'); DROP TABLE _runs; -- \"é\" ?1 %";
    struct catalog_checkpoint row = live_row("a", name, 5);
    row.metrics = (struct catalog_metric[]){{name, 1}};
    row.metric_count = 1;
    put(row);
    expect_ok(catalog_put_run(db, name, 1));
    expect_ok(catalog_add_tag(db, name, name, "a"));
    expect_ok(catalog_add_rule(db, name, name));
    expect_ok(catalog_add_best(db, name, name, "min", 1, "a", 1));
    commit_changes(db, 1);
    const char *twice = scratch_format("%s|%s;", name, name);
    expect_rows(db, "SELECT run, name FROM metrics", twice);
    expect_rows(db, "SELECT run, name FROM tags", twice);
    expect_rows(db, "SELECT run, rule FROM policies", twice);
    expect_rows(db, "SELECT name, metric FROM runs, best", twice);
}

Test(catalog_apply, putting_a_run_empties_its_own_tags_rules_and_ranking)
{
    const char *runs[] = {"one", "two"};
    for (int i = 0; i < 2; i++) {
        put(live_row(runs[i], runs[i], 10 + i));
        expect_ok(catalog_put_run(db, runs[i], 1));
        expect_ok(catalog_add_tag(db, runs[i], "gold", runs[i]));
        expect_ok(catalog_add_rule(db, runs[i], "last 2"));
        expect_ok(catalog_add_best(db, runs[i], "loss", "min", 1, runs[i], 0.5));
    }
    expect_ok(catalog_put_run(db, "one", 2));
    commit_changes(db, 1);
    expect_rows(db, "SELECT * FROM runs ORDER BY name", "one|2|10|one;two|1|11|two;");
    expect_rows(db, "SELECT * FROM tags", "two|gold|11|two;");
    expect_rows(db, "SELECT * FROM policies", "two|last 2;");
    expect_rows(db, "SELECT * FROM best", "two|loss|1|11|0.5|min|two;");
}

Test(catalog_apply, a_runs_latest_is_the_last_undamaged_of_the_last_generation)
{
    struct catalog_checkpoint after_rollback = live_row("b", "sft", 600),
                              damaged = live_row("c", "sft", 700);
    after_rollback.generation = damaged.generation = 2;
    damaged.state = "damaged";
    put(live_row("a", "sft", 1000));
    put(after_rollback);
    put(damaged);
    expect_ok(catalog_put_run(db, "sft", 2));
    expect_ok(catalog_put_run(db, "unsaved", 0));
    commit_changes(db, 1);
    expect_rows(db, "SELECT * FROM runs ORDER BY name", "sft|2|600|b;unsaved|0|null|null;");
}

Test(catalog_apply, attachments_are_not_checkpoints_and_outlive_them)
{
    struct catalog_checkpoint attached = live_row("b", "sft", 9),
                              replaced = live_row("c", "sft", 8);
    attached.attachment = replaced.attachment = "evals.json";
    attached.parent = replaced.parent = "a";
    attached.logical_bytes = 42;
    put_removed(live_row("a", "sft", 5));
    put_removed(replaced);
    put(attached);
    commit_changes(db, 1);
    expect_rows(db, "SELECT id FROM checkpoints", "a;");
    expect_rows(db, "SELECT * FROM attachments",
                "sft|5|evals.json|a|live|1970-01-01T00:00:09.000Z|42;");
}

Test(catalog_apply, every_column_of_every_view_has_a_declared_type)
{
    commit_changes(db, 1);
    expect_rows(db,
                "SELECT DISTINCT c.type FROM sqlite_master v, pragma_table_info(v.name) c"
                " WHERE v.type = 'view' ORDER BY 1",
                "INTEGER;REAL;TEXT;");
}

Test(catalog_apply, copies_of_a_chunk_come_newest_first_whatever_order_they_were_indexed_in)
{
    put(live_row("new", "later", 2));
    put(live_row("old", "earlier", 1));
    add_chunk("new", 0xfffffff0, 2);
    add_chunk("old", 0xfffffff0, 1);
    add_chunk("old", 0xfffffff0, 1);
    commit_changes(db, 1);
    struct catalog_chunk wanted = made_up_chunk(0xfffffff0, 2);
    struct catalog_hit hits[3], only;
    size_t count;
    expect_ok(catalog_find_chunk(&count, db, &wanted, hits, 3));
    cr_assert_eq(count, 2);
    cr_assert_str_eq(hits[0].run, "later");
    cr_assert_str_eq(hits[1].run, "earlier");
    expect_ok(catalog_find_chunk(&count, db, &wanted, &only, 1));
    cr_assert_eq(count, 1);
    cr_assert_arr_eq(only.chunk.checksum, wanted.checksum, sizeof wanted.checksum);
    cr_assert_arr_eq(only.chunk.pack, wanted.pack, sizeof wanted.pack);
    cr_assert(only.chunk.offset == 0xfffffff0 && only.chunk.stored_size == 100);
    cr_assert_eq(only.chunk.codec, 2);
    cr_assert_eq(copies_of(db, 5), 0);
}

Test(catalog_apply, chunks_are_forgotten_with_the_last_user_of_their_pack)
{
    put(live_row("a", "sft", 1));
    put(live_row("b", "sft", 2));
    struct catalog_chunk chunks[] = {made_up_chunk(1, 1), made_up_chunk(2, 2), made_up_chunk(3, 1)};
    expect_ok(catalog_add_chunks(db, "a", chunks, COUNT_OF(chunks)));
    add_chunk("b", 1, 1);
    put_removed(live_row("a", "sft", 1));
    add_chunk("a", 4, 4);
    next_transaction();
    cr_assert(copies_of(db, 1) == 1 && copies_of(db, 3) == 1);
    cr_assert(copies_of(db, 2) == 0 && copies_of(db, 4) == 0);
    put_removed(live_row("b", "sft", 2));
    commit_changes(db, 2);
    cr_assert(copies_of(db, 1) == 0 && copies_of(db, 3) == 0);
}

/* A checkpoint whose chunks, numbered from `first`, fill a pack with the number of its step. */
static struct catalog_checkpoint put_with_chunks(uint8_t step, uint32_t first, uint32_t count)
{
    struct catalog_checkpoint checkpoint = live_row(scratch_format("%d", step), "sft", step);
    struct catalog_chunk chunks[1000];
    for (uint32_t i = 0; i < count; i++)
        chunks[i] = made_up_chunk(first + i, step);
    put(checkpoint);
    expect_ok(catalog_add_chunks(db, checkpoint.id, chunks, count));
    return checkpoint;
}

Test(catalog_apply, the_rows_of_a_rotating_run_level_off_and_those_in_use_stay)
{
    put_with_chunks(0, 0, 50);
    struct catalog_checkpoint last = put_with_chunks(1, 50, 50);
    for (uint8_t step = 2; step <= 100; step++) {
        put_removed(last);
        last = put_with_chunks(step, step * 50U, 50);
    }
    commit_changes(db, 1);
    expect_rows(db, "SELECT count(*) <= 200 FROM _chunks", "1;");
    expect_rows(db, "SELECT count(*) <= 4 FROM _packs", "1;");
    for (uint32_t seed = 0; seed < 5050; seed++)
        cr_assert_eq(copies_of(db, seed), seed < 50 || seed >= 5000, "chunk %u", seed);
}

Test(catalog_apply, a_pack_is_found_again_once_a_later_checkpoint_is_seen_to_use_it)
{
    put_removed(put_with_chunks(1, 0, 2));
    put(live_row("b", "fork", 2));
    next_transaction();
    cr_assert_eq(copies_of(db, 0), 0);
    add_chunk("b", 0, 1);
    commit_changes(db, 2);
    cr_assert(copies_of(db, 0) == 1 && copies_of(db, 1) == 1);
}

Test(catalog_apply, only_a_new_save_makes_a_live_checkpoint_unindexed_again)
{
    struct catalog_checkpoint row = live_row("a", "sft", 1);
    put(row);
    add_chunk("a", 1, 1);
    expect_ok(catalog_mark_indexed(db, "a"));
    row.state = "damaged";
    put(row);
    next_transaction();
    cr_assert_str_eq(unindexed(10), "");
    cr_assert_eq(copies_of(db, 1), 1);
    row.save = "mended";
    put(row);
    cr_assert_str_eq(unindexed(10), "sft|a;");
    commit_changes(db, 2);
    cr_assert_eq(copies_of(db, 1), 0);
}

Test(catalog_apply, unindexed_checkpoints_come_newest_first)
{
    put(live_row("b", "x", 2));
    put(live_row("c", "y", 3));
    put(live_row("a", "x", 1));
    put_removed(live_row("d", "x", 4));
    cr_assert_str_eq(unindexed(SIZE_MAX), "y|c;x|b;x|a;");
    cr_assert_str_eq(unindexed(2), "y|c;x|b;");
    commit_changes(db, 1);
}

/* One of everything that a save can bring about. */
static void save_and_rotate(int64_t step)
{
    const char *id = scratch_format("%lld", (long long)step);
    struct catalog_checkpoint checkpoint = live_row(id, id, step);
    checkpoint.metadata = "{}";
    checkpoint.metrics = &(struct catalog_metric){"loss", 1};
    checkpoint.metric_count = 1;
    put(checkpoint);
    expect_ok(catalog_put_run(db, id, 1));
    expect_ok(catalog_add_tag(db, id, "gold", id));
    expect_ok(catalog_add_rule(db, id, "last 2"));
    expect_ok(catalog_add_best(db, id, "loss", "min", 1, id, 1));
    unindexed(1);
    add_chunk(id, (uint32_t)step, (uint8_t)step);
    expect_ok(catalog_mark_indexed(db, id));
    if (step % 2)
        put_removed(checkpoint);
}

static int instructions;

static int count_instruction(void *arg)
{
    (void)arg;
    instructions++;
    return 0;
}

static void count_from_zero(void)
{
    instructions = 0;
    sqlite3_progress_handler(db->writer.handle, 1, count_instruction, NULL);
}

/* The mean of the saves from `first` to twice that, since some of them sweep. */
static int mean_instructions_to_save(int64_t first)
{
    count_from_zero();
    for (int64_t step = first; step < 2 * first; step++)
        save_and_rotate(step);
    return instructions / (int)first;
}

Test(catalog_apply, saves_visit_no_more_rows_in_a_larger_store)
{
    int small = mean_instructions_to_save(8);
    for (int64_t step = 16; step < 128; step++)
        save_and_rotate(step);
    int large = mean_instructions_to_save(128);
    cr_assert(small > 0 && large <= small, "%d instructions, then %d", small, large);
    commit_changes(db, 1);
}

static int instructions_to_remove(struct catalog_checkpoint checkpoint)
{
    count_from_zero();
    put_removed(checkpoint);
    return instructions;
}

Test(catalog_apply, a_removal_visits_no_more_rows_for_a_checkpoint_of_more_chunks)
{
    int small = instructions_to_remove(put_with_chunks(1, 0, 1));
    int large = instructions_to_remove(put_with_chunks(2, 1, 1000));
    cr_assert(small > 0 && large <= small, "%d instructions, then %d", small, large);
    commit_changes(db, 1);
}

Test(catalog_apply, clearing_empties_every_table)
{
    save_and_rotate(2);
    expect_ok(catalog_clear(db));
    commit_changes(db, 0);
    expect_rows(db, "SELECT * FROM _tally", "0|0;");
    ckpt_table *names;
    expect_ok(catalog_query(db, &names,
                            STATEMENT("SELECT name FROM sqlite_master WHERE type = 'table'"
                                      " AND name NOT IN ('_position', '_tally')"),
                            0));
    cr_assert_gt(ckpt_table_rows(names), 0);
    for (size_t i = 0; i < ckpt_table_rows(names); i++)
        expect_rows(db, scratch_format("SELECT 1 FROM %s", ckpt_table_get(names, i, 0)->text), "");
    ckpt_table_free(names);
}
