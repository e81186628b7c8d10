#include "engine/ranks/collect_parts.h"

#include "base/pool.h"
#include "engine/ranks/signals.h"

#include <inttypes.h>

enum {
    LOG_POLL_MS = 500
};

struct found_part {
    uint32_t rank;
    uint64_t size;
};

struct part_collector {
    struct transaction *change;
    struct assembly *whole;
    pthread_mutex_t lock; /* of `whole` */
    VEC(struct found_part) arrived;
    size_t missing;
    uint64_t packs; /* as last counted */
};

static bool has_part(const struct part_collector *parts, size_t rank)
{
    return parts->whole->top.parts[rank].size != 0;
}

static int note_object(void *arg, const char *key, uint64_t size)
{
    struct part_collector *parts = arg;
    struct save_object object = key_parse_save_object(key);
    parts->packs += object.kind == SAVE_PACK && object.pack.rank != 0;
    if (object.kind != SAVE_PART)
        return CKPT_OK;
    if (object.pack.rank >= parts->whole->top.part_count)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " wrote a part, but rank 0 has a world size of %zu",
                    object.pack.rank, parts->whole->top.part_count);
    if (has_part(parts, object.pack.rank))
        return CKPT_OK;
    return VEC_PUSH(&parts->arrived, (struct found_part){object.pack.rank, size});
}

static int add_part(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct part_collector *parts = arg;
    struct transaction *change = parts->change;
    struct found_part one = parts->arrived.items[index];
    struct buffer object = {0};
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
static int blame_missing(const struct part_collector *parts, int status)
{
    struct buffer names = {0};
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

struct end_query {
    struct uid save;
    uint64_t by; /* the log's last record, if the save had ended by then */
};

static int look_for_end(void *arg, struct state *now)
{
    struct end_query *asked = arg;
    asked->by = state_find_open(now, asked->save) || now->broken_at != 0 ? 0 : now->number;
    return CKPT_OK;
}

static int fail_at_abort(void *arg, uint64_t number, const struct record *change,
                         const struct buffer *object)
{
    (void)number;
    (void)object;
    const struct end_query *asked = arg;
    if (change && change->kind == RECORD_ABORT && uid_equal(change->save, asked->save))
        return fail(change->status, "%s", change->message);
    return CKPT_OK;
}

/* A rank that can leave neither its part nor a note aborts the save in the log, with the cause. */
static int check_still_open(const struct transaction *change)
{
    const cancel_flag *cancel = &change->progress->cancel;
    struct end_query asked = {change->wish.save, 0};
    TRY(log_look(&change->store->log, look_for_end, &asked, cancel));
    if (asked.by == 0)
        return CKPT_OK;
    TRY(log_scan(change->store->io, change->pass.began_at, asked.by, fail_at_abort, &asked,
                 cancel));
    return fail(CKPT_ECONFLICT, "the save was aborted by a cleanup, a repair or a newer job");
}

static int look_for_parts(struct part_collector *parts, const char *prefix)
{
    struct transaction *change = parts->change;
    struct storage *io = change->store->io;
    parts->arrived.count = 0;
    TRY(storage_list(io, key_in_save(change->wish.save, prefix).text, "", note_object, parts,
                     &change->progress->cancel));
    return parallel_for(parts->arrived.count, storage_traits(io)->concurrency, add_part, parts);
}

/* A slow rank is not a dead one: the wait goes on for as long as packs or parts keep arriving.
 * There are many more packs than parts, so they are listed only a few times in each timeout. */
static int poll_parts(struct part_collector *parts)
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
        TRY(backoff_sleep(&delay_ms, signal_poll_limit_ms(now - started),
                          &parts->change->progress->cancel));
    }
}

int collect_parts(struct transaction *change, struct assembly *whole)
{
    struct part_collector parts = {
        .change = change, .whole = whole, .missing = whole->top.part_count - 1};
    pthread_mutex_init(&parts.lock, NULL);
    struct failure result = {0};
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
