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
    enum alignment alignment; /* of a heading */
};

static void push(struct grid *grid, char *text, enum alignment alignment)
{
    if (grid->count == grid->capacity) {
        grid->capacity = grid->capacity * 2 + 64;
        grid->cells = present(reallocarray(grid->cells, grid->capacity, sizeof *grid->cells));
    }
    grid->cells[grid->count++] = (struct cell){text, put_plain(NULL, text), alignment};
}

void grid_column(struct grid *grid, const char *heading, enum alignment alignment)
{
    push(grid, present(strdup(heading)), alignment);
    grid->columns++;
}

void grid_cell(struct grid *grid, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = formatted_from(format, arguments);
    va_end(arguments);
    push(grid, text, LEFT);
}

void grid_text(struct grid *grid, const char *text)
{
    push(grid, present(strdup(text ? text : "")), LEFT);
}

/* 0 for a column that is left out. */
static size_t column_width(const struct grid *grid, size_t column)
{
    size_t widest = 1;
    bool filled = false;
    for (size_t i = column; i < grid->count; i += grid->columns) {
        size_t width = grid->cells[i].width;
        filled |= i > column && grid->cells[i].text[0];
        if (width > widest && width <= WIDEST_COLUMN)
            widest = width;
    }
    return filled || !grid->hide_empty ? widest : 0;
}

static void print_row(const struct grid *grid, const struct cell *row, const size_t *widths)
{
    size_t padding_due = 0; /* spaces wait for text to follow them, so no line ends in any */
    for (size_t i = 0; i < grid->columns; i++) {
        if (widths[i] == 0)
            continue;
        size_t padding = widths[i] > row[i].width ? widths[i] - row[i].width : 0;
        bool right = grid->cells[i].alignment == RIGHT;
        padding_due += right ? padding : 0;
        if (row[i].text[0]) {
            printf("%*s", (int)padding_due, "");
            put_plain(stdout, row[i].text);
            padding_due = 0;
        }
        padding_due += (right ? 0 : padding) + GAP;
    }
    putchar('\n');
}

void grid_finish(struct grid *grid)
{
    size_t *widths = allocate(grid->columns, sizeof *widths);
    for (size_t i = 0; i < grid->columns; i++)
        widths[i] = column_width(grid, i);
    for (size_t i = 0; i < grid->count; i += grid->columns)
        print_row(grid, &grid->cells[i], widths);
    for (size_t i = 0; i < grid->count; i++)
        free(grid->cells[i].text);
    free(grid->cells);
    free(widths);
}
