/* Writing, polling for and decoding the signals by which rank 0 tells the others about a save. */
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
        rc = storage_put(store->storage, key_of_signal(save, name).text,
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

int signal_send(const struct transaction *transaction, const char *name, bool ended, int status)
{
    const struct reuse_set *reuse_set = &transaction->reuse_set;
    const char *message = status == CKPT_OK ? "" : ckpt_error_message();
    struct buffer object = begin_signal();
    buffer_put_varint(&object, ended);
    buffer_put_varint(&object, (uint64_t)status);
    buffer_put_text(&object, message);
    buffer_put(&object, &transaction->request.description.summary.id, sizeof(struct uid));
    buffer_put(&object, &transaction->request.description.summary.claim, sizeof(struct uid));
    buffer_put_varint(&object, reuse_set->began_at);
    buffer_put_varint(&object, reuse_set->may_reuse);
    buffer_put_varint(&object, reuse_set->live_count);
    buffer_put(&object, reuse_set->live, reuse_set->live_count * sizeof(struct uid));
    size_t damaged = ended ? 0 : reuse_set->damaged.count;
    buffer_put_varint(&object, damaged);
    buffer_put(&object, reuse_set->damaged.items, damaged * sizeof(struct location));
    return put_signal(transaction->store, transaction->request.save, name, &object);
}

static int decode_reuse_set(struct reuse_set *reuse_set, struct cursor *in)
{
    reuse_set->began_at = cursor_varint(in, INT64_MAX);
    reuse_set->may_reuse = cursor_varint(in, 1);
    reuse_set->live_count = cursor_varint(in, MAX_CACHE_SOURCES);
    cursor_get(in, reuse_set->live, reuse_set->live_count * sizeof(struct uid));
    for (size_t left = cursor_varint(in, in->left / sizeof(struct location)); left > 0; left--) {
        struct location location;
        cursor_get(in, &location, sizeof location);
        TRY(VEC_PUSH(&reuse_set->damaged, location));
    }
    return cursor_finish(in);
}

static int decode_signal(struct transaction *transaction, const struct buffer *object)
{
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_SIGNAL));
    cursor_varint(&in, INT64_MAX);
    bool is_end = cursor_varint(&in, 1);
    int status = (int)cursor_varint(&in, INT32_MAX);
    const char *message = cursor_text(&in, transaction->request.arena);
    cursor_get(&in, &transaction->request.description.summary.id, sizeof(struct uid));
    cursor_get(&in, &transaction->request.description.summary.claim, sizeof(struct uid));
    if (!is_end)
        return decode_reuse_set(&transaction->reuse_set, &in);
    if (in.status != CKPT_OK)
        return cursor_finish(&in);
    transaction_learn_outcome(transaction, status);
    return status == CKPT_OK ? CKPT_OK : fail(status, "%s", message);
}

/* When rank 0's heartbeat last changed. It is looked at several times within the timeout: rank 0
 * gives up on a dead rank after the same timeout, and stops beating before it can say so. */
struct heartbeat_watch {
    int64_t beat, changed_ms, checked_ms;
};

static int check_heartbeat(struct heartbeat_watch *watch, struct transaction *transaction,
                           const cancel_flag *cancel)
{
    int64_t timeout_ms = transaction->store->options.timeout_ms, now = clock_steady_ms();
    if (now - watch->checked_ms < timeout_ms / 4)
        return CKPT_OK;
    int64_t before = watch->beat;
    TRY(heartbeat_latest(&watch->beat, transaction->store->storage, transaction->request.save,
                         cancel));
    watch->checked_ms = now;
    if (watch->beat != before)
        watch->changed_ms = now;
    if (now - watch->changed_ms < timeout_ms)
        return CKPT_OK;
    return fail(CKPT_ETIMEDOUT, "rank 0 has been silent for %.1f s", (double)timeout_ms / 1e3);
}

/* Rank 0 takes that much longer over their parts. */
int64_t signal_shortest_poll_ms(uint32_t world_size)
{
    return (int64_t)min_u64(world_size / FOLLOWER_POLLS_PER_MS + 1, SLOWEST_FOLLOWER_POLL_MS);
}

static int64_t shortest_poll_ms(const struct transaction *transaction)
{
    const struct summary *summary = &transaction->request.description.summary;
    return signal_shortest_poll_ms(summary->world_size /
                                   (uint32_t)max_u64(summary->share.count, 1));
}

