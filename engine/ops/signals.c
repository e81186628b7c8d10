#include "engine/ops/signals.h"

#include "base/text.h"

#include <inttypes.h>
#include <string.h>

enum {
    SIGNAL_SIZE_HINT = 4096,
    LONGEST_POLL_MS = 250,
    CANCEL_GRACE_MS = 2000,
    LOG_POLL_MS = 500,
    SIGNAL_LIFE_MS = 60 * 60 * 1000
};

/* Polling slows with the wait, so it adds a small share to it and costs few requests. */
static int64_t poll_limit_ms(int64_t waited_ms)
{
    return (int64_t)min_u64((uint64_t)waited_ms / 16 + 2, LONGEST_POLL_MS);
}

static int put_signal(ckpt_store *store, uid save, const char *name, buffer *object)
{
    int rc = envelope_seal(object);
    if (rc == CKPT_OK)
        rc = storage_put(store->io, key_of_signal(save, name).text,
                         &(ckpt_bytes){object->data, object->size}, 1, CKPT_PUT_ESSENTIAL, NULL);
    buffer_free(object);
    return rc;
}

static buffer begin_signal(void)
{
    buffer object = {0};
    envelope_begin(&object, OBJECT_SIGNAL);
    buffer_put_varint(&object, (uint64_t)clock_wall_ms());
    return object;
}

int signal_send(const transaction *change, const char *name, bool ended, int status)
{
    const ticket *pass = &change->pass;
    const char *message = status == CKPT_OK ? "" : ckpt_error_message();
    buffer object = begin_signal();
    buffer_put_varint(&object, ended);
    buffer_put_varint(&object, (uint64_t)status);
    buffer_put_text(&object, message);
    buffer_put(&object, &change->wish.stands_for, sizeof(uid));
    buffer_put_varint(&object, pass->began_at);
    buffer_put_varint(&object, pass->may_reuse);
    buffer_put_varint(&object, pass->live_count);
    buffer_put(&object, pass->live, pass->live_count * sizeof(uid));
    size_t damaged = ended ? 0 : pass->damaged.count;
    buffer_put_varint(&object, damaged);
    buffer_put(&object, pass->damaged.items, damaged * sizeof(location));
    return put_signal(change->store, change->wish.save, name, &object);
}

static int decode_ticket(ticket *pass, cursor *in)
{
    pass->began_at = cursor_varint(in, INT64_MAX);
    pass->may_reuse = cursor_varint(in, 1);
    pass->live_count = cursor_varint(in, MAX_WITNESSES);
    cursor_get(in, pass->live, pass->live_count * sizeof(uid));
    for (size_t left = cursor_varint(in, in->left / sizeof(location)); left > 0; left--) {
        location place;
        cursor_get(in, &place, sizeof place);
        TRY(VEC_PUSH(&pass->damaged, place));
    }
    return cursor_finish(in);
}

static int decode_signal(bool *ended, transaction *change, const buffer *object)
{
    cursor in;
    TRY(envelope_open(&in, object, OBJECT_SIGNAL));
    cursor_varint(&in, INT64_MAX);
    bool is_end = cursor_varint(&in, 1);
    int status = (int)cursor_varint(&in, INT32_MAX);
    const char *message = cursor_text(&in, change->wish.memory);
    cursor_get(&in, &change->wish.stands_for, sizeof(uid));
    if (!is_end)
        return decode_ticket(&change->pass, &in);
    if (in.status != CKPT_OK)
        return cursor_finish(&in);
    *ended = true;
    change->committed = status == CKPT_OK && !uid_is_set(change->wish.stands_for);
    return status == CKPT_OK ? CKPT_OK : fail(status, "%s", message);
}

/* When rank 0's heartbeat last changed. It is looked at several times within the timeout: rank 0
 * gives up on a dead rank after the same timeout, and stops beating before it can say so. */
typedef struct pulse {
    int64_t beat, changed_ms, checked_ms;
} pulse;

static int check_pulse(pulse *seen, transaction *change, const cancel_flag *cancel)
{
    int64_t timeout_ms = change->store->options.timeout_ms, now = clock_steady_ms();
    if (now - seen->checked_ms < timeout_ms / 4)
        return CKPT_OK;
    int64_t before = seen->beat;
    TRY(heartbeat_latest(&seen->beat, change->store->io, change->wish.save, cancel));
    seen->checked_ms = now;
    if (seen->beat != before)
        seen->changed_ms = now;
    if (now - seen->changed_ms < timeout_ms)
        return CKPT_OK;
    return fail(CKPT_ETIMEDOUT, "rank 0 has been silent for %.1f s", (double)timeout_ms / 1e3);
}

