/* Reading the log into a state, and appending to it. Each record holds the checksum of the one
 * before, which shows a log that is damaged or has been replaced. */
#include "engine/log/log.h"

#include "base/pool.h"
#include "engine/log/snapshot.h"

#include <inttypes.h>

enum {
    RECORD_SIZE_HINT = 8 << 10,
    SCAN_WINDOW = 64, /* records fetched together */
    SNAPSHOT_EVERY = 128,
    LONGEST_GAP = 1 << 20
};

void log_init(struct store_log *log, struct storage *storage)
{
    *log = (struct store_log){.storage = storage};
    pthread_mutex_init(&log->lock, NULL);
}

void log_free(struct store_log *log)
{
    state_free(&log->state);
    pthread_mutex_destroy(&log->lock);
}

int log_read(struct record *out, struct buffer *object, struct storage *storage, uint64_t number,
             const cancel_flag *cancel)
{
    *out = (struct record){0};
    struct object_key key = key_of_record(number);
    int rc = storage_get_all(storage, key.text, RECORD_SIZE_HINT, OBJECT_MAX_BYTES, object, cancel);
    if (rc == CKPT_ENOTFOUND || rc == CKPT_ELIMIT)
        rc = fail(CKPT_ECORRUPT, rc == CKPT_ELIMIT ? "it is too large" : "it is missing");
    else if (rc != CKPT_OK)
        return rc;
    else
        rc = record_decode(out, object);
    if (rc == CKPT_OK && out->number != number) {
        rc = fail(CKPT_ECORRUPT, "it is a copy of record %" PRIu64, out->number);
        record_free(out);
    }
    return rc == CKPT_OK ? rc : fail_within(rc, "log record %s", key.text);
}

struct window {
    struct storage *storage;
    const cancel_flag *cancel;
    uint64_t first;
    struct fetched_record {
        struct record record;
        struct buffer object;
        struct failure damage;
    } * records;
};

static int fetch_record(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct window *batch = arg;
    struct fetched_record *slot = &batch->records[index];
    slot->damage.status = CKPT_OK;
    /* A record that was spoiled on the way is not damage, so a bad one is read once more. */
    int rc = CKPT_ECORRUPT;
    for (int attempt = 0; rc == CKPT_ECORRUPT && attempt < 2; attempt++)
        rc = log_read(&slot->record, &slot->object, batch->storage, batch->first + index,
                      batch->cancel);
    if (rc != CKPT_ECORRUPT)
        return rc;
    failure_keep(&slot->damage, rc);
    return CKPT_OK;
}

int log_scan(struct storage *storage, uint64_t first, uint64_t last, log_visit_fn visit, void *arg,
             const cancel_flag *cancel)
{
    if (first > last)
        return CKPT_OK;
    /* Threads pay only where each read waits for a network. */
    const ckpt_backend_traits *traits = storage_traits(storage);
    unsigned workers = traits->local_folder ? 1 : traits->concurrency;
    size_t width = workers == 1 ? 1 : min_u64(SCAN_WINDOW, last - first + 1);
    struct window batch = {storage, cancel, first, mem_alloc(width, sizeof *batch.records)};
    if (!batch.records)
        return CKPT_ENOMEM;
    int rc = CKPT_OK;
    for (; rc == CKPT_OK && batch.first <= last; batch.first += width) {
        size_t count = min_u64(width, last - batch.first + 1);
        rc = parallel_for(count, workers, fetch_record, &batch);
        for (size_t i = 0; i < count; i++) {
            struct fetched_record *slot = &batch.records[i];
            if (rc == CKPT_OK)
                rc = visit(arg, batch.first + i,
                           failure_raise(&slot->damage) ? NULL : &slot->record, &slot->object);
            record_free(&slot->record);
        }
    }
    for (size_t i = 0; i < width; i++)
        buffer_free(&batch.records[i].object);
    mem_free(batch.records);
    return rc;
}

static void drop_state(struct store_log *log)
{
    state_free(&log->state);
    log->loaded = log->pretends = false;
}

static int apply(struct store_log *log, const struct record *record, const struct buffer *object)
{
    int rc = state_apply(&log->state, record, object);
    if (rc != CKPT_OK)
        drop_state(log);
    return rc;
}

