/* The library's tables as JSON, CSV and aligned text. */
#include "tools/cli/rows.h"

#include "tools/cli/failure.h"
#include "tools/cli/grid.h"
#include "tools/cli/json.h"
#include "tools/cli/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const ckpt_value *named(const ckpt_table *table, size_t row, const char *column)
{
    static const ckpt_value null_value;
    for (size_t i = 0; i < ckpt_table_columns(table); i++)
        if (strcmp(ckpt_table_column_name(table, i), column) == 0)
            return ckpt_table_get(table, row, i);
    return &null_value;
}

const char *row_text(const ckpt_table *table, size_t row, const char *column)
{
    return named(table, row, column)->text;
}

int64_t row_integer(const ckpt_table *table, size_t row, const char *column)
{
    return named(table, row, column)->integer;
}

bool row_is(const ckpt_table *table, size_t row, const char *column, const char *text)
{
    const char *found = row_text(table, row, column);
    return found && strcmp(found, text) == 0;
}

size_t rows_matching(const ckpt_table *table, const char *column, const char *text)
{
    size_t count = 0;
    for (size_t row = 0; row < ckpt_table_rows(table); row++)
        count += row_is(table, row, column, text);
    return count;
}

/* ---- JSON ---- */

static void emit_value(struct emitter *emitter, const char *name, const ckpt_value *value)
{
    if (value->type == CKPT_VALUE_INTEGER)
        emit_integer(emitter, name, value->integer);
    else if (value->type == CKPT_VALUE_REAL)
        emit_real(emitter, name, value->real);
    else
        emit_text(emitter, name, value->text);
}

void row_emit(struct emitter *emitter, const ckpt_table *table, size_t row, size_t first_column)
{
    for (size_t i = first_column; i < ckpt_table_columns(table); i++)
        emit_value(emitter, ckpt_table_column_key(table, i), ckpt_table_get(table, row, i));
}

void rows_emit(struct emitter *emitter, const char *name, const ckpt_table *table)
{
    emit_open(emitter, name, '[');
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        emit_open(emitter, NULL, '{');
        row_emit(emitter, table, row, 0);
        emit_close(emitter, '}');
    }
    emit_close(emitter, ']');
}

void rows_print_json(const ckpt_table *table)
{
    rows_emit(&(struct emitter){0}, NULL, table);
}

/* ---- CSV ---- */

static bool looks_like_formula(const char *text)
{
    char first = text[strspn(text, " ")];
    return first && strchr("=+-@\t\r\n", first);
}

static void put_csv_text(const char *text, bool terminal)
{
    /* Quotes tell "" from null, and keep a cell whole where ';' or a tab is the separator. */
    const char *quote = !text[0] || strpbrk(text, ",;\t\"\r\n") ? "\"" : "";
    printf("%s%s", quote, looks_like_formula(text) ? "'" : "");
    while (*text) {
        char character[5] = "";
        const char *start = text;
        if (next_character(&text) == '"')
            putchar('"');
        memcpy(character, start, (size_t)(text - start));
        if (terminal)
            put_plain(stdout, character);
        else
            fputs(character, stdout);
    }
    fputs(quote, stdout);
}

void rows_print_csv(const ckpt_table *table)
{
    bool terminal = isatty(STDOUT_FILENO);
    size_t columns = ckpt_table_columns(table);
    for (size_t i = 0; i < columns; i++) {
        put_csv_text(ckpt_table_column_name(table, i), terminal);
        fputs(i + 1 < columns ? "," : "\r\n", stdout);
    }
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        for (size_t i = 0; i < columns; i++) {
            const ckpt_value *value = ckpt_table_get(table, row, i);
            if (value->type == CKPT_VALUE_INTEGER)
                printf("%" PRId64, value->integer);
            else if (value->type == CKPT_VALUE_REAL)
                fputs(show_real(value->real).text, stdout);
            else if (value->text || columns == 1) /* readers would skip a blank line */
                put_csv_text(value->text ? value->text : "", terminal);
            fputs(i + 1 < columns ? "," : "\r\n", stdout);
        }
    }
}

/* ---- Aligned text ---- */

static enum alignment column_alignment(const ckpt_table *table, size_t column)
{
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        ckpt_value_type type = ckpt_table_get(table, row, column)->type;
        if (type != CKPT_VALUE_NULL)
            return type == CKPT_VALUE_TEXT ? LEFT : RIGHT;
    }
    return LEFT;
}

static void add_exact(struct grid *out, const ckpt_value *value)
{
    if (value->type == CKPT_VALUE_INTEGER)
        grid_cell(out, "%" PRId64, value->integer);
    else if (value->type == CKPT_VALUE_REAL)
        grid_text(out, show_real(value->real).text);
    else
        grid_text(out, value->text);
}

void rows_print_exact(const ckpt_table *table)
{
    struct grid out = {0};
    for (size_t i = 0; i < ckpt_table_columns(table); i++)
        grid_column(&out, ckpt_table_column_name(table, i), column_alignment(table, i));
    for (size_t row = 0; row < ckpt_table_rows(table); row++)
        for (size_t i = 0; i < ckpt_table_columns(table); i++)
            add_exact(&out, ckpt_table_get(table, row, i));
    grid_finish(&out);
}

/* "changed_bytes" is headed "CHANGED", as its cells carry their unit. */
static void add_heading(struct grid *out, const char *name, enum alignment alignment)
{
    char *heading = formatted("%s", strcmp(name, "bytes") == 0 ? "size" : name);
    char *suffix = strstr(heading, "_bytes");
    if (suffix)
        *suffix = '\0';
    for (char *c = heading; *c; c++)
        *c = (char)(*c == '_' ? ' ' : toupper(*c));
    grid_column(out, heading, alignment);
    free(heading);
}

static void add_friendly(struct grid *out, const char *name, const ckpt_value *value)
{
    if (value->type == CKPT_VALUE_INTEGER && strstr(name, "bytes"))
        grid_text(out, show_size((uint64_t)value->integer).text);
    else if (value->text && strcmp(name, "id") == 0)
        grid_cell(out, SHORT_ID, value->text);
    else if (value->type == CKPT_VALUE_REAL)
        grid_text(out, show_rounded(value->real).text);
    else
        add_exact(out, value);
}

void row_add_headings(struct grid *out, const ckpt_table *table, size_t first_column)
{
    for (size_t i = first_column; i < ckpt_table_columns(table); i++)
        add_heading(out, ckpt_table_column_name(table, i), column_alignment(table, i));
}

void row_add_cells(struct grid *out, const ckpt_table *table, size_t row, size_t first_column)
{
    for (size_t i = first_column; i < ckpt_table_columns(table); i++)
        add_friendly(out, ckpt_table_column_name(table, i),
                     row < ckpt_table_rows(table) ? ckpt_table_get(table, row, i)
                                                  : &(ckpt_value){0});
}

void rows_print_report(const ckpt_table *table, bool (*wanted)(const ckpt_table *, size_t row))
{
    struct grid out = {.hide_empty = true};
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        if (wanted && !wanted(table, row))
            continue;
        row_add_headings(&out, table, out.columns);
        row_add_cells(&out, table, row, 0);
    }
    grid_finish(&out);
}
