/* Building the tables of <chunkpoint/table.h>, cell by cell and row by row.
 *
 * A table remembers running out of memory, so a caller checks once with table_status. */
#ifndef BASE_TABLE_H
#define BASE_TABLE_H

#include <chunkpoint/table.h>

int table_new(ckpt_table **out, const char *const *column_names, size_t columns);
void table_add_null(ckpt_table *table);
void table_add_integer(ckpt_table *table, int64_t value);
void table_add_real(ckpt_table *table, double value);
void table_add_text(ckpt_table *table, const char *text); /* copied; NULL adds a null */
void table_add_value(ckpt_table *table, const ckpt_value *value);
void table_truncate(ckpt_table *table, size_t rows);
int table_status(const ckpt_table *table);

/* Returns `status`, or failing that the table's own. On a failure it frees the table and sets it to
 * NULL. */
int table_finish(ckpt_table **table, int status);

#endif
