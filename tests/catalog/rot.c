/* Whatever is wrong with a page, nothing is read from it, and the file is built again. */
#include "tests/catalog/fixture.h"

#include <fcntl.h>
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

TestSuite(catalog_rot, .init = set_up, .fini = tear_down);

struct contents {
    uint8_t bytes[64 * PAGE_BYTES];
    size_t size;
};

static void read_whole(struct contents *into, const char *file)
{
    int fd = open(file, O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, into->bytes, sizeof into->bytes);
    cr_assert(size > 0 && (size_t)size < sizeof into->bytes);
    into->size = (size_t)size;
    close(fd);
}

/* As rot does, which leaves no sign in the file's stamp. */
static void write_silently(const struct contents *harmed)
{
    scratch_write(path, harmed->bytes, harmed->size);
    struct pagefile pagefile;
    int lock;
    expect_ok(files_lock(&db->files, &lock, 0));
    expect_ok(pagefile_open_and_hold(&pagefile, &db->files, 0));
    expect_ok(pagefile_seal(&pagefile, lock));
    pagefile_close(&pagefile);
    files_unlock(lock);
}

static void rot_table(const char *table)
{
    static struct contents file;
    int64_t page;
    expect_ok(connection_integer(&db->writer, &page,
                                 "SELECT rootpage FROM sqlite_master WHERE name = ?",
                                 WITH(AS_TEXT(table))));
    catalog_free(db);
    db = open_catalog(path);
    read_whole(&file, path);
    file.bytes[page * PAGE_BYTES - 1] ^= 1;
    write_silently(&file);
}

/* Through tables, indexes and views. */
static const char question[] =
    "SELECT step, (SELECT count(*) FROM _chunks), (SELECT id FROM checkpoints WHERE id = '02'),"
    " (SELECT max(step) FROM checkpoints WHERE run = 'sft') FROM checkpoints ORDER BY +step";

static bool is_refused_or_right(void)
{
    ckpt_table *table;
    int rc = catalog_query(db, &table, STATEMENT(question), 0);
    if (rc == CKPT_OK)
        cr_assert_str_eq(table_as_text(table), "1|2|02|2;2|2|02|2;");
    else
        expect_error(rc, CKPT_ECORRUPT, "is damaged");
    ckpt_table_free(table);
    return rc != CKPT_OK;
}

Test(catalog_rot, a_wrong_bit_or_an_old_version_of_any_page_changes_no_answer)
{
    static struct contents old, good, harmed;
    read_whole(&old, path);
    commit_step(db, 2);
    read_whole(&good, path);
    cr_assert(old.size == good.size && !is_refused_or_right());
    size_t flips_met = 0, old_pages_met = 0;
    for (size_t start = 0; start < good.size; start += PAGE_BYTES) {
        harmed = good;
        harmed.bytes[start + PAGE_BYTES - 2] ^= 1;
        write_silently(&harmed);
        flips_met += is_refused_or_right();
        memcpy(harmed.bytes + start, old.bytes + start, PAGE_BYTES);
        write_silently(&harmed);
        old_pages_met += is_refused_or_right();
    }
    cr_assert(flips_met >= 5 && old_pages_met >= 5, "%zu and %zu", flips_met, old_pages_met);
}

Test(catalog_rot, an_old_file_is_refused_with_or_without_its_checksums)
{
    static struct contents old, old_sums;
    read_whole(&old, path);
    read_whole(&old_sums, db->files.lock);
    commit_step(db, 2);
    ckpt_table *table;
    write_silently(&old);
    expect_error(catalog_query(db, &table, STATEMENT(question), 2), CKPT_ECORRUPT, path);
    scratch_write(db->files.lock, old_sums.bytes, old_sums.size);
    expect_error(catalog_query(db, &table, STATEMENT(question), 2), CKPT_ECONFLICT, "put back");
    cr_assert_eq(position_of(db), 1);
}

Test(catalog_rot, wrong_checksums_are_damage)
{
    static struct contents sums;
    read_whole(&sums, db->files.lock);
    sums.bytes[sums.size - 1] ^= 1;
    scratch_write(db->files.lock, sums.bytes, sums.size);
    ckpt_table *table;
    expect_error(catalog_query(db, &table, STATEMENT("SELECT 1"), 0), CKPT_ECORRUPT, "checksums");
    cr_assert_eq(position_of(db), 0);
}

Test(catalog_rot, a_file_that_failed_a_query_is_replaced_and_only_once)
{
    rot_table("_checkpoints");
    ckpt_table *table;
    expect_error(catalog_query(db, &table, STATEMENT("SELECT * FROM checkpoints"), 0),
                 CKPT_ECORRUPT, path);
    commit_step(db, 1);
    cr_assert_eq(position_of(db), 1);
    expect_rows(db, "SELECT step FROM checkpoints", "1;");
}

Test(catalog_rot, a_file_that_failed_a_lookup_is_replaced)
{
    rot_table("_chunks");
    cr_assert_eq(position_of(db), 1);
    cr_assert_eq(copies_of(db, 1), 0);
    cr_assert_eq(position_of(db), 0);
}

Test(catalog_rot, lookups_leave_a_damaged_file_unread_until_somebody_repairs_it)
{
    cr_assert_eq(truncate(path, 0), 0);
    struct catalog_chunk chunk = made_up_chunk(1, 0);
    struct catalog_hit hit;
    size_t count;
    expect_error(catalog_find_chunk(&count, db, &chunk, &hit, 1), CKPT_ECORRUPT, "page 1");
    expect_error(catalog_find_chunk(&count, db, &chunk, &hit, 1), CKPT_ECORRUPT, "still");
    struct catalog *other = open_catalog(path);
    commit_step(other, 1);
    catalog_free(other);
    cr_assert_eq(copies_of(db, 1), 1);
}

Test(catalog_rot, a_file_that_failed_a_change_is_replaced)
{
    rot_table("_tags");
    cr_assert_eq(begin_changes(db), 1);
    expect_error(catalog_end(db, NULL, catalog_put_run(db, "sft", 1)), CKPT_ECORRUPT, path);
    cr_assert_eq(position_of(db), 0);
}

Test(catalog_rot, a_draft_that_was_harmed_is_not_taken_for_good)
{
    static char metadata[20 * MIB]; /* more than SQLite keeps in memory */
    memset(metadata, 'a', sizeof metadata - 1);
    struct catalog_checkpoint row = live_row("big", "sft", 2);
    row.metadata = metadata;
    struct catalog_position position = {.number = begin_changes(db)};
    expect_ok(catalog_put_checkpoint(db, &row));
    cr_assert_eq(count_in_file(path), 1, "clients read on during a large transaction");
    cr_assert_eq(truncate(db->files.draft, 0), 0);
    expect_error(catalog_end(db, &position, CKPT_OK), CKPT_ECORRUPT, "is damaged");
    cr_assert_eq(count_in_file(path), -1, "a half-written file gives an error, and no rows");
    commit_step(db, 3);
    cr_assert_eq(count_in_file(path), 1);
}