/* Polls for as long as rank 0 is alive. A cancel counts only after `grace_ms`. */
static int await_signal(bool *ended, transaction *change, const char *name, int64_t grace_ms)
{
    object_key key = key_of_signal(change->wish.save, name);
    int64_t started = clock_steady_ms(), delay_ms = 1;
    pulse seen = {.changed_ms = started, .checked_ms = started};
    buffer object = {0};
    int rc = CKPT_OK;
    for (bool found = false; rc == CKPT_OK && !found;) {
        int64_t waited_ms = clock_steady_ms() - started;
        const cancel_flag *cancel = waited_ms < grace_ms ? NULL : &change->progress->cancel;
        rc = storage_get_all(change->store->io, key.text, SIGNAL_SIZE_HINT, OBJECT_MAX_BYTES,
                             &object, cancel);
        found = rc == CKPT_OK;
        if (rc == CKPT_ENOTFOUND && (rc = check_pulse(&seen, change, cancel)) == CKPT_OK)
            rc = backoff_sleep(&delay_ms, poll_limit_ms(waited_ms), cancel);
    }
    if (rc == CKPT_OK)
        rc = decode_signal(ended, change, &object);
    buffer_free(&object);
    return rc;
}

/* A rank may write nothing before the begin, not even a note that it was canceled. So it waits a
 * little, to spare rank 0 a whole timeout. */
int signal_await_begin(bool *ended, transaction *change)
{
    return await_signal(ended, change, SIGNAL_BEGIN, CANCEL_GRACE_MS);
}

int signal_await_outcome(bool *ended, transaction *change)
{
    return await_signal(ended, change, SIGNAL_OUTCOME, 0);
}

typedef struct arrival {
    uint32_t rank;
    uint64_t size;
} arrival;

typedef struct collection {
    transaction *change;
    assembly *whole;
    pthread_mutex_t lock; /* of `whole` */
    VEC(arrival) arrived;
    size_t missing;
    uint64_t packs; /* as last counted */
} collection;

static bool has_part(const collection *parts, size_t rank)
{
    return parts->whole->top.parts[rank].size != 0;
}

static int note_object(void *arg, const char *key, uint64_t size)
{
    collection *parts = arg;
    save_object object = key_parse_save_object(key);
    parts->packs += object.kind == SAVE_PACK && object.pack.rank != 0;
    if (object.kind != SAVE_PART)
        return CKPT_OK;
    if (object.pack.rank >= parts->whole->top.part_count)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " wrote a part, but rank 0 has a world size of %zu",
                    object.pack.rank, parts->whole->top.part_count);
    if (has_part(parts, object.pack.rank))
        return CKPT_OK;
    return VEC_PUSH(&parts->arrived, (arrival){object.pack.rank, size});
}

static int add_arrival(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    collection *parts = arg;
    transaction *change = parts->change;
    arrival one = parts->arrived.items[index];
    buffer object = {0};
    int rc = storage_get_all(change->store->io, key_of_part(change->wish.save, one.rank).text,
                             one.size, OBJECT_MAX_BYTES, &object, &change->progress->cancel);
    pthread_mutex_lock(&parts->lock);
    if (rc == CKPT_OK)
        rc = assembly_add(parts->whole, one.rank, &object);
    parts->missing--;
    pthread_mutex_unlock(&parts->lock);
    buffer_free(&object);
    return rc;
}

/* Puts the ranks that have no part in front of the thread's message. */
static int blame_missing(const collection *parts, int status)
{
    buffer names = {0};
    size_t named = 0;
    for (size_t rank = 0; rank < parts->whole->top.part_count && named < 16; rank++)
        if (!has_part(parts, rank))
            buffer_printf(&names, "%srank %" PRIu32, named++ ? ", " : "",
                          assembly_writer(parts->whole, rank));
    if (named < parts->missing)
        buffer_printf(&names, " and %zu more", parts->missing - named);
    error_prefix("%s did not finish", buffer_text(&names));
    buffer_free(&names);
    return status;
}

typedef struct ending {
    uid save;
    uint64_t by; /* the log's last record, if the save had ended by then */
} ending;

static int look_for_end(void *arg, state *now)
{
    ending *asked = arg;
    asked->by = state_find_open(now, asked->save) || now->broken_at != 0 ? 0 : now->number;
    return CKPT_OK;
}

static int fail_at_abort(void *arg, uint64_t number, const record *change, const buffer *object)
{
    (void)number;
    (void)object;
    const ending *asked = arg;
    if (change && change->kind == RECORD_ABORT && uid_equal(change->save, asked->save))
        return fail(change->status, "%s", change->message);
    return CKPT_OK;
}

