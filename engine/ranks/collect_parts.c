/* Polling a save's folder for the other ranks' parts, and the log for an abort. */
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
    struct transaction *transaction;
    struct assembly *assembly;
    const struct part_wait *wait;
    bool *awaited;        /* by rank */
    pthread_mutex_t lock; /* of `assembly` */
    VEC(struct found_part) arrived;
    size_t missing;
    uint64_t packs; /* as last counted */
};

static bool has_part(const struct part_collector *collector, size_t rank)
{
    return collector->assembly->root.parts[rank].size != 0 || !collector->awaited[rank];
}

static int note_object(void *arg, const char *key, uint64_t size)
{
    struct part_collector *collector = arg;
    struct save_object object = key_parse_save_object(key);
    collector->packs += object.kind == SAVE_PACK && object.pack.rank != 0;
    if (object.kind != SAVE_PART)
        return CKPT_OK;
    if (object.pack.rank >= collector->assembly->root.part_count)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " wrote a part, but rank 0 has a world size of %zu",
                    object.pack.rank, collector->assembly->root.part_count);
    if (has_part(collector, object.pack.rank))
        return CKPT_OK;
    return VEC_PUSH(&collector->arrived, (struct found_part){object.pack.rank, size});
}

static int add_part(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct part_collector *collector = arg;
    struct transaction *transaction = collector->transaction;
    struct found_part part = collector->arrived.items[index];
    struct buffer object = {0};
    int rc = storage_get_all(transaction->store->storage,
                             key_of_part(transaction->request.save, part.rank).text, part.size,
                             OBJECT_MAX_BYTES, &object, &transaction->meter->cancel);
    pthread_mutex_lock(&collector->lock);
    if (rc == CKPT_OK)
        rc = assembly_add(collector->assembly, part.rank, &object);
    collector->missing--;
    pthread_mutex_unlock(&collector->lock);
    buffer_free(&object);
    return rc;
}

/* Puts the ranks that have no part in front of the thread's message. */
static int blame_missing(const struct part_collector *collector, int status)
{
    struct buffer names = {0};
    size_t named = 0;
    for (size_t rank = 0; rank < collector->assembly->root.part_count && named < 16; rank++)
        if (!has_part(collector, rank))
            buffer_printf(&names, "%srank %" PRIu32, named++ ? ", " : "",
                          assembly_writer(collector->assembly, rank));
    if (named < collector->missing)
        buffer_printf(&names, " and %zu more", collector->missing - named);
    error_prefix("%s did not finish", buffer_text(&names));
    buffer_free(&names);
    return status;
}

struct end_query {
    struct uid save;
    uint64_t by; /* the log's last record, if the save had ended by then */
};

static int look_for_end(void *arg, struct state *state)
{
    struct end_query *query = arg;
    query->by = state_find_open(state, query->save) || state->broken_at != 0 ? 0 : state->number;
    return CKPT_OK;
}

static int fail_at_abort(void *arg, uint64_t number, const struct record *record,
                         const struct buffer *object)
{
    (void)number;
    (void)object;
    const struct end_query *query = arg;
    if (record && record->kind == RECORD_ABORT && uid_equal(record->save, query->save))
        return fail(record->status, "%s", record->message);
    return CKPT_OK;
}

/* A rank that can leave neither its part nor a note aborts the save in the log, with the cause. */
static int check_still_open(const struct transaction *transaction)
{
    const cancel_flag *cancel = &transaction->meter->cancel;
    struct end_query query = {transaction->request.save, 0};
    TRY(log_look(&transaction->store->log, look_for_end, &query, cancel));
    if (query.by == 0)
        return CKPT_OK;
    TRY(log_scan(transaction->store->storage, transaction->reuse_set.began_at, query.by,
                 fail_at_abort, &query, cancel));
    return fail(CKPT_ECONFLICT, "the save was aborted by a cleanup, a repair or a newer job");
}

static int look_for_parts(struct part_collector *collector, const char *prefix)
{
    struct transaction *transaction = collector->transaction;
    struct storage *storage = transaction->store->storage;
    collector->arrived.count = 0;
    TRY(storage_list(storage, key_in_save(transaction->request.save, prefix).text, "", note_object,
                     collector, &transaction->meter->cancel));
    return parallel_for(collector->arrived.count, storage_traits(storage)->concurrency, add_part,
                        collector);
}

/* A slow rank is not a dead one: the wait goes on for as long as packs or parts keep arriving.
 * There are many more packs than parts, so they are listed only a few times in each timeout. */
static int poll_parts(struct part_collector *collector)
{
    int64_t timeout_ms = collector->transaction->store->options.timeout_ms, delay_ms = 1;
    int64_t started = clock_steady_ms(), heard = started, counted = started, looked = started;
    for (;;) {
        int64_t now = clock_steady_ms();
        bool counts = now - counted >= timeout_ms / 4;
        uint64_t packs_before = collector->packs;
        collector->packs = counts ? 0 : packs_before;
        counted = counts ? now : counted;
        TRY(look_for_parts(collector, counts ? "" : "part-"));
        if (collector->missing == 0)
            return CKPT_OK;
        if (collector->arrived.count > 0 || collector->packs != packs_before)
            heard = now;
        if (counts && now - heard >= timeout_ms)
            return blame_missing(collector, fail(CKPT_ETIMEDOUT, "nothing was written for %.1f s",
                                                 (double)timeout_ms / 1e3));
        if (now - looked >= LOG_POLL_MS) {
            TRY(check_still_open(collector->transaction));
            const struct part_wait *wait = collector->wait;
            int rc = wait->check ? wait->check(wait->arg, collector->missing) : CKPT_OK;
            TRY(rc == CKPT_ETIMEDOUT ? blame_missing(collector, rc) : rc);
            looked = now;
        }
        TRY(backoff_sleep(&delay_ms, signal_poll_limit_ms(now - started),
                          &collector->transaction->meter->cancel));
    }
}

int collect_parts(struct transaction *transaction, struct assembly *assembly,
                  const struct part_wait *wait)
{
    size_t part_count = assembly->root.part_count;
    struct part_collector collector = {.transaction = transaction,
                                       .assembly = assembly,
                                       .wait = wait,
                                       .awaited = mem_alloc(part_count, sizeof(bool))};
    if (!collector.awaited)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < (wait->parts ? wait->part_count : part_count); i++) {
        size_t rank = wait->parts ? wait->parts[i] : i;
        collector.awaited[rank] = true;
        collector.missing += !has_part(&collector, rank);
    }
    pthread_mutex_init(&collector.lock, NULL);
    struct failure result = {0};
    failure_keep(&result, poll_parts(&collector));
    pthread_mutex_destroy(&collector.lock);
    VEC_FREE(&collector.arrived);
    mem_free(collector.awaited);
    /* Whoever aborts a save deletes its parts, perhaps between our listing and our read. */
    if (result.status == CKPT_ENOTFOUND) {
        TRY(log_confirm_end(&transaction->store->log, &transaction->meter->cancel));
        TRY(check_still_open(transaction));
    }
    return failure_raise(&result);
}
