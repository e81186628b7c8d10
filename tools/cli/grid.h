/* An aligned table for people, on standard output. Add the columns, then the cells row by row. */
#ifndef TOOLS_CLI_GRID_H
#define TOOLS_CLI_GRID_H

#include <stdbool.h>
#include <stddef.h>

enum alignment {
    LEFT,
    RIGHT
};

/* Starts zeroed. */
struct grid {
    struct cell *cells; /* the headings are the first row */
    size_t count, capacity;
    size_t columns;
    bool hide_empty; /* leave out columns that have nothing below the heading */
};

void grid_column(struct grid *grid, const char *heading, enum alignment alignment);
void grid_cell(struct grid *grid, const char *format, ...) __attribute__((format(printf, 2, 3)));
void grid_text(struct grid *grid, const char *text);

/* Prints it, through put_plain, and frees it. */
void grid_finish(struct grid *grid);

#endif
