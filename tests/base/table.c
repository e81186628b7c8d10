/* Building tables and reading them through the public API. */
#include "base/table.h"
#include "tests/support/scratch.h"

#include <stdlib.h>

static const char *const columns[] = {"name", "value"};

Test(table, cells_keep_their_type_and_place)
{
    ckpt_table *table;
    char text[] = "loss";
    expect_ok(table_new(&table, columns, 2));
    table_add_text(table, text);
    table_add_real(table, 0.25);
    table_add_text(table, NULL);
    table_add_integer(table, INT64_MIN);
    text[0] = 'b';
    expect_ok(table_status(table));
    cr_assert(ckpt_table_rows(table) == 2 && ckpt_table_columns(table) == 2);
    cr_assert_str_eq(ckpt_table_column_name(table, 1), "value");
    cr_assert_str_eq(ckpt_table_get(table, 0, 0)->text, "loss");
    cr_assert_eq(ckpt_table_get(table, 0, 1)->real, 0.25);
    cr_assert_eq(ckpt_table_get(table, 1, 0)->type, CKPT_VALUE_NULL);
    cr_assert_eq(ckpt_table_get(table, 1, 1)->integer, INT64_MIN);
    cr_assert(!ckpt_table_get(table, 2, 0) && !ckpt_table_get(table, 0, 2));
    cr_assert_null(ckpt_table_column_name(table, 2));
    ckpt_table_free(table);
}

Test(table, no_table_reads_as_an_empty_one)
{
    cr_assert(ckpt_table_rows(NULL) == 0 && ckpt_table_columns(NULL) == 0);
    cr_assert(!ckpt_table_get(NULL, 0, 0) && !ckpt_table_column_name(NULL, 0));
    ckpt_table_free(NULL);
}

static void *no_memory(void *memory, size_t size)
{
    (void)memory;
    (void)size;
    return NULL;
}

Test(table, running_out_of_memory_is_remembered)
{
    ckpt_table *table;
    expect_ok(table_new(&table, columns, 1));
    ckpt_allocator_set(no_memory, free);
    table_add_null(table);
    ckpt_allocator_set(NULL, NULL);
    table_add_integer(table, 1);
    expect_error(table_status(table), CKPT_ENOMEM, "out of memory");
    cr_assert_eq(ckpt_table_rows(table), 0);
    ckpt_table_free(table);
}
