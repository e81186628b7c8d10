/* The catalog comes back from whatever happens to its files, and shares them safely. */
#include "base/pool.h"
#include "base/text.h"
#include "tests/catalog/fixture.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *path;
static struct catalog *db;

static void set_up(void)
{
    path = scratch_path("catalog.db");
    db = open_catalog(path);
}

static void tear_down(void)
{
    catalog_free(db);
}

TestSuite(catalog_files, .init = set_up, .fini = tear_down);

static void reopen(void)
{
    catalog_free(db);
    db = open_catalog(path);
}

static bool exists(const char *file)
{
    return access(file, F_OK) == 0;
}

static void expect_fresh_start(void)
{
    cr_assert_eq(position_of(db), 0);
    commit_step(db, 9);
    cr_assert(copies_of(db, 1) == 0 && copies_of(db, 9) == 1);
    reopen();
    cr_assert_eq(position_of(db), 9);
    expect_rows(db, "SELECT step FROM checkpoints", "9;");
}

static int exit_status(pid_t child)
{
    int status = -1;
    cr_assert_eq(waitpid(child, &status, 0), child);
    return status;
}

Test(catalog_files, reading_creates_nothing)
{
    ckpt_table *table;
    cr_assert_eq(copies_of(db, 1), 0);
    expect_error(catalog_query(db, &table, STATEMENT("SELECT 1"), 0), CKPT_ENOTFOUND,
                 "not been built");
    reopen();
    cr_assert(!exists(path) && !exists(db->files.lock));
}

Test(catalog_files, a_commit_lasts_and_a_failure_rolls_back)
{
    commit_step(db, 1);
    begin_changes(db);
    expect_ok(catalog_clear(db));
    expect_error(catalog_end(db, NULL, fail(CKPT_EIO, "the cause")), CKPT_EIO, "the cause");
    reopen();
    cr_assert_str_eq(ckpt_error_message(), "the cause");
    cr_assert(!exists(db->files.draft));
    cr_assert_eq(copies_of(db, 1), 1);
    cr_assert_eq(position_of(db), 1);
}

static void delete_database(void)
{
    cr_assert_eq(unlink(path), 0);
}

static void delete_everything(void)
{
    delete_database();
    unlink(db->files.draft);
    cr_assert_eq(unlink(db->files.lock), 0);
}

static void overwrite_with_garbage(void)
{
    static char garbage[20000];
    memset(garbage, 'x', sizeof garbage);
    scratch_write(path, garbage, sizeof garbage);
}

static void truncate_database(void)
{
    cr_assert_eq(truncate(path, 1000), 0);
}

static void empty_database(void)
{
    cr_assert_eq(truncate(path, 0), 0);
}

static void replace_with_another_database(void)
{
    const char *other = scratch_path("other.db");
    sqlite3_close(outsider(other, "CREATE TABLE checkpoints(x)"));
    cr_assert_eq(rename(other, path), 0);
}

static void empty_lock(void)
{
    cr_assert_eq(truncate(db->files.lock, 0), 0);
}

static void replace_with_pipe(void)
{
    cr_assert(unlink(path) == 0 && mkfifo(path, 0666) == 0);
}

static void switch_to_wal(void)
{
    sqlite3_close(outsider(path, "PRAGMA journal_mode = WAL"));
}

static void drop_a_table(void)
{
    sqlite3_close(outsider(path, "DROP TABLE _position"));
}

static void (*const mishaps[])(void) = {
    delete_database,   delete_everything, overwrite_with_garbage,
    truncate_database, empty_database,    empty_lock,
    replace_with_pipe, switch_to_wal,     replace_with_another_database,
    drop_a_table};

Test(catalog_files, a_lost_or_ruined_file_is_replaced_whether_open_or_closed)
{
    for (size_t i = 0; i < 2 * COUNT_OF(mishaps); i++) {
        path = scratch_path(scratch_format("%zu.db", i));
        reopen();
        commit_step(db, 1);
        cr_assert_eq(copies_of(db, 1), 1);
        if (i % 2)
            reopen();
        mishaps[i / 2]();
        expect_fresh_start();
    }
}

Test(catalog_files, a_file_that_is_ruined_during_a_transaction_fails_only_that)
{
    for (size_t i = 0; i < COUNT_OF(mishaps); i++) {
        path = scratch_path(scratch_format("%zu.db", i));
        reopen();
        commit_step(db, 1);
        struct catalog_position position = {.number = begin_changes(db), .checksum[15] = 1};
        expect_ok(catalog_put_run(db, "sft", 1));
        mishaps[i]();
        int rc = catalog_end(db, &position, CKPT_OK);
        cr_assert(rc == CKPT_OK || rc == CKPT_ECORRUPT, "%zu: %s", i, ckpt_error_message());
        int kept = (int)position_of(db);
        commit_step(db, 2);
        cr_assert_eq(count_in_file(path), kept + 1, "%zu", i);
    }
}

