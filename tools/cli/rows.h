/* Reads the library's tables by column name, and prints them on standard output. */
#ifndef TOOLS_CLI_ROWS_H
#define TOOLS_CLI_ROWS_H

#include "tools/cli/grid.h"
#include "tools/cli/json.h"

#include <chunkpoint/table.h>
#include <stdbool.h>

/* NULL or 0 for a null. */
const char *row_text(const ckpt_table *table, size_t row, const char *column);
int64_t row_integer(const ckpt_table *table, size_t row, const char *column);

bool row_is(const ckpt_table *table, size_t row, const char *column, const char *text);
size_t rows_matching(const ckpt_table *table, const char *column, const char *text);

/* An array of objects. */
void rows_print_json(const ckpt_table *table);
void rows_emit(struct emitter *emitter, const char *name, const ckpt_table *table);

/* For adding a table's columns, from one on, to an open object or to another table. Past the last
 * row, the cells are empty. */
void row_emit(struct emitter *emitter, const ckpt_table *table, size_t row, size_t first_column);
void row_add_headings(struct grid *out, const ckpt_table *table, size_t first_column);
void row_add_cells(struct grid *out, const ckpt_table *table, size_t row, size_t first_column);

void rows_print_csv(const ckpt_table *table);

/* An aligned table of the exact values, for a user's query. */
void rows_print_exact(const ckpt_table *table);

/* An aligned table for one of the library's reports, with rounded sizes, short ids and no empty
 * columns. It has the rows that `wanted` accepts, or with NULL all; without any it prints nothing.
 */
void rows_print_report(const ckpt_table *table, bool (*wanted)(const ckpt_table *, size_t row));

#endif
