/* The queue of warnings. It drops repeats, and when it is full the oldest. */
#include "engine/store/warnings.h"

#include "base/text.h"
#include "engine/store/store.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char *take_oldest_warning(ckpt_store *store)
{
    char *oldest = store->warnings[0];
    memmove(store->warnings, store->warnings + 1, --store->warning_count * sizeof oldest);
    return oldest;
}

void store_warn(ckpt_store *store, const char *format, ...)
{
    char text[ERROR_MESSAGE_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    text_make_printable(text);
    store = store->disk ? store->disk : store;
    pthread_mutex_lock(&store->lock);
    bool waiting = false;
    for (size_t i = 0; i < store->warning_count; i++)
        waiting |= strcmp(store->warnings[i], text) == 0;
    char *copy = waiting ? NULL : mem_strdup(text);
    if (copy && store->warning_count == MAX_WARNINGS)
        mem_free(take_oldest_warning(store));
    if (copy)
        store->warnings[store->warning_count++] = copy;
    pthread_mutex_unlock(&store->lock);
}

unsigned ckpt_store_next_warning(ckpt_store *store, char *text, size_t size)
{
    if (!store || store->owner != getpid() || !text)
        return 0;
    pthread_mutex_lock(&store->lock);
    char *oldest = store->warning_count > 0 ? take_oldest_warning(store) : NULL;
    pthread_mutex_unlock(&store->lock);
    if (!oldest)
        return 0;
    snprintf(text, size, "%s", oldest);
    mem_free(oldest);
    return 1;
}

void store_warn_of_advice(ckpt_store *store, ckpt_store *about)
{
    char advice[ERROR_MESSAGE_SIZE];
    if (storage_take_advice(about->storage, advice, sizeof advice))
        store_warn(store, "%s", advice);
}
