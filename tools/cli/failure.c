/* The first failure's message, and allocation that exits when memory runs out. */
#include "tools/cli/failure.h"

#include <chunkpoint/status.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static char message[2048];

void keep_failure(const char *format, ...)
{
    if (message[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
}

void forget_failure(void)
{
    message[0] = '\0';
}

int check(int ckpt_result)
{
    return ckpt_result == CKPT_OK ? DONE : failed("%s", ckpt_error_message());
}

const char *failure_message(void)
{
    return message;
}

void *present(void *allocated)
{
    if (!allocated) {
        fputs("chunkpoint: out of memory\n", stderr);
        _Exit(FAILED);
    }
    return allocated;
}

void *allocate(size_t count, size_t size)
{
    return present(calloc(count ? count : 1, size));
}

char *formatted_from(const char *format, va_list arguments)
{
    char *text = NULL;
    return present(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *formatted(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = formatted_from(format, arguments);
    va_end(arguments);
    return text;
}
