/* The deadline and cancel flag of one call to a backend, and when to make the call again. */
#ifndef BACKENDS_CALL_H
#define BACKENDS_CALL_H

#include "base/system.h"

#include <chunkpoint/backend.h>

struct ckpt_call {
    int64_t started_ms, timeout_ms;
    const cancel_flag *cancel;
    _Atomic uint64_t *arrived; /* where a fetch counts its bytes, or NULL */
};

typedef int (*call_attempt)(void *arg, const ckpt_call *call);

/* Calls `attempt` until it gives something other than CKPT_ETEMPORARY or CKPT_EUNKNOWN. Giving up
 * is CKPT_ETIMEDOUT at the deadline and CKPT_EIO before it. `retry_ms` is the backend's trait. */
int call_with_retries(call_attempt attempt, void *arg, int64_t timeout_ms, int64_t retry_ms,
                      const cancel_flag *cancel);

#endif