struct catch_up {
    struct store_log *log;
    bool warm;     /* the state was read by an earlier call */
    bool replaced; /* and the log is no longer the one that it was read from */
};

/* The first record visited is the state's own last, to see that this is still the same log. */
static int follow(void *arg, uint64_t number, const struct record *record,
                  const struct buffer *object)
{
    struct catch_up *catch_up = arg;
    struct state *state = &catch_up->log->state;
    bool readable = record != NULL;
    if (number == state->number) {
        if (checksum_equal(record ? envelope_checksum(object) : (struct checksum){0}, state->check))
            return CKPT_OK;
        catch_up->replaced = catch_up->warm;
        if (catch_up->replaced)
            return CKPT_ECONFLICT;
        record = NULL;
    }
    catch_up->replaced = catch_up->log->pretends;
    if (catch_up->replaced)
        return CKPT_ECONFLICT;
    if (state->broken_at == 0 && (!record || !checksum_equal(record->previous, state->check))) {
        state->broken_at = number;
        catch_up->log->unreadable = !readable;
    }
    if (record)
        return apply(catch_up->log, record, object);
    state->number = number;
    state->check = (struct checksum){0};
    return CKPT_OK;
}

static int note_last(void *arg, const char *key, uint64_t size)
{
    (void)size;
    uint64_t *last = arg, number = key_record_number(key);
    if (number > *last + LONGEST_GAP)
        return fail(CKPT_ECORRUPT, "%s lies far past the end of the log: move it away", key);
    *last = max_u64(*last, number);
    return CKPT_OK;
}

static int stop_at_any_save(void *arg, const char *key, uint64_t size)
{
    (void)size;
    *(bool *)arg = key_parse_save_object(key).kind != SAVE_FOREIGN;
    return *(bool *)arg ? CKPT_EEXISTS : CKPT_OK;
}

int log_find_any_save(bool *found, struct storage *storage, const cancel_flag *cancel)
{
    *found = false;
    int rc = storage_list(storage, KEY_SAVES, "", stop_at_any_save, found, cancel);
    return *found ? CKPT_OK : rc;
}

/* Any object of a save proves that there was a first record. Without this, a store that has lost
 * its whole log, or is still being copied, would pass for a new one, and jobs would start afresh.
 */
static int look_for_lost_log(uint64_t *last, struct storage *storage, const cancel_flag *cancel)
{
    bool found;
    TRY(log_find_any_save(&found, storage, cancel));
    *last = found;
    return CKPT_OK;
}

/* Listing, and not probing for the next number, is what reveals a gap. `known` is a record that is
 * known to exist although a cached listing may not show it yet. */
static int read_on(struct catch_up *catch_up, uint64_t known, const cancel_flag *cancel)
{
    struct store_log *log = catch_up->log;
    if (!log->loaded)
        TRY(snapshot_read(&log->state, log->storage, cancel));
    uint64_t first = log->state.number, last = max_u64(first, known);
    TRY(storage_list(log->storage, KEY_LOG, first ? key_of_record(first).text : "", note_last,
                     &last, cancel));
    if (last == 0 && !log->has_been_read)
        TRY(look_for_lost_log(&last, log->storage, cancel));
    return log_scan(log->storage, max_u64(first, 1), last, follow, catch_up, cancel);
}

/* A record that is put back from a backup makes the log whole without a repair, and so without a
 * reset record that would tell a handle which has been open meanwhile. */
