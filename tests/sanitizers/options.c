/* Makes every sanitizer finding fail the test run.
 *
 * Criterion runs each test in a worker, and leaks are found as the worker exits, after its result
 * has been sent. Criterion ignores the exit status then, but does not ignore a crash. */
#pragma GCC visibility push(default)
const char *__asan_default_options(void);
const char *__ubsan_default_options(void);
#pragma GCC visibility pop

const char *__asan_default_options(void)
{
    return "abort_on_error=1:detect_leaks=1:allocator_may_return_null=1";
}

const char *__ubsan_default_options(void)
{
    return "abort_on_error=1:print_stacktrace=1";
}
