/* A test that leaks on purpose. tests/run requires it to fail, which shows that leaks are caught on
 * this machine, where the environment could have switched LeakSanitizer off. */
#include "base/memory.h"

#include <criterion/criterion.h>

Test(canary, leaks)
{
    /* Several, since a stale register may keep one reachable. */
    for (int i = 0; i < 8; i++)
        cr_assert_not_null(mem_alloc(1, 100));
}