/* Polls for as long as rank 0 is alive. A cancel counts only after `grace_ms`. */
static int await_signal(struct transaction *transaction, const char *name, int64_t grace_ms)
{
    struct object_key key = key_of_signal(transaction->request.save, name);
    int64_t started = clock_steady_ms(), shortest_ms = shortest_poll_ms(transaction);
    int64_t delay_ms = shortest_ms;
    struct heartbeat_watch watch = {.changed_ms = started, .checked_ms = started};
    struct buffer object = {0};
    int rc = CKPT_OK;
    for (bool found = false; rc == CKPT_OK && !found;) {
        int64_t waited_ms = clock_steady_ms() - started, limit_ms = signal_poll_limit_ms(waited_ms);
        const cancel_flag *cancel = waited_ms < grace_ms ? NULL : &transaction->meter->cancel;
        rc = storage_get_all(transaction->store->storage, key.text, SIGNAL_SIZE_HINT,
                             OBJECT_MAX_BYTES, &object, cancel);
        found = rc == CKPT_OK;
        if (rc == CKPT_ENOTFOUND && (rc = check_heartbeat(&watch, transaction, cancel)) == CKPT_OK)
            rc = backoff_sleep(&delay_ms, limit_ms > shortest_ms ? limit_ms : shortest_ms, cancel);
    }
    if (rc == CKPT_OK)
        rc = decode_signal(transaction, &object);
    buffer_free(&object);
    return rc;
}

struct begin_query {
    const struct save_request *request;
    bool open, ended;
};

static int look_for_begin(void *arg, struct state *state)
{
    struct begin_query *query = arg;
    query->open = state_find_open(state, query->request->save) != NULL;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->request->description.run));
    query->ended = run && run_has_ended(run, query->request->save);
    return CKPT_OK;
}

/* The wait is short, since a save that rank 0 refuses never shows in the log. */
static bool opens_in_log(const struct transaction *transaction, int64_t started_ms)
{
    const cancel_flag *cancel = &transaction->meter->cancel;
    int64_t patience_ms = (int64_t)min_u64((uint64_t)transaction->store->options.timeout_ms,
                                           BEGIN_RECORD_PATIENCE_MS);
    int64_t delay_ms = shortest_poll_ms(transaction);
    struct begin_query query = {.request = &transaction->request};
    while (log_look(&transaction->store->log, look_for_begin, &query, cancel) == CKPT_OK &&
           !query.open && !query.ended && clock_steady_ms() - started_ms < patience_ms &&
           backoff_sleep(&delay_ms, SLOWEST_FOLLOWER_POLL_MS, cancel) == CKPT_OK)
        continue;
    return query.open;
}

/* A rank may write nothing before the begin, not even a note that it was canceled. So it waits a
 * little, to spare rank 0 a whole timeout. */
int signal_await_begin(struct transaction *transaction)
{
    int64_t started_ms = clock_steady_ms();
    struct failure result = {0};
    int rc = failure_keep(&result, await_signal(transaction, SIGNAL_BEGIN, CANCEL_GRACE_MS));
    if (!transaction_has_ended(transaction) &&
        (rc == CKPT_OK || opens_in_log(transaction, started_ms)))
        transaction_learn_begin(transaction);
    return failure_raise(&result);
}

int signal_await_outcome(struct transaction *transaction)
{
    return await_signal(transaction, SIGNAL_OUTCOME, 0);
}

int signal_put_hello(ckpt_store *store, struct uid token)
{
    struct buffer object = begin_signal();
    return put_signal(store, token, SIGNAL_HELLO, &object);
}

static int elect_once(uint32_t *first, ckpt_store *store, struct uid token, uint32_t rank)
{
    struct object_key key = key_of_signal(token, SIGNAL_NODE);
    struct buffer object = begin_signal();
    buffer_put_varint(&object, rank);
    int rc = envelope_seal(&object);
    if (rc == CKPT_OK)
        rc = storage_put(store->storage, key.text, &(ckpt_bytes){object.data, object.size}, 1,
                         CKPT_PUT_IF_ABSENT, NULL);
    if (rc == CKPT_OK || rc == CKPT_EEXISTS)
        rc = storage_get_all(store->storage, key.text, SIGNAL_SIZE_HINT, OBJECT_MAX_BYTES, &object,
                             NULL);
    struct cursor in;
    if (rc == CKPT_OK && (rc = envelope_open(&in, &object, OBJECT_SIGNAL)) == CKPT_OK) {
        cursor_varint(&in, INT64_MAX);
        *first = (uint32_t)cursor_varint(&in, CKPT_MAX_RANKS);
        rc = cursor_finish(&in);
    }
    buffer_free(&object);
    return rc;
}

int signal_elect(uint32_t *first, ckpt_store *store, struct uid token, uint32_t rank)
{
    for (int attempt = 0; attempt < MOST_HELLOS; attempt++) {
        int rc = elect_once(first, store, token, rank);
        if (rc != CKPT_ENOTFOUND)
            return rc;
    }
    return signal_fail_deleted("each other");
}

int signal_find_hello(ckpt_store *store, struct uid token)
{
    uint64_t size;
    return storage_stat(store->storage, key_of_signal(token, SIGNAL_HELLO).text, &size, NULL);
}

int signal_fail_deleted(const char *sought)
{
    return fail(CKPT_ECONFLICT,
                "the signal by which the ranks find %s was deleted %d times: a cleanup "
                "does that if its clock is an hour ahead of rank 0's",
                sought, MOST_HELLOS);
}

void signal_remove(ckpt_store *store, struct uid save, const char *name)
{
    struct object_key key = key_of_signal(save, name);
    storage_remove(store->storage, &(const char *){key.text}, 1, NULL);
}
