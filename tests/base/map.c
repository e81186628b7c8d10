/* The hash table. */
#include "base/map.h"
#include "tests/support/scratch.h"

#include <stdlib.h>

Test(map, keys_are_bytes_and_are_copied)
{
    struct map table = {0};
    char key[] = "a\0b";
    cr_assert_null(map_get(&table, key, 3));
    expect_ok(map_put(&table, key, 3, "first"));
    expect_ok(map_put(&table, key, 3, "second"));
    expect_ok(map_mark(&table, "", 0));
    key[2] = 'c';
    cr_assert_str_eq(map_get(&table, "a\0b", 3), "second");
    cr_assert(!map_get(&table, key, 3) && !map_get(&table, key, 1) && map_get(&table, "", 0));
    map_free(&table);
    cr_assert_null(map_get(&table, "", 0));
}

static int allocations_left;

static void *scarce_resize(void *memory, size_t size)
{
    return allocations_left-- > 0 ? realloc(memory, size) : NULL;
}

Test(map, running_out_of_memory_loses_no_earlier_entry)
{
    static char values[3000];
    ckpt_allocator_set(scarce_resize, free);
    size_t added = 0;
    for (int allowed = 0; added < sizeof values; allowed++) {
        struct map table = {0};
        allocations_left = allowed;
        for (added = 0; added < sizeof values; added++)
            if (map_put(&table, &added, sizeof added, &values[added]) != CKPT_OK)
                break;
        size_t found = 0;
        while (map_get(&table, &found, sizeof found) == &values[found])
            found++;
        cr_assert_eq(found, added);
        map_free(&table);
    }
}
