#include "engine/ranks/signals.h"

#include <string.h>

enum {
    LONGEST_POLL_MS = 250,
    FOLLOWER_POLLS_PER_MS = 4, /* of all ranks together, about what one prefix of S3 serves */
    SLOWEST_FOLLOWER_POLL_MS = 2000,
    CANCEL_GRACE_MS = 2000,
    BEGIN_RECORD_PATIENCE_MS = 30000
};

int64_t signal_poll_limit_ms(int64_t waited_ms)
{
    return (int64_t)min_u64((uint64_t)waited_ms / 16 + 2, LONGEST_POLL_MS);
}

static int put_signal(ckpt_store *store, struct uid save, const char *name, struct buffer *object)
{
    int rc = envelope_seal(object);
    if (rc == CKPT_OK)
        rc = storage_put(store->io, key_of_signal(save, name).text,
                         &(ckpt_bytes){object->data, object->size}, 1, CKPT_PUT_ESSENTIAL, NULL);
    buffer_free(object);
    return rc;
}

static struct buffer begin_signal(void)
{
    struct buffer object = {0};
    envelope_begin(&object, OBJECT_SIGNAL);
    buffer_put_varint(&object, (uint64_t)clock_wall_ms());
    return object;
}

int signal_send(const struct transaction *change, const char *name, bool ended, int status)
{
    const struct reuse_set *pass = &change->pass;
    const char *message = status == CKPT_OK ? "" : ckpt_error_message();
    struct buffer object = begin_signal();
    buffer_put_varint(&object, ended);
    buffer_put_varint(&object, (uint64_t)status);
    buffer_put_text(&object, message);
    buffer_put(&object, &change->wish.said.facts.id, sizeof(struct uid));
    buffer_put_varint(&object, pass->began_at);
    buffer_put_varint(&object, pass->may_reuse);
    buffer_put_varint(&object, pass->live_count);
    buffer_put(&object, pass->live, pass->live_count * sizeof(struct uid));
    size_t damaged = ended ? 0 : pass->damaged.count;
    buffer_put_varint(&object, damaged);
    buffer_put(&object, pass->damaged.items, damaged * sizeof(struct location));
    return put_signal(change->store, change->wish.save, name, &object);
}

static int decode_reuse_set(struct reuse_set *pass, struct cursor *in)
{
    pass->began_at = cursor_varint(in, INT64_MAX);
    pass->may_reuse = cursor_varint(in, 1);
    pass->live_count = cursor_varint(in, MAX_CACHE_SOURCES);
    cursor_get(in, pass->live, pass->live_count * sizeof(struct uid));
    for (size_t left = cursor_varint(in, in->left / sizeof(struct location)); left > 0; left--) {
        struct location place;
        cursor_get(in, &place, sizeof place);
        TRY(VEC_PUSH(&pass->damaged, place));
    }
    return cursor_finish(in);
}

static int decode_signal(struct transaction *change, const struct buffer *object)
{
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_SIGNAL));
    cursor_varint(&in, INT64_MAX);
    bool is_end = cursor_varint(&in, 1);
    int status = (int)cursor_varint(&in, INT32_MAX);
    const char *message = cursor_text(&in, change->wish.memory);
    cursor_get(&in, &change->wish.said.facts.id, sizeof(struct uid));
    if (!is_end)
        return decode_reuse_set(&change->pass, &in);
    if (in.status != CKPT_OK)
        return cursor_finish(&in);
    transaction_learn_outcome(change, status);
    return status == CKPT_OK ? CKPT_OK : fail(status, "%s", message);
}

/* When rank 0's heartbeat last changed. It is looked at several times within the timeout: rank 0
 * gives up on a dead rank after the same timeout, and stops beating before it can say so. */
struct heartbeat_watch {
    int64_t beat, changed_ms, checked_ms;
};

static int check_heartbeat(struct heartbeat_watch *seen, struct transaction *change,
                           const cancel_flag *cancel)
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

/* The more ranks poll, the less often each does. Rank 0 takes that much longer over their parts. */
static int64_t shortest_poll_ms(const struct transaction *change)
{
    uint32_t world_size = change->wish.said.facts.world_size;
    return (int64_t)min_u64(world_size / FOLLOWER_POLLS_PER_MS + 1, SLOWEST_FOLLOWER_POLL_MS);
}

