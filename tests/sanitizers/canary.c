/* Tests that leak and race on purpose. tests/run requires them to fail, which shows that such
 * faults are caught on this machine, where the environment could have switched a sanitizer off. */
#include "base/memory.h"
#include "base/system.h"

#include <criterion/criterion.h>

Test(canary, leaks)
{
    /* Several, since a stale register may keep one reachable. */
    for (int i = 0; i < 8; i++)
        cr_assert_not_null(mem_alloc(1, 100));
}

static void *count(void *counter)
{
    ++*(int *)counter;
    return NULL;
}

Test(canary, races)
{
    static int counters[64];
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        pthread_t thread;
        cr_assert_eq(thread_start(&thread, count, &counters[i]), CKPT_OK);
        count(&counters[i]);
        pthread_join(thread, NULL);
    }
}