Test(catalog_files, another_schema_is_replaced)
{
    commit_step(db, 1);
    begin_changes(db);
    expect_ok(connection_script(&db->writer, "PRAGMA user_version = 2"));
    commit_changes(db, 1);
    reopen();
    expect_fresh_start();
}

Test(catalog_files, a_file_that_is_touched_but_sound_is_kept)
{
    commit_step(db, 1);
    cr_assert_eq(chmod(path, 0600), 0);
    cr_assert_eq(position_of(db), 1);
}

Test(catalog_files, no_file_is_mapped)
{
    commit_step(db, 1);
    cr_assert_eq(copies_of(db, 1), 1);
    sqlite3 *shell = outsider(path, "BEGIN; SELECT * FROM runs");
    FILE *maps = fopen("/proc/self/maps", "re");
    cr_assert_not_null(maps);
    for (char line[PATH_MAX]; fgets(line, sizeof line, maps);)
        cr_assert_null(strstr(line, path), "%s", line);
    fclose(maps);
    sqlite3_close(shell);
}

Test(catalog_files, handles_on_a_replaced_file_follow_it_or_close_harmlessly)
{
    struct catalog *follower = open_catalog(path), *leaver = open_catalog(path);
    commit_step(follower, 1);
    commit_step(leaver, 2);
    cr_assert_eq(copies_of(follower, 2), 1);
    sqlite3 *shell = outsider(path, "SELECT * FROM checkpoints");
    delete_database();
    commit_step(db, 3);
    catalog_free(leaver);
    sqlite3_close(shell);
    cr_assert_eq(position_of(follower), 3);
    cr_assert(copies_of(follower, 2) == 0 && copies_of(follower, 3) == 1);
    catalog_free(follower);
    cr_assert_eq(position_of(db), 3);
}

Test(catalog_files, another_writer_is_a_conflict_and_the_catalog_can_still_be_read)
{
    commit_step(db, 1);
    struct catalog_position position;
    struct catalog *other = open_catalog(path);
    cr_assert_eq(begin_changes(other), 1);
    expect_ok(catalog_clear(other));
    expect_error(catalog_begin(db, &position, 20), CKPT_ECONFLICT, "another writer");
    expect_error(catalog_begin(other, &position, 20), CKPT_ECONFLICT, "another thread");
    cr_assert_eq(copies_of(other, 1), 1);
    expect_rows(other, "SELECT step FROM checkpoints", "1;");
    commit_changes(other, 2);
    catalog_free(other);
    cr_assert_eq(position_of(db), 2);
}

static int put_megabyte(void)
{
    static char metadata[MIB];
    memset(metadata, 'a', sizeof metadata - 1);
    struct catalog_checkpoint checkpoint = live_row("big", "sft", 1);
    checkpoint.metadata = metadata;
    struct catalog_position position;
    TRY(catalog_begin(db, &position, 1000));
    return catalog_end(db, &position, catalog_put_checkpoint(db, &checkpoint));
}

Test(catalog_files, a_failed_write_changes_nothing_and_the_next_one_works)
{
    commit_step(db, 1);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB / 2, usual.rlim_max});
    int rc = put_megabyte();
    setrlimit(RLIMIT_FSIZE, &usual);
    expect_error(rc, CKPT_EIO, path);
    commit_step(db, 2);
    expect_rows(db, "SELECT id FROM checkpoints ORDER BY id", "01;02;");
}

Test(catalog_files, a_private_catalog_works_without_files)
{
    struct catalog *private = open_catalog(NULL);
    cr_assert_eq(copies_of(private, 1), 0);
    commit_step(private, 1);
    cr_assert_eq(copies_of(private, 1), 1);
    cr_assert_eq(begin_changes(private), 1);
    cr_assert_eq(copies_of(private, 1), 0, "a lookup does not wait for the transaction");
    commit_changes(private, 1);
    catalog_free(private);
}

/* ---- Threads and processes ---- */

static int advance(struct catalog *catalog)
{
    struct catalog_position position;
    TRY(catalog_begin(catalog, &position, 60000));
    position.checksum[15] = (uint8_t)++position.number;
    return catalog_end(catalog, &position, CKPT_OK);
}

static int advance_and_find(void *arg, unsigned worker, size_t index)
{
    (void)arg, (void)worker, (void)index;
    TRY(advance(db));
    return copies_of(db, 1) == 1 ? CKPT_OK : fail(CKPT_ENOTFOUND, "a lookup missed");
}

Test(catalog_files, threads_share_a_handle)
{
    commit_step(db, 1);
    expect_ok(parallel_for(2000, 4, advance_and_find, NULL));
    cr_assert_eq(position_of(db), 2001);
}

