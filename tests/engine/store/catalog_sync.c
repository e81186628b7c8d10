/* The catalog follows the log, and nothing that happens to it costs a save or a row. */
#include "tests/engine/sweeps/sample.h"
#include "tests/support/upkeep.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static ckpt_store *store;
static const char *path;

static const char rows_sql[] = "SELECT step, state, metadata, value FROM checkpoints "
                               "LEFT JOIN metrics USING (id, step) ORDER BY step";
static const char two_rows[] = "1|removed|{\"a\": 1}|0.5; 2|live|-|-";
static const char three_rows[] = "1|removed|{\"a\": 1}|0.5; 2|removed|-|-; 3|live|-|-";

static void fill_store(void)
{
    store = fixture_store("store");
    path = scratch_path("store/catalog.db");
    ckpt_run *run = open_job(store, "run", RULES(LAST(1)));
    expect_ok(save_with(run, 1,
                        (ckpt_save_options){.metrics = &(ckpt_metric){"loss", 0.5},
                                            .metric_count = 1,
                                            .metadata = "{\"a\": 1}"}));
    expect_ok(save_step(run, 2));
    expect_ok(ckpt_run_close(run));
    reopen(&store, "store");
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(catalog_sync, .init = fill_store, .fini = close_store);

static sqlite3 *connect_and_run(const char *sql)
{
    sqlite3 *db;
    cr_assert_eq(sqlite3_open_v2(path, &db, SQLITE_OPEN_READWRITE, NULL), SQLITE_OK);
    sqlite3_busy_timeout(db, 10000);
    cr_assert_eq(sqlite3_exec(db, sql, NULL, NULL, NULL), SQLITE_OK, "%s", sqlite3_errmsg(db));
    return db;
}

/* As another program sees it, with no help from the library. */
static int latest_step_in_file(void)
{
    sqlite3 *db = connect_and_run("");
    sqlite3_stmt *query;
    cr_assert_eq(sqlite3_prepare_v2(db, "SELECT latest_step FROM runs", -1, &query, NULL),
                 SQLITE_OK);
    int step = sqlite3_step(query) == SQLITE_ROW ? sqlite3_column_int(query, 0) : -1;
    sqlite3_finalize(query);
    sqlite3_close(db);
    return step;
}

static void expect_a_save_to_repair_it(void)
{
    save_steps(store, "run", 3, 3);
    reopen(&store, "store");
    cr_assert_eq(latest_step_in_file(), 3);
    expect_text(query_text(store, rows_sql), three_rows);
}

Test(catalog_sync, a_deleted_catalog_comes_back_with_the_rows_of_removed_checkpoints)
{
    unlink(path);
    expect_text(fixture_steps(store, "run"), "2");
    cr_assert_eq(latest_step_in_file(), 2);
    expect_text(query_text(store, rows_sql), two_rows);
    unlink(path); /* this time under an open handle */
    expect_a_save_to_repair_it();
}

Test(catalog_sync, garbage_in_its_place_is_replaced)
{
    ckpt_piece noise = fixture_tensor("", 64 * KIB, 1);
    scratch_write(path, noise.data, noise.size);
    expect_a_save_to_repair_it();
}

Test(catalog_sync, one_that_is_cut_short_is_replaced)
{
    cr_assert_eq(truncate(path, 3 * 4096), 0);
    expect_text(query_text(store, rows_sql), two_rows);
}

Test(catalog_sync, a_stale_one_catches_up_and_offers_no_dead_chunk)
{
    sqlite3_close(connect_and_run(scratch_format("VACUUM INTO '%s'", scratch_path("old.db"))));
    save_steps(store, "run", 3, 3);
    reopen(&store, "store");
    cr_assert_eq(rename(scratch_path("old.db"), path), 0);
    expect_text(query_text(store, rows_sql), three_rows);
    save_steps(store, "twin", 2, 2);
    expect_ok(load_step(store, "twin", 2));
}

Test(catalog_sync, the_catalog_of_another_store_is_rebuilt)
{
    ckpt_store *other = fixture_store("other");
    save_steps(other, "foreign", 1, 1);
    ckpt_store_close(other);
    cr_assert_eq(rename(scratch_path("other/catalog.db"), path), 0);
    expect_text(query_text(store, rows_sql), two_rows);
}

Test(catalog_sync, a_locked_one_blocks_neither_a_save_nor_a_query)
{
    sqlite3 *holder = connect_and_run("BEGIN EXCLUSIVE");
    save_steps(store, "run", 3, 3);
    expect_text(query_text(store, rows_sql), three_rows);
    reopen(&store, "store");
    cr_assert_eq(latest_step_in_file(), 3);
    expect_whole_and_clean("store");
    sqlite3_close(holder);
    const char *file;
    expect_ok(ckpt_store_catalog_path(&file, store));
    expect_text(file, path);
    cr_assert_eq(latest_step_in_file(), 3);
}

Test(catalog_sync, a_rebuilt_one_finds_stored_chunks_again)
{
    unlink(path);
    save_steps(store, "twin", 2, 2);
    cr_assert_eq(fixture_objects("store", "/pack-").count, 1);
}

/* Changes rows as rot would, which leaves the header and the times alone. */
static void rot(const char *sql)
{
    ckpt_store_close(store);
    char header[100];
    int fd = open(path, O_RDWR | O_CLOEXEC);
    cr_assert_eq(pread(fd, header, sizeof header, 0), (ssize_t)sizeof header);
    sqlite3_close(connect_and_run(sql));
    cr_assert_eq(pwrite(fd, header, sizeof header, 0), (ssize_t)sizeof header);
    close(fd);
    sample_vouch_for_catalog(scratch_path("store"));
    store = fixture_store("store");
}

Test(catalog_sync, a_query_is_answered_rightly_from_a_rotten_file_and_repairs_it)
{
    rot("UPDATE _checkpoints SET step = 7 WHERE step = 2");
    cr_assert_eq(latest_step_in_file(), 7);
    expect_text(query_text(store, rows_sql), two_rows);
    cr_assert_eq(latest_step_in_file(), 2);
}

Test(catalog_sync, the_file_is_sound_when_its_path_is_given_out)
{
    rot("UPDATE _checkpoints SET step = 7 WHERE step = 2");
    const char *file;
    expect_ok(ckpt_store_catalog_path(&file, store));
    cr_assert_eq(latest_step_in_file(), 2);
}

Test(catalog_sync, an_edit_under_an_open_store_changes_no_answer)
{
    const char *edits[] = {"UPDATE _metrics SET value = 9", "DELETE FROM _metadata",
                           "DROP VIEW metrics; CREATE VIEW metrics AS SELECT 1 id, 1 step, 1 value",
                           "PRAGMA journal_mode = WAL; DELETE FROM _checkpoints"};
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        sqlite3 *editor = connect_and_run(edits[i]);
        expect_text(query_text(store, rows_sql), two_rows);
        cr_assert_eq(latest_step_in_file(), 2);
        sqlite3_close(editor);
    }
}

