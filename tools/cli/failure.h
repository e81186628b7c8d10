/* How the command fails. Its functions return an exit status, and the first failure's message is
 * kept until the end, so that standard error gets one line, after any warnings. */
#ifndef TOOLS_CLI_FAILURE_H
#define TOOLS_CLI_FAILURE_H

#include <stdarg.h>
#include <stddef.h>

enum {
    DONE = 0,
    FAILED = 1,
    MISUSED = 2
};

void keep_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define failed(...) (keep_failure(__VA_ARGS__), FAILED)
#define misused(...) (keep_failure(__VA_ARGS__), MISUSED)

/* Returns early on failure, for functions that hold nothing to release. */
#define NEED(call)                 \
    do {                           \
        int need_status_ = (call); \
        if (need_status_ != DONE)  \
            return need_status_;   \
    } while (0)

/* The exit status for a library call's result. */
int check(int ckpt_result);

/* Makes way for a better message. */
void forget_failure(void);

/* The kept message, or "". */
const char *failure_message(void);

/* These exit if memory has run out. Allocations are zeroed. */
void *present(void *allocated) __attribute__((returns_nonnull));
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
char *formatted(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
char *formatted_from(const char *format, va_list arguments) __attribute__((format(printf, 1, 0)));

#endif
