/* Tables: the rows that queries and reports return.
 *
 * A later release may add columns at the end of a report, and never removes or moves one. A table
 * does not change once returned, so threads may share it. */
#ifndef CHUNKPOINT_TABLE_H
#define CHUNKPOINT_TABLE_H

#include <chunkpoint/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ckpt_table ckpt_table;

typedef enum ckpt_value_type {
    CKPT_VALUE_NULL = 0,
    CKPT_VALUE_INTEGER = 1,
    CKPT_VALUE_REAL = 2,
    CKPT_VALUE_TEXT = 3
} ckpt_value_type;

typedef struct ckpt_value {
    ckpt_value_type type;
    int64_t integer;
    double real;
    const char *text; /* NULL unless the type is text */
} ckpt_value;

CKPT_API size_t ckpt_table_rows(const ckpt_table *table);
CKPT_API size_t ckpt_table_columns(const ckpt_table *table);

/* These return memory that the table owns, or NULL for an index out of range. */
CKPT_API const char *ckpt_table_column_name(const ckpt_table *table, size_t column);
CKPT_API const ckpt_value *ckpt_table_get(const ckpt_table *table, size_t row, size_t column);

/* The name, made distinct as "name:1", "name:2" and so on where a query repeats it. */
CKPT_API const char *ckpt_table_column_key(const ckpt_table *table, size_t column);

CKPT_API void ckpt_table_free(ckpt_table *table);

#ifdef __cplusplus
}
#endif
#endif
