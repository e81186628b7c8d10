/* A byte that chooses an operation on the sample store, then its log, as the log's target takes it.
 * Records that decode are numbered and chained; others lie there as damage. */
#include "engine/log/log.h"
#include "tests/fuzz/harness/sample.h"

enum {
    MOST_RECORDS = 64,
    LAST_SNAPSHOT = 1000
};

static void put_record(buffer *object, uint64_t number, checksum previous, ckpt_bytes body)
{
    record change;
    fuzz_seal(object, OBJECT_RECORD, body);
    if (record_decode(&change, object) == CKPT_OK) {
        change.number = number;
        change.previous = previous;
        require_ok(record_encode(object, &change));
    }
    record_free(&change);
    objects_put(key_of_record(number).text, object);
}

/* Returns the number of the last record, after chaining the snapshot to a record of its own. */
static uint64_t put_snapshot(buffer *last, ckpt_bytes body)
{
    cursor in = cursor_over(body.data, body.size);
    uint64_t number = cursor_varint(&in, LAST_SNAPSHOT);
    if (!cursor_skip(&in, sizeof(checksum)) || number == 0)
        return 0;
    require_ok(record_encode(last, &(record){.kind = RECORD_SWEEP, .number = number}));
    objects_put(key_of_record(number).text, last);
    checksum check = envelope_checksum(last);
    buffer chained = {0};
    buffer_put_varint(&chained, number);
    buffer_put(&chained, &check, sizeof check);
    buffer_put(&chained, in.at, in.left);
    objects_put_sealed(key_of_snapshot(number).text, OBJECT_SNAPSHOT,
                       (ckpt_bytes){chained.data, chained.size});
    buffer_free(&chained);
    return number;
}

static void put_log(ckpt_bytes rest)
{
    sample_restore(KEY_SAVES);
    objects_put_sealed(KEY_MARKER, OBJECT_MARKER, (ckpt_bytes){&(uint8_t){FORMAT_VERSION}, 1});
    buffer last = {0};
    uint64_t number = put_snapshot(&last, fuzz_field(&rest));
    for (unsigned count = 0; rest.data && count < MOST_RECORDS; count++)
        put_record(&last, ++number, envelope_checksum(&last), fuzz_field(&rest));
    buffer_free(&last);
}

static void drop_table(int status, ckpt_table **table)
{
    require((status == CKPT_OK) == (*table != NULL));
    ckpt_table_free(*table);
}

static void ask_questions(ckpt_store *store)
{
    ckpt_table *table;
    drop_table(ckpt_store_policy(&table, store, NULL), &table);
    drop_table(ckpt_store_usage(&table, store), &table);
    drop_table(ckpt_store_history(&table, store), &table);
    drop_table(ckpt_store_prune(&table, store, NULL, CKPT_PRUNE_DRY_RUN), &table);
    ckpt_list *list;
    ckpt_store_list(&list, store, NULL, CKPT_LIST_REMOVED | CKPT_LIST_METADATA);
    ckpt_list_free(list);
}

static void query(ckpt_store *store)
{
    ckpt_table *table;
    drop_table(ckpt_store_query(&table, store, "SELECT * FROM checkpoints"), &table);
}

static void collect(ckpt_store *store)
{
    ckpt_op *op;
    fuzz_finish(ckpt_store_gc(&op, store, NULL), &op);
}

static void verify(ckpt_store *store)
{
    ckpt_op *op;
    fuzz_finish(ckpt_store_verify(&op, store, NULL), &op);
}

static void repair(ckpt_store *store)
{
    ckpt_op *op;
    fuzz_finish(ckpt_store_repair(&op, store, NULL), &op);
}

/* A save that is acknowledged loads. */
static void save(ckpt_store *store)
{
    uint8_t bytes[3] = {1, 2, 3};
    ckpt_piece piece = {
        .struct_size = sizeof piece, .name = "b", .kind = CKPT_BLOB, .data = bytes, .size = 3};
    ckpt_save_options options = {.struct_size = sizeof options,
                                 .tags = &(const char *){"saved by the test"},
                                 .tag_count = 1};
    ckpt_run *job;
    require_ok(ckpt_run_open(&job, store, "run", NULL));
    int rc = ckpt_run_save(job, 100, &piece, 1, &options);
    ckpt_run_close(job);
    if (rc != CKPT_OK)
        return;
    ckpt_checkpoint *saved;
    memset(bytes, 0, sizeof bytes);
    require_ok(ckpt_checkpoint_open(&saved, store, "run@saved by the test"));
    require(ckpt_checkpoint_load(saved, &piece, 1) == CKPT_OK && bytes[2] == 3);
    ckpt_checkpoint_close(saved);
}

static void (*const operations[])(ckpt_store *) = {ask_questions, query,  collect,
                                                   verify,        repair, save};

static void seed(buffer_list *seeds)
{
    buffer_list logs = {0};
    sample_seed_logs(&logs);
    VEC_EACH (log, &logs) {
        for (size_t chosen = 0; chosen < COUNT_OF(operations); chosen++) {
            buffer *added = seeds_add(seeds);
            buffer_put_varint(added, chosen);
            buffer_put(added, log->data, log->size);
        }
    }
    buffers_free(&logs);
}

static int look_at_all(void *arg, state *now)
{
    (void)arg;
    TRY(state_require_whole(now, "this"));
    return state_open_all(now);
}

static bool log_is_whole(void)
{
    store_log log;
    log_init(&log, objects_storage());
    int rc = log_look(&log, look_at_all, NULL, NULL);
    log_free(&log);
    return rc == CKPT_OK;
}

/* Whatever a log says, nothing is appended that a reader would take for damage. */
static bool run(ckpt_bytes input)
{
    size_t chosen = fuzz_byte(&input) % COUNT_OF(operations);
    put_log(input);
    bool was_whole = log_is_whole();
    ckpt_store *store = objects_open_store(CKPT_STORE_FORCE);
    operations[chosen](store);
    ckpt_store_close(store);
    require(!was_whole || log_is_whole());
    return was_whole;
}

const fuzz_target fuzz_store = {"store", seed, run};
