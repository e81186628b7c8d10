/* Deadlines and retries, written once for every backend and every operation. */
#include "backends/call.h"

enum {
    DEFAULT_ATTEMPTS = 8,
    FIRST_DELAY_MS = 20,
    LONGEST_DELAY_MS = 5000
};

int64_t ckpt_call_remaining_ms(const ckpt_call *call)
{
    if (!call)
        return INT64_MAX;
    int64_t left = call->timeout_ms - (clock_steady_ms() - call->started_ms);
    return left > 0 ? left : 0;
}

int ckpt_call_check(const ckpt_call *call)
{
    if (!call)
        return CKPT_OK;
    TRY(cancel_check(call->cancel));
    if (ckpt_call_remaining_ms(call) > 0)
        return CKPT_OK;
    return fail(CKPT_ETIMEDOUT, "storage did not answer within %g s",
                (double)call->timeout_ms / 1000);
}

static bool out_of_patience(const ckpt_call *call, int64_t retry_ms, unsigned attempts)
{
    if (retry_ms > 0)
        return clock_steady_ms() - call->started_ms >= retry_ms;
    return attempts >= DEFAULT_ATTEMPTS;
}

/* The message still names the cause: how long we tried goes after it. */
static int give_up(int status, const ckpt_call *call, unsigned attempts)
{
    return fail(status, "%s (gave up after %u attempt%s in %.1f s)", ckpt_error_message(), attempts,
                attempts == 1 ? "" : "s", (double)(clock_steady_ms() - call->started_ms) / 1000);
}

int call_with_retries(call_attempt attempt, void *arg, int64_t timeout_ms, int64_t retry_ms,
                      const cancel_flag *cancel)
{
    TRY(cancel_check(cancel));
    ckpt_call call = {.started_ms = clock_steady_ms(),
                      .timeout_ms = timeout_ms > 0 ? timeout_ms : INT64_MAX,
                      .cancel = cancel};
    int64_t delay_ms = FIRST_DELAY_MS;
    struct failure earlier = {0};
    for (unsigned attempts = 1;; attempts++) {
        int rc = attempt(arg, &call);
        /* The deadline may cut a late attempt short, which must not hide why the others failed. */
        if (rc == CKPT_ETIMEDOUT && attempts > 1)
            return give_up(fail(rc, "%s; before that: %s", ckpt_error_message(), earlier.message),
                           &call, attempts);
        if (rc != CKPT_ETEMPORARY && rc != CKPT_EUNKNOWN)
            return rc;
        earlier.status = CKPT_OK;
        failure_keep(&earlier, rc);
        /* An attempt that starts at the deadline could not succeed. */
        if (ckpt_call_remaining_ms(&call) <= delay_ms)
            return give_up(CKPT_ETIMEDOUT, &call, attempts);
        if (out_of_patience(&call, retry_ms, attempts))
            return give_up(CKPT_EIO, &call, attempts);
        TRY(backoff_sleep(&delay_ms, LONGEST_DELAY_MS, cancel));
    }
}
