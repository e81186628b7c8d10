/* The thread's error message. It is always one line of valid UTF-8, whatever names it quotes. */
#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[ERROR_MESSAGE_SIZE];

const char *ckpt_status_name(int status)
{
    static const char *const names[] = {
        [CKPT_OK] = "ok",
        [CKPT_EINVAL] = "invalid input",
        [CKPT_ENOMEM] = "out of memory",
        [CKPT_ENOTFOUND] = "not found",
        [CKPT_EEXISTS] = "already exists",
        [CKPT_ECORRUPT] = "damaged",
        [CKPT_ECONFLICT] = "conflict",
        [CKPT_EIO] = "storage error",
        [CKPT_ETEMPORARY] = "temporary error",
        [CKPT_ENOSPACE] = "no space",
        [CKPT_EACCESS] = "access denied",
        [CKPT_ETIMEDOUT] = "timed out",
        [CKPT_ECANCELED] = "canceled",
        [CKPT_EVERSION] = "newer format",
        [CKPT_ELIMIT] = "past a limit",
        [CKPT_EUNKNOWN] = "outcome unknown",
        [CKPT_EFORKED] = "inherited through fork",
        [CKPT_EPENDING] = "still running",
        [CKPT_EUNSUPPORTED] = "unsupported",
        [CKPT_EDEVICE] = "GPU failure",
        [CKPT_EPICKLED] = "pickled",
        [CKPT_EINCOMPLETE] = "partly done",
    };
    bool known = status >= 0 && (size_t)status < sizeof names / sizeof *names;
    return known ? names[status] : "unknown status";
}

const char *ckpt_error_message(void)
{
    return message;
}

/* The cause comes last in a message, so a long one loses its middle. */
static void set_message(const char *format, va_list args, const char *cause)
{
    char full[16 * ERROR_MESSAGE_SIZE];
    vsnprintf(full, sizeof full - sizeof message - 2, format, args); /* leaves room for the cause */
    size_t size = strlen(full);
    if (cause) {
        snprintf(full + size, sizeof full - size, ": %s", cause);
        size = strlen(full);
    }
    int half = (int)sizeof message / 2 - 4;
    if (size < sizeof message)
        memcpy(message, full, size + 1);
    else
        snprintf(message, sizeof message, "%.*s ... %.*s", half, full, half, full + size - half);
    text_make_printable(message);
}

int ckpt_error_set(int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    set_message(format, args, NULL);
    va_end(args);
    return status;
}

void error_prefix(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    set_message(format, args, message);
    va_end(args);
}

static int status_of_errno(int error)
{
    switch (error) {
    case ENOENT:
    case ENOTDIR:
        return CKPT_ENOTFOUND;
    case EEXIST:
        return CKPT_EEXISTS;
    case EACCES:
    case EPERM:
    case EROFS:
        return CKPT_EACCESS;
    case ENOSPC:
    case EDQUOT:
        return CKPT_ENOSPACE;
    case ENOMEM:
        return CKPT_ENOMEM;
    case ENAMETOOLONG:
        return CKPT_ELIMIT;
    case EIO:
    case EAGAIN:
    case EINTR:
    case EBUSY:
    case ESTALE:
    case ETIMEDOUT:
    case EMFILE:
    case ENFILE:
        return CKPT_ETEMPORARY;
    default:
        return CKPT_EIO;
    }
}

int fail_errno(int error, const char *format, ...)
{
    char cause[128];
    va_list args;
    va_start(args, format);
    set_message(format, args, strerror_r(error, cause, sizeof cause));
    va_end(args);
    return status_of_errno(error);
}

int failure_keep(struct failure *kept, int status)
{
    if (status != CKPT_OK && kept->status == CKPT_OK) {
        kept->status = status;
        memcpy(kept->message, message, sizeof message);
    }
    return status;
}

int failure_raise(const struct failure *kept)
{
    return kept->status == CKPT_OK ? CKPT_OK : fail(kept->status, "%s", kept->message);
}
