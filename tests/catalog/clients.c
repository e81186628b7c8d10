/* Other SQLite clients, here in our process, neither hold a writer up nor suffer by one. */
#include "catalog/descriptor.h"
#include "tests/catalog/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static const char *path;
static struct catalog *db;

static void set_up(void)
{
    path = scratch_path("catalog.db");
    db = open_catalog(path);
    commit_step(db, 1);
}

static void tear_down(void)
{
    catalog_free(db);
}

TestSuite(catalog_clients, .init = set_up, .fini = tear_down);

Test(catalog_clients, an_idle_connection_sees_each_commit)
{
    sqlite3 *shell = outsider(path, "");
    for (uint8_t step = 2; step <= 4; step++) {
        commit_step(db, step);
        cr_assert_eq(count_through(shell), step);
    }
    sqlite3_close(shell);
}

Test(catalog_clients, an_open_transaction_keeps_its_snapshot_and_the_catalog_goes_on)
{
    const char *openings[] = {"BEGIN; SELECT * FROM runs", "BEGIN EXCLUSIVE",
                              "BEGIN; DELETE FROM _chunks"};
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        uint8_t step = (uint8_t)(i + 1);
        sqlite3 *shell = outsider(path, openings[i]);
        cr_assert_eq(copies_of(db, step), 1);
        commit_step(db, step + 1);
        cr_assert_eq(count_through(shell), step);
        cr_assert_eq(count_in_file(path), step + 1);
        sqlite3_exec(shell, "COMMIT", NULL, NULL, NULL);
        sqlite3_close(shell);
        cr_assert_eq(position_of(db), step + 1U);
        cr_assert_eq(copies_of(db, 1), 1);
    }
}

Test(catalog_clients, a_connection_that_is_left_on_the_old_file_gets_an_error_and_not_old_rows)
{
    sqlite3 *shell = outsider(path, "BEGIN; SELECT * FROM runs");
    commit_step(db, 2);
    cr_assert_eq(sqlite3_exec(shell, "COMMIT", NULL, NULL, NULL), SQLITE_OK);
    cr_assert_eq(sqlite3_exec(shell, "SELECT * FROM checkpoints", NULL, NULL, NULL), SQLITE_NOTADB);
    sqlite3_close(shell);
}

static int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    cr_assert_not_null(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

Test(catalog_clients, closing_handles_costs_a_reader_no_lock_and_leaks_no_descriptor)
{
    int before = count_descriptors();
    sqlite3 *shell = outsider(path, "BEGIN; SELECT * FROM _position");
    for (int i = 0; i < 10; i++) {
        struct catalog *other = open_catalog(path);
        expect_rows(other, "SELECT step FROM checkpoints", "1;");
        catalog_free(other);
    }
    cr_assert_leq(count_descriptors(), before + 2);
    commit_step(db, 2);
    cr_assert_eq(count_through(shell), 1);
    sqlite3_close(shell);
    expect_rows(db, "SELECT count(*) FROM checkpoints", "2;");
    catalog_free(open_catalog(path));
    cr_assert_eq(count_descriptors(), before);
}

Test(catalog_clients, a_file_that_was_moved_away_keeps_no_descriptor)
{
    int before = count_descriptors();
    for (uint8_t step = 2; step <= 5; step++) {
        cr_assert_eq(rename(path, scratch_path(scratch_format("backup-%d", step))), 0);
        commit_step(db, step);
    }
    cr_assert_eq(count_descriptors(), before);
}

Test(catalog_clients, a_commits_lock_lasts_when_the_file_is_closed_elsewhere)
{
    int fd = descriptor_open(path);
    cr_assert(descriptor_lock_to_write(fd, 0));
    close(open(path, O_RDONLY | O_CLOEXEC));
    cr_assert_eq(count_in_file(path), -1);
    descriptor_park(fd, path);
    cr_assert_eq(count_in_file(path), 1);
}

Test(catalog_clients, a_query_of_ours_keeps_its_pages_through_a_commit)
{
    struct pagefile held;
    expect_ok(pagefile_open_and_hold(&held, &db->files, 0));
    commit_step(db, 2);
    expect_ok(pagefile_check(&held));
    pagefile_close(&held);
}

Test(catalog_clients, a_lookup_follows_another_writer_and_takes_nothing_for_damage)
{
    struct catalog *other = open_catalog(path);
    for (uint8_t step = 2; step <= 4; step++) {
        cr_assert_eq(copies_of(db, step), 0);
        commit_step(other, step);
        cr_assert_eq(copies_of(db, step), 1);
    }
    catalog_free(other);
    cr_assert_eq(position_of(db), 4);
}

Test(catalog_clients, a_wal_in_use_is_left_to_its_client)
{
    sqlite3 *old = outsider(path, "PRAGMA journal_mode = WAL; UPDATE _checkpoints SET step = 7");
    commit_step(db, 2);
    commit_step(db, 3);
    cr_assert_eq(count_in_file(path), 2);
    cr_assert_neq(access(scratch_path("catalog.db-wal"), F_OK), 0);
    cr_assert_neq(access(scratch_path("catalog.db-shm"), F_OK), 0);
    cr_assert_eq(count_through(old), 1);
    sqlite3_close(old);
    cr_assert_eq(position_of(db), 3);
}
