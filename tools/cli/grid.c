/* Lays out a table in terminal columns, so that wide and combining characters line up. */
#include "tools/cli/grid.h"

#include "tools/cli/failure.h"
#include "tools/cli/text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum {
    GAP = 2,
    WIDEST_COLUMN = 100 /* one huge cell pushes its own row along, and pads no other */
};

struct cell {
    char *text;
    size_t width;
    enum alignment side; /* of a heading */
};

static void push(struct grid *table, char *text, enum alignment side)
{
    if (table->count == table->capacity) {
        table->capacity = table->capacity * 2 + 64;
        table->cells = present(reallocarray(table->cells, table->capacity, sizeof *table->cells));
    }
    table->cells[table->count++] = (struct cell){text, put_plain(NULL, text), side};
}

void grid_column(struct grid *table, const char *heading, enum alignment side)
{
    push(table, present(strdup(heading)), side);
    table->columns++;
}

void grid_cell(struct grid *table, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = formatted_from(format, arguments);
    va_end(arguments);
    push(table, text, LEFT);
}

void grid_text(struct grid *table, const char *text)
{
    push(table, present(strdup(text ? text : "")), LEFT);
}

/* 0 for a column that is left out. */
static size_t column_width(const struct grid *table, size_t column)
{
    size_t widest = 1;
    bool filled = false;
    for (size_t i = column; i < table->count; i += table->columns) {
        size_t width = table->cells[i].width;
        filled |= i > column && table->cells[i].text[0];
        if (width > widest && width <= WIDEST_COLUMN)
            widest = width;
    }
    return filled || !table->hide_empty ? widest : 0;
}

static void print_row(const struct grid *table, const struct cell *row, const size_t *widths)
{
    size_t owed = 0; /* spaces wait for text to follow them, so no line ends in any */
    for (size_t i = 0; i < table->columns; i++) {
        if (widths[i] == 0)
            continue;
        size_t padding = widths[i] > row[i].width ? widths[i] - row[i].width : 0;
        bool right = table->cells[i].side == RIGHT;
        owed += right ? padding : 0;
        if (row[i].text[0]) {
            printf("%*s", (int)owed, "");
            put_plain(stdout, row[i].text);
            owed = 0;
        }
        owed += (right ? 0 : padding) + GAP;
    }
    putchar('\n');
}

void grid_finish(struct grid *table)
{
    size_t *widths = allocate(table->columns, sizeof *widths);
    for (size_t i = 0; i < table->columns; i++)
        widths[i] = column_width(table, i);
    for (size_t i = 0; i < table->count; i += table->columns)
        print_row(table, &table->cells[i], widths);
    for (size_t i = 0; i < table->count; i++)
        free(table->cells[i].text);
    free(table->cells);
    free(widths);
}
