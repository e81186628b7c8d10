/* A byte that chooses an operation on the samples' saves, the body of a marker, and then a log, as
 * the log's target takes it. Records are numbered and chained, whether or not they decode. */
#include "engine/log/log.h"
#include "tests/fuzz/harness/sample.h"

enum {
    MOST_RECORDS = 64,
    LAST_SNAPSHOT = 1000
};

/* Records and snapshots both start with a number and a checksum, which this replaces. */
static void put_chained(struct buffer *object, enum object_kind kind, uint64_t number,
                        ckpt_bytes input)
{
    struct checksum previous = envelope_checksum(object);
    struct buffer chained = {0};
    buffer_put(&chained, &(uint8_t){fuzz_byte(&input)}, 1);
    buffer_put_varint(&chained, number);
    buffer_put(&chained, &previous, sizeof previous);
    struct cursor in = cursor_over(input.data, input.size);
    cursor_varint(&in, UINT64_MAX);
    if (cursor_skip(&in, sizeof previous))
        buffer_put(&chained, in.at, in.left);
    fuzz_seal_versioned(object, kind, (ckpt_bytes){chained.data, chained.size});
    objects_put((kind == OBJECT_RECORD ? key_of_record : key_of_snapshot)(number).text, object);
    buffer_free(&chained);
}

/* Returns the number of the last record, after chaining the snapshot to a record of its own. */
static uint64_t put_snapshot(struct buffer *last, ckpt_bytes input)
{
    struct cursor in = cursor_over(input.data, input.size);
    cursor_skip(&in, 1);
    uint64_t number = cursor_varint(&in, LAST_SNAPSHOT);
    if (!cursor_skip(&in, sizeof(struct checksum)) || number == 0)
        return 0;
    require_ok(record_encode(last, &(struct record){.kind = RECORD_SWEEP, .number = number}));
    objects_put(key_of_record(number).text, last);
    struct buffer snapshot = {0};
    buffer_put(&snapshot, last->data, last->size);
    put_chained(&snapshot, OBJECT_SNAPSHOT, number, input);
    buffer_free(&snapshot);
    return number;
}

static void put_log(ckpt_bytes rest)
{
    sample_restore(KEY_SAVES);
    objects_put_sealed(KEY_MARKER, OBJECT_MARKER, fuzz_field(&rest));
    struct buffer last = {0};
    uint64_t number = put_snapshot(&last, fuzz_field(&rest));
    for (unsigned count = 0; rest.data && count < MOST_RECORDS; count++)
        put_chained(&last, OBJECT_RECORD, ++number, fuzz_field(&rest));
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
    ckpt_run *run;
    int rc = ckpt_run_open(&run, store, "run", NULL);
    if (rc == CKPT_EVERSION)
        return;
    require_ok(rc);
    rc = ckpt_run_save(run, 100, &piece, 1, &options);
    ckpt_run_close(run);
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

static void seed(struct buffer_list *seeds)
{
    struct buffer_list logs = {0};
    sample_seed_logs(&logs);
    VEC_EACH (log, &logs) {
        for (size_t chosen = 0; chosen < COUNT_OF(operations); chosen++) {
            struct buffer *added = seeds_add(seeds);
            buffer_put_varint(added, chosen);
            /* The marker is the first of a store's keys. */
            const struct sample_objects *marked =
                seeds->count % 5 < 2 ? sample_first_store() : sample_store();
            seed_put(added, fuzz_body(&marked->items->bytes));
            seed_break(added);
            buffer_put(added, log->data, log->size);
        }
    }
    buffers_free(&logs);
}

static int look_at_all(void *arg, struct state *state)
{
    (void)arg;
    TRY(state_require_undamaged(state, "this"));
    return state_open_all(state);
}

static bool log_is_whole(void)
{
    struct store_log log;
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

const struct fuzz_target fuzz_store = {"store", seed, run};