static int advance_through_new_handles(int times)
{
    int rc = CKPT_OK;
    for (int i = 0; rc == CKPT_OK && i < times; i++) {
        struct catalog *own;
        TRY(catalog_new(&own, path));
        rc = advance(own);
        catalog_free(own);
    }
    return rc;
}

Test(catalog_files, processes_that_create_and_write_at_once_lose_nothing)
{
    pid_t children[4];
    for (size_t i = 0; i < COUNT_OF(children); i++) {
        children[i] = fork();
        if (children[i] == 0)
            _exit(advance_through_new_handles(10));
    }
    for (size_t i = 0; i < COUNT_OF(children); i++)
        cr_assert_eq(exit_status(children[i]), 0);
    cr_assert_eq(position_of(db), 40);
}

Test(catalog_files, a_writer_that_dies_leaves_its_commits_and_no_lock)
{
    pid_t child = fork();
    if (child == 0) {
        struct catalog *own;
        struct catalog_position position;
        _exit(catalog_new(&own, path) || advance(own) || catalog_begin(own, &position, 0) ||
              catalog_put_run(own, "half", 1));
    }
    cr_assert_eq(exit_status(child), 0);
    cr_assert_eq(position_of(db), 1);
    expect_rows(db, "SELECT * FROM runs", "");
}

/* In a child: the parent's handle is refused, and a new one gives `status`. */
static bool needs_a_new_handle(int status)
{
    ckpt_table *table;
    bool inherited = advance(db) == CKPT_EFORKED && copies_of(db, 1) == 0 &&
                     catalog_query(db, &table, STATEMENT("SELECT 1"), 0) == CKPT_EFORKED;
    catalog_free(db);
    return inherited && advance_through_new_handles(1) == status;
}

Test(catalog_files, a_forked_child_can_use_the_file_unless_the_parent_was_at_work)
{
    commit_step(db, 1);
    pid_t child = fork();
    if (child == 0)
        _exit(!needs_a_new_handle(CKPT_OK));
    cr_assert_eq(exit_status(child), 0);

    cr_assert_eq(begin_changes(db), 2);
    child = fork();
    if (child == 0)
        _exit(!needs_a_new_handle(CKPT_EFORKED));
    cr_assert_eq(exit_status(child), 0);
    commit_changes(db, 2);
}

/* ---- Where it lives ---- */

static const char *located(const char *folder, const char *address)
{
    char *found;
    expect_ok(catalog_locate(&found, folder, address));
    const char *kept = scratch_format("%s", found);
    mem_free(found);
    return kept;
}

Test(catalog_files, a_local_store_holds_its_catalog_and_is_never_created_for_it)
{
    const char *store = scratch_path("store");
    path = located(store, store);
    cr_assert_str_eq(path, scratch_path("store/catalog.db"));
    reopen();
    expect_error(advance(db), CKPT_ENOTFOUND, store);
    cr_assert(!exists(store));
    cr_assert_eq(mkdir(store, 0700), 0);
    expect_ok(advance(db));
}

Test(catalog_files, other_stores_have_theirs_in_the_cache_folder_from_the_first_write)
{
    setenv("HOME", scratch_path("home"), 1);
    setenv("XDG_CACHE_HOME", "relative/so/ignored", 1);
    cr_assert(text_starts_with(located(NULL, "s3://a"), scratch_path("home/.cache/chunkpoint/")));
    setenv("XDG_CACHE_HOME", scratch_path("deep/cache"), 1);
    path = located(NULL, "s3://a");
    cr_assert(text_starts_with(path, scratch_path("deep/cache/chunkpoint/")));
    cr_assert_str_eq(located(NULL, "s3://a"), path);
    cr_assert_str_neq(located(NULL, "s3://b"), path);
    cr_assert(!exists(scratch_path("deep")));
    reopen();
    expect_ok(advance(db));
    cr_assert(exists(path));

    unsetenv("HOME");
    unsetenv("XDG_CACHE_HOME");
    char *none;
    expect_error(catalog_locate(&none, NULL, "s3://a"), CKPT_ENOTFOUND, "XDG_CACHE_HOME");
}

Test(catalog_files, a_store_that_cannot_be_written_uses_the_cache_folder)
{
    const char *store = scratch_path("store");
    setenv("XDG_CACHE_HOME", scratch_path("cache"), 1);
    cr_assert_eq(mkdir(store, 0500), 0);
    bool is_root = geteuid() == 0; /* who may write anywhere */
    cr_assert(!is_root || seteuid(65534) == 0);
    const char *found = located(store, store);
    cr_assert(!is_root || seteuid(0) == 0);
    cr_assert(text_starts_with(found, scratch_path("cache/chunkpoint/")));
}
