/* Messages: one printable line per thread, ending in the cause. */
#include "base/error.h"
#include "base/text.h"
#include "tests/support/scratch.h"

#include <errno.h>
#include <pthread.h>

Test(error, context_goes_in_front_of_the_cause)
{
    expect_error(fail_errno(ENOSPC, "cannot write %s", "p"), CKPT_ENOSPACE, "p: No space left");
    cr_assert_eq(fail_within(CKPT_EIO, "rank %d", 3), CKPT_EIO);
    ckpt_error_set(CKPT_EIO, "%s!", ckpt_error_message());
    cr_assert_str_eq(ckpt_error_message(), "rank 3: cannot write p: No space left on device!");
}

Test(error, errno_values_tell_absent_from_passing_from_lasting)
{
    cr_assert_eq(fail_errno(ENOENT, "x"), CKPT_ENOTFOUND);
    cr_assert_eq(fail_errno(EROFS, "x"), CKPT_EACCESS);
    cr_assert_eq(fail_errno(EDQUOT, "x"), CKPT_ENOSPACE);
    cr_assert_eq(fail_errno(ESTALE, "x"), CKPT_ETEMPORARY);
    cr_assert_eq(fail_errno(EBADF, "x"), CKPT_EIO);
}

Test(error, a_message_is_one_printable_line)
{
    expect_error(fail(CKPT_EINVAL, "no tensor '%s'", "a\nb\xff"), CKPT_EINVAL, "no tensor 'a?b?'");
}

Test(error, a_long_message_keeps_its_start_and_its_cause)
{
    const int lengths[] = {1024, 5000, 100000};
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        expect_error(fail_errno(EACCES, "start%*s", lengths[i], ""), CKPT_EACCESS, " ... ");
        cr_assert(text_starts_with(ckpt_error_message(), "start"));
        cr_assert_not_null(strstr(ckpt_error_message(), ": Permission denied"), "%d", lengths[i]);
    }
}

static void *fail_twice(void *kept)
{
    failure_keep(kept, CKPT_OK);
    failure_keep(kept, fail(CKPT_ECORRUPT, "first"));
    failure_keep(kept, fail(CKPT_EIO, "second"));
    return NULL;
}

Test(error, the_first_failure_can_be_carried_to_another_thread)
{
    struct failure kept = {0};
    expect_ok(failure_raise(&kept));
    ckpt_error_set(CKPT_EINVAL, "mine");
    pthread_t thread;
    cr_assert(pthread_create(&thread, NULL, fail_twice, &kept) == 0 && !pthread_join(thread, NULL));
    cr_assert_str_eq(ckpt_error_message(), "mine");
    expect_error(failure_raise(&kept), CKPT_ECORRUPT, "first");
}

Test(error, every_status_has_its_own_name)
{
    for (int status = CKPT_OK; status <= CKPT_EUNSUPPORTED; status++)
        for (int other = -1; other < status; other++)
            cr_assert_str_neq(ckpt_status_name(status), ckpt_status_name(other));
    cr_assert_str_eq(ckpt_status_name(1000), "unknown status");
}
