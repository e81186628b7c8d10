/* Makes every sanitizer finding fail the test run.
 *
 * Criterion runs each test in a worker, and leaks are found as the worker exits, after its result
 * has been sent. Criterion ignores the exit status then, but does not ignore a crash. */
#include <stdlib.h>

#pragma GCC visibility push(default)
const char *__asan_default_options(void);
const char *__ubsan_default_options(void);
const char *__tsan_default_options(void);
#pragma GCC visibility pop

const char *__asan_default_options(void)
{
    return "abort_on_error=1:detect_leaks=1:allocator_may_return_null=1";
}

const char *__ubsan_default_options(void)
{
    return "abort_on_error=1:print_stacktrace=1";
}

const char *__tsan_default_options(void)
{
    return "abort_on_error=1:halt_on_error=1:die_after_fork=0:allocator_may_return_null=1";
}

#ifdef __SANITIZE_THREAD__
/* Criterion maps the memory that it shares with workers at 2^45 + 2^24 * rand_r(), and nearly all
 * of that range is ThreadSanitizer's. These numbers put it just below the program itself. */
__attribute__((visibility("default"))) int rand_r(unsigned *seed)
{
    return 0x351000 + (int)(++*seed % 0x100);
}
#endif