/* A rank that can leave neither its part nor a note aborts the save in the log, with the cause. */
static int check_still_open(const transaction *change)
{
    const cancel_flag *cancel = &change->progress->cancel;
    ending asked = {change->wish.save, 0};
    TRY(log_look(&change->store->log, look_for_end, &asked, cancel));
    if (asked.by == 0)
        return CKPT_OK;
    TRY(log_scan(change->store->io, change->pass.began_at, asked.by, fail_at_abort, &asked,
                 cancel));
    return fail(CKPT_ECONFLICT, "the save was aborted by a cleanup, a repair or a newer job");
}

static int look_for_parts(collection *parts, const char *prefix)
{
    transaction *change = parts->change;
    storage *io = change->store->io;
    parts->arrived.count = 0;
    TRY(storage_list(io, key_in_save(change->wish.save, prefix).text, "", note_object, parts,
                     &change->progress->cancel));
    return parallel_for(parts->arrived.count, storage_traits(io)->concurrency, add_arrival, parts);
}

/* A slow rank is not a dead one: the wait goes on for as long as packs or parts keep arriving.
 * There are many more packs than parts, so they are listed only a few times in each timeout. */
static int poll_parts(collection *parts)
{
    int64_t timeout_ms = parts->change->store->options.timeout_ms, delay_ms = 1;
    int64_t started = clock_steady_ms(), heard = started, counted = started, looked = started;
    for (;;) {
        int64_t now = clock_steady_ms();
        bool counts = now - counted >= timeout_ms / 4;
        uint64_t packs_before = parts->packs;
        parts->packs = counts ? 0 : packs_before;
        counted = counts ? now : counted;
        TRY(look_for_parts(parts, counts ? "" : "part-"));
        if (parts->missing == 0)
            return CKPT_OK;
        if (parts->arrived.count > 0 || parts->packs != packs_before)
            heard = now;
        if (counts && now - heard >= timeout_ms)
            return blame_missing(parts, fail(CKPT_ETIMEDOUT, "nothing was written for %.1f s",
                                             (double)timeout_ms / 1e3));
        if (now - looked >= LOG_POLL_MS) {
            TRY(check_still_open(parts->change));
            looked = now;
        }
        TRY(backoff_sleep(&delay_ms, poll_limit_ms(now - started),
                          &parts->change->progress->cancel));
    }
}

int signal_collect_parts(transaction *change, assembly *whole)
{
    collection parts = {.change = change, .whole = whole, .missing = whole->top.part_count - 1};
    pthread_mutex_init(&parts.lock, NULL);
    failure result = {0};
    failure_keep(&result, poll_parts(&parts));
    pthread_mutex_destroy(&parts.lock);
    VEC_FREE(&parts.arrived);
    /* Whoever aborts a save deletes its parts, perhaps between our listing and our read. */
    if (result.status == CKPT_ENOTFOUND) {
        TRY(log_confirm_end(&change->store->log, &change->progress->cancel));
        TRY(check_still_open(change));
    }
    return failure_raise(&result);
}

int signal_put_hello(ckpt_store *store, uid token)
{
    buffer object = begin_signal();
    return put_signal(store, token, SIGNAL_HELLO, &object);
}

int signal_find_hello(ckpt_store *store, uid token)
{
    uint64_t size;
    int rc = storage_stat(store->io, key_of_signal(token, SIGNAL_HELLO).text, &size, NULL);
    if (rc != CKPT_ENOTFOUND)
        return rc;
    return fail(CKPT_EINVAL,
                "%s is not the store that rank 0 sees: give every rank the same path on a shared "
                "filesystem or an s3:// address, or have the run gather",
                store_address(store));
}

void signal_remove(ckpt_store *store, uid save, const char *name)
{
    object_key key = key_of_signal(save, name);
    storage_remove(store->io, &(const char *){key.text}, 1, NULL);
}

typedef struct expiry {
    arena memory;
    VEC(const char *) keys;
} expiry;

static int note_signal(void *arg, const char *key, uint64_t size)
{
    (void)size;
    expiry *found = arg;
    const char *copy = arena_strdup(&found->memory, key);
    return copy ? VEC_PUSH(&found->keys, copy) : CKPT_ENOMEM;
}

static bool is_signal_key(const char *key)
{
    static const char *const names[] = {SIGNAL_HELLO, SIGNAL_BEGIN, SIGNAL_OUTCOME};
    uid save;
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
    buffer object = {0};
    cursor in;
    int rc = storage_get_all(store->io, key, SIGNAL_SIZE_HINT, 16 * MIB, &object, cancel);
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
    expiry found = {0};
    int rc = storage_list(store->io, KEY_SIGNALS, "", note_signal, &found, cancel);
    VEC_EACH (key, &found.keys)
        if (rc == CKPT_OK && has_expired(store, *key, cancel))
            rc = storage_remove(store->io, key, 1, cancel);
    VEC_FREE(&found.keys);
    arena_free(&found.memory);
    return rc;
}