Test(catalog_sync, a_query_is_answered_when_the_file_cannot_be_replaced)
{
    cr_assert(unlink(path) == 0 && mkdir(path, 0777) == 0);
    save_steps(store, "run", 3, 3);
    expect_text(query_text(store, rows_sql), three_rows);
}

Test(catalog_sync, verify_finds_and_repairs_a_wrong_value_and_says_nothing_of_a_sound_file)
{
    expect_ok(verify(NULL, store, NULL));
    expect_text(take_warnings(store), "");
    rot("UPDATE _metrics SET value = 0.5000000000000001");
    expect_ok(verify(NULL, store, NULL));
    cr_assert_not_null(strstr(take_warnings(store), "catalog.db did not match the log"));
    cr_assert_eq(latest_step_in_file(), 2);
    expect_text(query_text(store, "SELECT value = 0.5 FROM metrics"), "1");
}

Test(catalog_sync, a_wrong_place_of_a_chunk_is_not_taken_for_damage_to_its_pack)
{
    rot("UPDATE _chunks SET stored_size = stored_size - 1");
    save_steps(store, "twin", 2, 2);
    expect_text(take_warnings(store), "");
    expect_ok(load_step(store, "twin", 2));
}

static void expect_repair_despite(const char *rotting)
{
    ckpt_store *copy = fixture_store("copy");
    expect_ok(sync_stores(store, copy, "run@2"));
    fixture_flip(fixture_objects("copy", "/pack-").paths[0], 0);
    rot(rotting);
    expect_ok(repair(NULL, copy, store));
    expect_ok(load_step(copy, "run", 2));
    ckpt_store_close(copy);
}

Test(catalog_sync, repair_finds_a_good_copy_of_a_chunk_whose_checksum_has_rotted)
{
    expect_repair_despite("UPDATE _chunks SET checksum = randomblob(16)");
}

Test(catalog_sync, repair_finds_a_good_copy_of_a_chunk_whose_place_has_rotted)
{
    expect_repair_despite("UPDATE _chunks SET stored_size = stored_size - 1");
}
