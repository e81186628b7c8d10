/* A user's statement can read, and do nothing else. */
#include "tests/catalog/fixture.h"

#include <unistd.h>

static struct catalog *db;

static void set_up(void)
{
    db = open_catalog(scratch_path("catalog.db"));
    commit_step(db, 1);
}

static void tear_down(void)
{
    catalog_free(db);
}

TestSuite(catalog_query, .init = set_up, .fini = tear_down);

static void expect_refusal(struct catalog *from, const char *sql, int status, const char *words)
{
    ckpt_table *table;
    scratch_check_status(catalog_query(from, &table, STATEMENT(sql), 0), status, words, sql,
                         __FILE__, __LINE__);
    cr_assert_null(table);
}

Test(catalog_query, values_keep_their_types_and_bytes_become_hex)
{
    expect_rows(db, "SELECT 1, 2.5, NULL, 'é', '', x'00ff', x''", "1|2.5|null|é||00ff|;");
    expect_rows(db, "SELECT CAST(x'61ff' AS TEXT), 'a' || char(0) || 'b'", "61ff|610062;");
}

Test(catalog_query, an_empty_result_still_names_its_columns)
{
    ckpt_table *table;
    expect_ok(
        catalog_query(db, &table, STATEMENT("SELECT run, step AS at FROM checkpoints WHERE 0"), 0));
    cr_assert_eq(ckpt_table_rows(table), 0);
    cr_assert_str_eq(ckpt_table_column_name(table, 1), "at");
    ckpt_table_free(table);
}

Test(catalog_query, the_whole_reading_language_works)
{
    expect_rows(db, "-- steps\nSELECT step FROM checkpoints; /* done */ ;\n", "1;");
    expect_rows(db, "SELECT key, value FROM json_each('{\"lr\": 0.5}')", "lr|0.5;");
    expect_rows(db, "SELECT rank() OVER (ORDER BY step) FROM checkpoints", "1;");
    expect_rows(db,
                "WITH n(i) AS (VALUES(1) UNION SELECT i + 1 FROM n WHERE i < 3) SELECT i FROM n",
                "1;2;3;");
    expect_rows(db, "PRAGMA table_info(policies)", "0|run|TEXT|0|null|0;1|rule|TEXT|0|null|0;");
}

static void expect_read_only(struct catalog *from)
{
    const char *other = scratch_path("other.db");
    const char *statements[] = {"DELETE FROM _checkpoints",
                                "WITH x AS (SELECT 1) UPDATE _checkpoints SET step = 9",
                                "INSERT INTO _runs VALUES('x', 1) RETURNING name",
                                "DROP VIEW metrics",
                                "CREATE TEMP TABLE t(x)",
                                "PRAGMA user_version = 5",
                                "PRAGMA writable_schema = ON",
                                "PRAGMA journal_mode = DELETE",
                                "PRAGMA hard_heap_limit = 1",
                                "SELECT * FROM pragma_optimize",
                                "BEGIN",
                                "ANALYZE",
                                "VACUUM",
                                "SELECT load_extension('absent')",
                                scratch_format("VACUUM INTO '%s'", other),
                                scratch_format("ATTACH '%s' AS other", other)};
    for (size_t i = 0; i < COUNT_OF(statements); i++)
        expect_refusal(from, statements[i], CKPT_EINVAL, "read-only");
    expect_refusal(from, "UPDATE sqlite_master SET sql = ''", CKPT_EINVAL, "may not be modified");
    expect_refusal(from, "DELETE FROM checkpoints", CKPT_EINVAL, "cannot modify");
    cr_assert_neq(access(other, F_OK), 0);
    commit_step(from, 2);
    expect_rows(from, "SELECT step FROM checkpoints ORDER BY step", "1;2;");
}

Test(catalog_query, nothing_can_be_changed)
{
    expect_read_only(db);
}

Test(catalog_query, nothing_can_be_changed_through_a_private_catalogs_one_connection)
{
    struct catalog *private = open_catalog(NULL);
    commit_step(private, 1);
    expect_read_only(private);
    catalog_free(private);
}

Test(catalog_query, a_query_is_exactly_one_statement)
{
    expect_refusal(db, " ; -- nothing", CKPT_EINVAL, "empty");
    expect_refusal(db, "SELECT 1; SELECT 2", CKPT_EINVAL, "one statement");
    expect_refusal(db, "SELECT 1; junk", CKPT_EINVAL, "one statement");
    expect_refusal(db, "SELECT 1; DELETE FROM _checkpoints", CKPT_EINVAL, "read-only");
}

Test(catalog_query, a_mistake_is_explained_and_is_not_taken_for_damage)
{
    expect_refusal(db, "SELECT * FROM metric", CKPT_EINVAL, "checkpoints, metrics, best, tags");
    expect_refusal(db, "SELECT loss FROM metrics", CKPT_EINVAL, "column: loss (the views are");
    expect_refusal(db, "SELEC 1", CKPT_EINVAL, "syntax error");
    expect_refusal(db, "SELECT json('{')", CKPT_EINVAL, "malformed JSON");
    expect_refusal(db, "SELECT 1 LIMIT 'x'", CKPT_EINVAL, "mismatch");
    expect_refusal(db, "SELECT * FROM runs WHERE name = ?", CKPT_EINVAL, "parameter");
    expect_refusal(db, "SELECT 1 AS \"\xff\"", CKPT_EINVAL, "UTF-8");
    cr_assert_eq(begin_changes(db), 1);
    commit_changes(db, 1);
}

Test(catalog_query, an_endless_result_is_refused)
{
    expect_refusal(db,
                   "WITH n(i) AS (VALUES(1) UNION ALL SELECT i FROM n)"
                   " SELECT zeroblob(1000000) FROM n",
                   CKPT_ELIMIT, "256 MiB");
    expect_refusal(db, "SELECT zeroblob(1000000000)", CKPT_ELIMIT, "too big");
}