static int drop_state_if_restored(struct store_log *log, const cancel_flag *cancel)
{
    if (log->state.broken_at == 0 || !log->unreadable)
        return CKPT_OK;
    struct record record;
    struct buffer object = {0};
    int rc = log_read(&record, &object, log->storage, log->state.broken_at, cancel);
    record_free(&record);
    buffer_free(&object);
    if (rc == CKPT_OK)
        drop_state(log);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

static int refresh(struct store_log *log, uint64_t known, const cancel_flag *cancel)
{
    if (!log->storage)
        return CKPT_OK;
    TRY(drop_state_if_restored(log, cancel));
    struct catch_up catch_up = {log, log->loaded, false};
    int rc = read_on(&catch_up, known, cancel);
    if (catch_up.replaced || (rc != CKPT_OK && !catch_up.warm))
        drop_state(log);
    if (rc == CKPT_OK)
        log->loaded = log->has_been_read = true;
    return catch_up.replaced ? refresh(log, 0, cancel) : rc;
}

int log_look_from(struct store_log *log, uint64_t number, log_look_fn look, void *arg,
                  const cancel_flag *cancel)
{
    pthread_mutex_lock(&log->lock);
    int rc = log->loaded && log->state.number >= number ? CKPT_OK : refresh(log, 0, cancel);
    if (rc == CKPT_OK)
        rc = look(arg, &log->state);
    pthread_mutex_unlock(&log->lock);
    return rc;
}

int log_look(struct store_log *log, log_look_fn look, void *arg, const cancel_flag *cancel)
{
    return log_look_from(log, UINT64_MAX, look, arg, cancel);
}

static int look_at_number(void *arg, struct state *state)
{
    *(uint64_t *)arg = state->number;
    return CKPT_OK;
}

int log_last_read(uint64_t *number, struct store_log *log, const cancel_flag *cancel)
{
    return log_look_from(log, 0, look_at_number, number, cancel);
}

int log_read_on(struct store_log *log, const cancel_flag *cancel)
{
    pthread_mutex_lock(&log->lock);
    int rc = refresh(log, 0, cancel);
    pthread_mutex_unlock(&log->lock);
    return rc;
}

int log_detach(struct store_log *log)
{
    TRY(log_read_on(log, NULL));
    log->storage = NULL;
    return CKPT_OK;
}

static int probe_to_end(struct store_log *log, const cancel_flag *cancel)
{
    for (uint64_t known = 0; log->storage;) {
        TRY(refresh(log, known, cancel));
        known = log->state.number + 1;
        int rc = storage_stat(log->storage, key_of_record(known).text, NULL, cancel);
        if (rc != CKPT_OK)
            return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
    }
    return CKPT_OK;
}

int log_confirm_end(struct store_log *log, const cancel_flag *cancel)
{
    pthread_mutex_lock(&log->lock);
    int rc = probe_to_end(log, cancel);
    pthread_mutex_unlock(&log->lock);
    return rc;
}

/* Another writer's record is visible before it is durable. */
static int sync_last(struct store_log *log, const cancel_flag *cancel)
{
    if (!log->storage || log->state.number == 0 || log->state.broken_at != 0)
        return CKPT_OK;
    return storage_sync(log->storage, key_of_record(log->state.number).text, cancel);
}

int log_look_synced(struct store_log *log, log_look_fn look, void *arg, const cancel_flag *cancel)
{
    pthread_mutex_lock(&log->lock);
    int rc = log->loaded ? CKPT_OK : refresh(log, 0, cancel);
    if (rc == CKPT_OK)
        rc = sync_last(log, cancel);
    if (rc == CKPT_OK && look)
        rc = look(arg, &log->state);
    pthread_mutex_unlock(&log->lock);
    return rc;
}

/* After a failed put, finds out whose record holds the number: CKPT_OK for ours, CKPT_EEXISTS for
 * another's. It ignores the cancel flag, because the caller needs the answer. */
static int resolve_put(struct store_log *log, const char *key, const struct buffer *ours,
                       int put_status)
{
    struct failure put = {0};
    failure_keep(&put, put_status);
    struct buffer found = {0};
    int rc = storage_get_all(log->storage, key, RECORD_SIZE_HINT, OBJECT_MAX_BYTES, &found, NULL);
    bool same = rc == CKPT_OK && checksum_equal(envelope_checksum(&found), envelope_checksum(ours));
    buffer_free(&found);
    if (rc == CKPT_OK && !same)
        return CKPT_EEXISTS;
    if (same && storage_sync(log->storage, key, NULL) == CKPT_OK)
        return CKPT_OK;
    bool refused = put_status == CKPT_EACCESS || put_status == CKPT_ENOSPACE ||
                   put_status == CKPT_EUNSUPPORTED || put_status == CKPT_ECANCELED;
    if (!same && refused)
        return failure_raise(&put);
    return fail(CKPT_EUNKNOWN, "appending to the log was not confirmed: %s", put.message);
}

static int put_record(struct store_log *log, const struct record *record,
                      const struct buffer *object, const cancel_flag *cancel)
{
    /* Making a record durable covers the earlier ones in its folder, but not the folder before. */
    if (record->number % RECORDS_IN_FOLDER == 0)
        TRY(sync_last(log, cancel));
    bool frees_space = record->kind == RECORD_REMOVE || record->kind == RECORD_ABORT ||
                       record->kind == RECORD_POLICY || record->kind == RECORD_RELEASE ||
                       record->kind == RECORD_HOLD || record->kind == RECORD_ERASE;
    struct object_key key = key_of_record(record->number);
    int rc = storage_put(log->storage, key.text, &(ckpt_bytes){object->data, object->size}, 1,
                         CKPT_PUT_IF_ABSENT | (frees_space ? CKPT_PUT_ESSENTIAL : 0), cancel);
    return rc == CKPT_OK ? rc : resolve_put(log, key.text, object, rc);
}

/* The record is durable by now, so nothing here may fail the append. */
static void apply_appended(struct store_log *log, const struct record *record,
                           const struct buffer *object)
{
    bool due = (record->number % SNAPSHOT_EVERY == 0 || record->kind == RECORD_RESET) &&
               !record_fits_first_format(record);
    if (apply(log, record, object) == CKPT_OK && due && log->state.broken_at == 0)
        snapshot_write(&log->state, log->storage);
}

/* It is decoded before it is put: one that readers refuse would break the log for them all. */
static int add_record(struct store_log *log, const struct buffer *object, const cancel_flag *cancel)
{
    struct record record;
    int rc = record_decode(&record, object);
    if (rc == CKPT_ECORRUPT)
        return fail(CKPT_ELIMIT, "a generation, size or time is past what the log can hold");
    if (rc == CKPT_OK && !log->storage)
        rc = state_apply(&log->state, &record, object);
    else if (rc == CKPT_OK && (rc = put_record(log, &record, object, cancel)) == CKPT_OK)
        apply_appended(log, &record, object);
    record_free(&record);
    return rc;
}

/* Sets `*lost` if another writer took the number. */
static int try_append(bool *lost, struct store_log *log, log_compose_fn compose, void *arg,
                      const cancel_flag *cancel)
{
    struct record record = {
        .number = log->state.number + 1, .previous = log->state.check, .time_ms = clock_wall_ms()};
    struct buffer object = {0};
    int rc = random_fill(&record.nonce, sizeof record.nonce);
    if (rc == CKPT_OK)
        rc = compose(arg, &log->state, &record);
    if (rc == CKPT_OK && record.kind == RECORD_NONE) {
        rc = sync_last(log, cancel);
    } else if (rc == CKPT_OK && (rc = record_encode(&object, &record)) == CKPT_OK) {
        rc = add_record(log, &object, cancel);
        *lost = rc == CKPT_EEXISTS;
    }
    buffer_free(&object);
    record_free(&record);
    return rc;
}

int log_append(struct store_log *log, log_compose_fn compose, void *arg, const cancel_flag *cancel)
{
    pthread_mutex_lock(&log->lock);
    if (log->pretends)
        drop_state(log);
    int64_t delay_ms = 1;
    int rc = refresh(log, 0, cancel);
    /* Each lost race is another writer's progress, so the loop needs no bound of its own. */
    while (rc == CKPT_OK) {
        bool lost = false;
        rc = try_append(&lost, log, compose, arg, cancel);
        if (!lost)
            break;
        rc = backoff_sleep(&delay_ms, 128, cancel);
        if (rc == CKPT_OK)
            rc = refresh(log, log->state.number + 1, cancel);
    }
    pthread_mutex_unlock(&log->lock);
    return rc;
}

int log_apply_unlogged(struct store_log *log, log_compose_fn compose, void *arg,
                       const cancel_flag *cancel)
{
    pthread_mutex_lock(&log->lock);
    int rc = refresh(log, 0, cancel);
    struct record record = {.number = log->state.number, .time_ms = clock_wall_ms()};
    if (rc == CKPT_OK)
        rc = compose(arg, &log->state, &record);
    if (rc == CKPT_OK && record.kind != RECORD_NONE) {
        log->pretends = true;
        if ((rc = state_apply_unlogged(&log->state, &record)) != CKPT_OK)
            drop_state(log);
    }
    record_free(&record);
    pthread_mutex_unlock(&log->lock);
    return rc;
}