/* Polls for as long as rank 0 is alive. A cancel counts only after `grace_ms`. */
static int await_signal(struct transaction *change, const char *name, int64_t grace_ms)
{
    struct object_key key = key_of_signal(change->wish.save, name);
    int64_t started = clock_steady_ms(), shortest_ms = shortest_poll_ms(change);
    int64_t delay_ms = shortest_ms;
    struct heartbeat_watch seen = {.changed_ms = started, .checked_ms = started};
    struct buffer object = {0};
    int rc = CKPT_OK;
    for (bool found = false; rc == CKPT_OK && !found;) {
        int64_t waited_ms = clock_steady_ms() - started, limit_ms = signal_poll_limit_ms(waited_ms);
        const cancel_flag *cancel = waited_ms < grace_ms ? NULL : &change->progress->cancel;
        rc = storage_get_all(change->store->io, key.text, SIGNAL_SIZE_HINT, OBJECT_MAX_BYTES,
                             &object, cancel);
        found = rc == CKPT_OK;
        if (rc == CKPT_ENOTFOUND && (rc = check_heartbeat(&seen, change, cancel)) == CKPT_OK)
            rc = backoff_sleep(&delay_ms, limit_ms > shortest_ms ? limit_ms : shortest_ms, cancel);
    }
    if (rc == CKPT_OK)
        rc = decode_signal(change, &object);
    buffer_free(&object);
    return rc;
}

struct begin_query {
    const struct save_request *wish;
    bool open, ended;
};

static int look_for_begin(void *arg, struct state *now)
{
    struct begin_query *seen = arg;
    seen->open = state_find_open(now, seen->wish->save) != NULL;
    struct run_state *run;
    TRY(state_find_run(&run, now, seen->wish->said.run));
    seen->ended = run && run_has_ended(run, seen->wish->save);
    return CKPT_OK;
}

/* The wait is short, since a save that rank 0 refuses never shows in the log. */
static bool opens_in_log(const struct transaction *change, int64_t started_ms)
{
    const cancel_flag *cancel = &change->progress->cancel;
    int64_t patience_ms =
        (int64_t)min_u64((uint64_t)change->store->options.timeout_ms, BEGIN_RECORD_PATIENCE_MS);
    int64_t delay_ms = shortest_poll_ms(change);
    struct begin_query seen = {.wish = &change->wish};
    while (log_look(&change->store->log, look_for_begin, &seen, cancel) == CKPT_OK && !seen.open &&
           !seen.ended && clock_steady_ms() - started_ms < patience_ms &&
           backoff_sleep(&delay_ms, SLOWEST_FOLLOWER_POLL_MS, cancel) == CKPT_OK)
        continue;
    return seen.open;
}

/* A rank may write nothing before the begin, not even a note that it was canceled. So it waits a
 * little, to spare rank 0 a whole timeout. */
int signal_await_begin(struct transaction *change)
{
    int64_t started_ms = clock_steady_ms();
    struct failure result = {0};
    int rc = failure_keep(&result, await_signal(change, SIGNAL_BEGIN, CANCEL_GRACE_MS));
    if (!transaction_has_ended(change) && (rc == CKPT_OK || opens_in_log(change, started_ms)))
        transaction_learn_begin(change);
    return failure_raise(&result);
}

int signal_await_outcome(struct transaction *change)
{
    return await_signal(change, SIGNAL_OUTCOME, 0);
}

int signal_put_hello(ckpt_store *store, struct uid token)
{
    struct buffer object = begin_signal();
    return put_signal(store, token, SIGNAL_HELLO, &object);
}

int signal_find_hello(ckpt_store *store, struct uid token)
{
    uint64_t size;
    return storage_stat(store->io, key_of_signal(token, SIGNAL_HELLO).text, &size, NULL);
}

void signal_remove(ckpt_store *store, struct uid save, const char *name)
{
    struct object_key key = key_of_signal(save, name);
    storage_remove(store->io, &(const char *){key.text}, 1, NULL);
}
