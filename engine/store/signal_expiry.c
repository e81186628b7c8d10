/* Removing the signals that are older than an hour. */
#include "engine/store/signal_expiry.h"

#include "base/text.h"

#include <string.h>

enum {
    SIGNAL_LIFE_MS = 60 * 60 * 1000
};

struct expiry {
    struct arena arena;
    VEC(const char *) keys;
};

static int note_signal(void *arg, const char *key, uint64_t size)
{
    (void)size;
    struct expiry *expiry = arg;
    const char *copy = arena_strdup(&expiry->arena, key);
    return copy ? VEC_PUSH(&expiry->keys, copy) : CKPT_ENOMEM;
}

static bool is_signal_key(const char *key)
{
    static const char *const names[] = {SIGNAL_HELLO, SIGNAL_NODE, SIGNAL_BEGIN, SIGNAL_OUTCOME};
    struct uid save;
    if (!text_to_bytes(&save, sizeof save, key + strlen(KEY_SIGNALS)))
        return false;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(key, key_of_signal(save, names[i]).text) == 0)
            return true;
    return false;
}

/* A damaged signal has no age, and is of no use to anyone. Whatever else lies in the folder is not
 * ours to delete. */
static bool has_expired(ckpt_store *store, const char *key, const cancel_flag *cancel)
{
    if (!is_signal_key(key))
        return false;
    struct buffer object = {0};
    struct cursor in;
    int rc = storage_get_all(store->storage, key, SIGNAL_SIZE_HINT, 16 * MIB, &object, cancel);
    if (rc == CKPT_OK)
        rc = envelope_open(&in, &object, OBJECT_SIGNAL);
    bool expired = rc == CKPT_OK
                       ? clock_wall_ms() - (int64_t)cursor_varint(&in, INT64_MAX) > SIGNAL_LIFE_MS
                       : rc == CKPT_ECORRUPT;
    buffer_free(&object);
    return expired;
}

int signal_remove_old(ckpt_store *store, const cancel_flag *cancel)
{
    struct expiry expiry = {0};
    int rc = storage_list(store->storage, KEY_SIGNALS, "", note_signal, &expiry, cancel);
    VEC_EACH (key, &expiry.keys)
        if (rc == CKPT_OK && has_expired(store, *key, cancel))
            rc = storage_remove(store->storage, key, 1, cancel);
    VEC_FREE(&expiry.keys);
    arena_free(&expiry.arena);
    return rc;
}
