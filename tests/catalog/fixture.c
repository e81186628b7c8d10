#include "tests/catalog/fixture.h"

#include "base/buffer.h"

struct catalog *open_catalog(const char *path)
{
    struct catalog *catalog;
    expect_ok(catalog_new(&catalog, path));
    return catalog;
}

uint64_t begin_changes(struct catalog *catalog)
{
    struct catalog_position position;
    expect_ok(catalog_begin(catalog, &position, 60000));
    cr_assert_eq(position.checksum[15], (uint8_t)position.number);
    return position.number;
}

void commit_changes(struct catalog *catalog, uint64_t number)
{
    struct catalog_position position = {.number = number, .checksum[15] = (uint8_t)number};
    expect_ok(catalog_end(catalog, &position, CKPT_OK));
}

struct catalog_checkpoint live_row(const char *id, const char *run, int64_t step)
{
    return (struct catalog_checkpoint){.id = id,
                                       .run = run,
                                       .step = step,
                                       .generation = 1,
                                       .state = "live",
                                       .created_ms = step * 1000,
                                       .world_size = 1,
                                       .save = "first"};
}

struct catalog_chunk made_up_chunk(uint32_t seed, uint8_t pack)
{
    struct catalog_chunk chunk = {.pack[23] = pack, .offset = seed, .stored_size = 100, .codec = 2};
    uint32_t scattered = seed * 2654435761U;
    memcpy(chunk.checksum, &scattered, sizeof scattered);
    return chunk;
}

size_t copies_of(struct catalog *catalog, uint32_t seed)
{
    struct catalog_hit hits[4];
    struct catalog_chunk chunk = made_up_chunk(seed, 0);
    size_t count;
    catalog_find_chunk(&count, catalog, &chunk, hits, COUNT_OF(hits));
    return count;
}

void commit_step(struct catalog *catalog, uint8_t step)
{
    struct catalog_checkpoint checkpoint = live_row(scratch_format("%02x", step), "sft", step);
    struct catalog_chunk chunk = made_up_chunk(step, step);
    begin_changes(catalog);
    expect_ok(catalog_put_checkpoint(catalog, &checkpoint));
    expect_ok(catalog_add_chunks(catalog, checkpoint.id, &chunk, 1));
    commit_changes(catalog, step);
}

uint64_t position_of(struct catalog *catalog)
{
    uint64_t number = begin_changes(catalog);
    commit_changes(catalog, number);
    return number;
}

sqlite3 *outsider(const char *path, const char *sql)
{
    sqlite3 *client;
    cr_assert_eq(sqlite3_open(path, &client), SQLITE_OK);
    cr_assert_eq(sqlite3_exec(client, sql, NULL, NULL, NULL), SQLITE_OK, "%s", sql);
    return client;
}

int count_through(sqlite3 *client)
{
    sqlite3_stmt *query = NULL;
    sqlite3_prepare_v2(client, "SELECT count(*) FROM checkpoints", -1, &query, NULL);
    int count = sqlite3_step(query) == SQLITE_ROW ? sqlite3_column_int(query, 0) : -1;
    sqlite3_finalize(query);
    return count;
}

int count_in_file(const char *path)
{
    sqlite3 *client;
    sqlite3_open_v2(path, &client, SQLITE_OPEN_READONLY, NULL);
    int count = count_through(client);
    sqlite3_close(client);
    return count;
}

const char *table_as_text(const ckpt_table *table)
{
    struct buffer text = {0};
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        for (size_t column = 0; column < ckpt_table_columns(table); column++) {
            const ckpt_value *value = ckpt_table_get(table, row, column);
            if (value->type == CKPT_VALUE_INTEGER)
                buffer_printf(&text, "%lld", (long long)value->integer);
            else if (value->type == CKPT_VALUE_REAL)
                buffer_printf(&text, "%g", value->real);
            else
                buffer_printf(&text, "%s", value->text ? value->text : "null");
            buffer_printf(&text, column + 1 < ckpt_table_columns(table) ? "|" : ";");
        }
    }
    const char *kept = scratch_format("%s", buffer_text(&text));
    buffer_free(&text);
    return kept;
}

const char *rows_of(struct catalog *catalog, const char *sql)
{
    ckpt_table *table;
    expect_ok(catalog_query(catalog, &table, STATEMENT(sql), 0));
    const char *text = table_as_text(table);
    ckpt_table_free(table);
    return text;
}
