/* Failing with a message, and carrying a failure from one thread to another. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include <chunkpoint/status.h>
#include <stdbool.h>

enum {
    ERROR_MESSAGE_SIZE = 1024
};

/* Sets this thread's message and yields `status`, which must be free of side effects. The comma
 * lets static analysis see that the result is not CKPT_OK. */
#define fail(status, ...) (ckpt_error_set((status), __VA_ARGS__), (status))

/* Puts context in front of this thread's message: "context: message". */
#define fail_within(status, ...) (error_prefix(__VA_ARGS__), (status))

/* Returns early on failure, for functions that hold nothing to release. */
#define TRY(call)               \
    do {                        \
        int try_rc_ = (call);   \
        if (try_rc_ != CKPT_OK) \
            return try_rc_;     \
    } while (0)

void error_prefix(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Fails with the status that fits an errno value, and the message "context: strerror". */
int fail_errno(int error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A status with its message, detached from the thread that met it. */
struct failure {
    int status;
    char message[ERROR_MESSAGE_SIZE];
};

/* Keeps `status` and this thread's message, unless a failure is kept already. Returns `status`. */
int failure_keep(struct failure *kept, int status);

/* Makes the kept failure this thread's, and returns its status (CKPT_OK if there is none). */
int failure_raise(const struct failure *kept);

#endif
