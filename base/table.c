#include "base/table.h"

#include "base/map.h"

#include <string.h>

struct ckpt_table {
    struct arena arena;
    const char **names, **keys;
    size_t columns;
    VEC(ckpt_value) cells;
    bool failed;
};

/* `repeats` has, for each key, how often it has been asked for again. */
static const char *distinct_key(ckpt_table *table, struct map *repeats, const char *name)
{
    const char *key = name;
    size_t *count = map_get(repeats, name, strlen(name) + 1);
    while (key && map_get(repeats, key, strlen(key) + 1))
        key = arena_format(&table->arena, "%s:%zu", name, ++*count);
    count = key ? arena_alloc(&repeats->arena, 1, sizeof *count) : NULL;
    return count && map_put(repeats, key, strlen(key) + 1, count) == CKPT_OK ? key : NULL;
}

int table_new(ckpt_table **out, const char *const *column_names, size_t columns)
{
    *out = NULL;
    ckpt_table *table = mem_alloc(1, sizeof *table);
    if (!table)
        return CKPT_ENOMEM;
    table->columns = columns;
    table->names = arena_alloc(&table->arena, columns, sizeof *table->names);
    table->keys = arena_alloc(&table->arena, columns, sizeof *table->keys);
    struct map repeats = {0};
    bool made = table->names && table->keys;
    for (size_t i = 0; made && i < columns; i++)
        made = (table->names[i] = arena_strdup(&table->arena, column_names[i])) &&
               (table->keys[i] = distinct_key(table, &repeats, table->names[i]));
    map_free(&repeats);
    if (!made) {
        ckpt_table_free(table);
        return CKPT_ENOMEM;
    }
    *out = table;
    return CKPT_OK;
}

static void add(ckpt_table *table, ckpt_value value)
{
    if (!table->failed && VEC_PUSH(&table->cells, value) != CKPT_OK)
        table->failed = true;
}

void table_add_null(ckpt_table *table)
{
    add(table, (ckpt_value){.type = CKPT_VALUE_NULL});
}

void table_add_integer(ckpt_table *table, int64_t value)
{
    add(table, (ckpt_value){.type = CKPT_VALUE_INTEGER, .integer = value});
}

void table_add_real(ckpt_table *table, double value)
{
    add(table, (ckpt_value){.type = CKPT_VALUE_REAL, .real = value});
}

void table_add_text(ckpt_table *table, const char *text)
{
    const char *copy = text ? arena_strdup(&table->arena, text) : NULL;
    table->failed |= text && !copy;
    add(table, (ckpt_value){.type = copy ? CKPT_VALUE_TEXT : CKPT_VALUE_NULL, .text = copy});
}

void table_add_value(ckpt_table *table, const ckpt_value *value)
{
    if (value->type == CKPT_VALUE_TEXT)
        table_add_text(table, value->text);
    else
        add(table, *value);
}

void table_truncate(ckpt_table *table, size_t rows)
{
    table->cells.count = min_u64(table->cells.count, rows * table->columns);
}

int table_status(const ckpt_table *table)
{
    return table->failed ? fail(CKPT_ENOMEM, "out of memory") : CKPT_OK;
}

int table_finish(ckpt_table **table, int status)
{
    if (status == CKPT_OK)
        status = table_status(*table);
    if (status != CKPT_OK) {
        ckpt_table_free(*table);
        *table = NULL;
    }
    return status;
}

size_t ckpt_table_rows(const ckpt_table *table)
{
    return table && table->columns ? table->cells.count / table->columns : 0;
}

size_t ckpt_table_columns(const ckpt_table *table)
{
    return table ? table->columns : 0;
}

const char *ckpt_table_column_name(const ckpt_table *table, size_t column)
{
    return column < ckpt_table_columns(table) ? table->names[column] : NULL;
}

const char *ckpt_table_column_key(const ckpt_table *table, size_t column)
{
    return column < ckpt_table_columns(table) ? table->keys[column] : NULL;
}

const ckpt_value *ckpt_table_get(const ckpt_table *table, size_t row, size_t column)
{
    if (row >= ckpt_table_rows(table) || column >= table->columns)
        return NULL;
    return &table->cells.items[row * table->columns + column];
}

void ckpt_table_free(ckpt_table *table)
{
    if (!table)
        return;
    VEC_FREE(&table->cells);
    arena_free(&table->arena);
    mem_free(table);
}
