#include "tests/fuzz/harness/sample.h"

#include "base/text.h"
#include "catalog/catalog.h"
#include "engine/log/snapshot.h"
#include "engine/store/store.h"

#define SHAPE(...)                                                           \
    .ndim = COUNT_OF(((int64_t[]){__VA_ARGS__})), .shape = (const int64_t[]) \
    {                                                                        \
        __VA_ARGS__                                                          \
    }
#define BOX(row, column, rows, columns)                                      \
    .offset = (const int64_t[]){row, column, 0}, .extent = (const int64_t[]) \
    {                                                                        \
        rows, columns, 2                                                     \
    }

static struct sample_objects sample, first_sample;

/* Each save gets a store handle of its own, whose cleanup has ended before the next begins. */
static void save(const char *name, int64_t step, ckpt_piece *pieces, size_t count,
                 ckpt_save_options options)
{
    static const ckpt_rule rules[] = {
        {sizeof *rules, CKPT_KEEP_LAST, 1, NULL, 0},
        {sizeof *rules, CKPT_KEEP_LOWEST, 1, "loss", 0},
        {sizeof *rules, CKPT_KEEP_EVERY, 7, NULL, 0},
    };
    float values[96];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (float)(i % 3) + (float)step;
    for (size_t i = 0; i < count; i++) {
        pieces[i].struct_size = sizeof *pieces;
        pieces[i].data = values;
    }
    options.struct_size = sizeof options;
    ckpt_run_options run_options = {
        .struct_size = sizeof run_options, .rules = rules, .rule_count = COUNT_OF(rules)};
    ckpt_store *store = objects_open_store(0);
    ckpt_run *run;
    require_ok(ckpt_run_open(&run, store, name, &run_options));
    ckpt_checkpoint *resumed;
    require_ok(ckpt_run_resume(&resumed, run, NULL));
    ckpt_checkpoint_close(resumed);
    require_ok(ckpt_run_save(run, step, pieces, count, &options));
    require_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static void save_checkpoints(void)
{
    ckpt_piece boxes[] = {
        {.name = "a", .dtype = CKPT_I16, SHAPE(3, 4, 2), BOX(0, 0, 3, 1)},
        {.name = "a", .dtype = CKPT_I16, SHAPE(3, 4, 2), BOX(0, 1, 2, 3)},
        {.name = "a", .dtype = CKPT_I16, SHAPE(3, 4, 2), BOX(2, 1, 1, 3)},
    };
    ckpt_piece kinds[] = {
        {.name = "alike", .dtype = CKPT_F32, SHAPE(96)},
        {.name = "coded", .dtype = CKPT_F32, SHAPE(96)},
        {.name = "empty", .dtype = CKPT_F4, SHAPE(0, 2)},
        {.name = "own", .kind = CKPT_BLOB, .size = 200, .flags = CKPT_PIECE_PER_RANK},
        {.name = "a/file", .kind = CKPT_FILE, .size = 3},
    };
    ckpt_piece ranges[] = {
        {.name = "r", .dtype = CKPT_F4, SHAPE(4, 4), .flags = CKPT_PIECE_FLAT, .count = 6},
        {.name = "r",
         .dtype = CKPT_F4,
         SHAPE(4, 4),
         .flags = CKPT_PIECE_FLAT,
         .first = 6,
         .count = 10},
    };
    save("run", 1, boxes, COUNT_OF(boxes),
         (ckpt_save_options){.metrics = &(ckpt_metric){"loss", 0.5},
                             .metric_count = 1,
                             .tags = &(const char *){"first"},
                             .tag_count = 1,
                             .metadata = "{\"a\": 1}"});
    save("run", 2, ranges, 2, (ckpt_save_options){0});
    save("run", 3, kinds, COUNT_OF(kinds), (ckpt_save_options){0});
    save("run", 3, kinds, COUNT_OF(kinds), (ckpt_save_options){0});
    save("fork", 1, ranges, 2, (ckpt_save_options){.base = "run@1"});
}

/* The records that only a crash, a mirror or damage would bring about. */
static int compose_rare(void *arg, struct state *state, struct record *record)
{
    static struct location location = {.offset = WHOLE_PACK};
    struct run_state *run;
    TRY(state_find_run(&run, state, "fork"));
    record->kind = *(const enum record_kind *)arg;
    record->run = record->kind == RECORD_ERASE ? "gone" : "fork";
    record->lineages = &run->checkpoints.items->summary.id;
    record->lineage_count = 1;
    record->save = (struct uid){{record->kind == RECORD_HOLD ? 2 : 1}};
    record->damaged = &location;
    record->damaged_count = 1;
    record->description =
        (struct description){"fork", run->checkpoints.items->summary, .metadata = ""};
    record->description.summary.id = record->save;
    TRY(nan_note_add(&record->description.summary.nans, "w", &record->arena));
    bool names_one = record->kind == RECORD_DAMAGE || record->kind == RECORD_CLEAR ||
                     record->kind == RECORD_RELEASE;
    return names_one ? record_add_id(record, run->checkpoints.items->summary.id) : CKPT_OK;
}

static int write_snapshot(void *arg, struct state *state)
{
    snapshot_write(state, arg);
    return CKPT_OK;
}

static int compose_reset(void *arg, struct state *state, struct record *record)
{
    struct buffer *bytes = arg;
    TRY(state_encode(bytes, state));
    record->kind = RECORD_RESET;
    record->state = bytes->data;
    record->state_size = bytes->size;
    return CKPT_OK;
}

static void change_checkpoints(void)
{
    ckpt_op *op;
    objects_put_sealed("notes", OBJECT_MARKER, (ckpt_bytes){0});
    ckpt_store *store = objects_open_store(0);
    require_ok(
        fuzz_finish(ckpt_store_attach(&op, store, "run@1", OBJECTS_ADDRESS "/notes", NULL), &op));
    ckpt_store_close(store);

    store = objects_open_store(0);
    enum record_kind rare[] = {RECORD_BEGIN, RECORD_ABORT,  RECORD_RELEASE, RECORD_DAMAGE,
                               RECORD_CLEAR, RECORD_DAMAGE, RECORD_POLICY,  RECORD_BEGIN,
                               RECORD_HOLD,  RECORD_MIRROR, RECORD_ERASE};
    for (size_t i = 0; i < COUNT_OF(rare); i++)
        require_ok(log_append(&store->log, compose_rare, &rare[i], NULL));
    require_ok(log_look(&store->log, write_snapshot, store->storage, NULL));
    struct buffer bytes = {0};
    require_ok(log_append(&store->log, compose_reset, &bytes, NULL));
    buffer_free(&bytes);
    require_ok(ckpt_store_set_metrics(store, "run@3", &(ckpt_metric){"loss", 0.25}, 1));
    ckpt_store_close(store);

    store = objects_open_store(0);
    require_ok(ckpt_store_detach(store, "run@1", "notes"));
    ckpt_store_close(store);
}

struct reading {
    struct storage *storage;
    struct sample_objects *into;
};

static int keep_object(void *arg, const char *key, uint64_t size)
{
    const struct reading *reading = arg;
    if (text_starts_with(key, CATALOG_FILE))
        return CKPT_OK;
    struct sample_object object = {.key = mem_strdup(key)};
    TRY(storage_get_all(reading->storage, key, size, size, &object.bytes, NULL));
    return VEC_PUSH(reading->into, object);
}

static void read_store(struct sample_objects *into, struct storage *storage)
{
    require_ok(storage_list(storage, "", "", keep_object, &(struct reading){storage, into}, NULL));
}

const struct sample_objects *sample_store(void)
{
    if (sample.count > 0)
        return &sample;
    objects_clear();
    save_checkpoints();
    change_checkpoints();
    read_store(&sample, objects_storage());
    return &sample;
}

const struct sample_objects *sample_first_store(void)
{
    if (first_sample.count > 0)
        return &first_sample;
    struct storage *storage;
    require_ok(storage_open(&storage, FIRST_STORE, 0));
    read_store(&first_sample, storage);
    storage_close(storage);
    require(first_sample.count > 0);
    return &first_sample;
}

bool sample_is(const struct sample_object *object, enum object_kind kind)
{
    struct cursor body;
    return envelope_open(&body, &object->bytes, kind) == CKPT_OK;
}

void sample_restore(const char *words)
{
    const struct sample_objects *both[] = {sample_first_store(), sample_store()};
    objects_clear();
    for (size_t i = 0; i < COUNT_OF(both); i++)
        VEC_EACH (object, both[i])
            if (strstr(object->key, words))
                objects_put(object->key, &object->bytes);
}

static void put_records(struct buffer *seed, const struct sample_objects *from, uint64_t first,
                        uint64_t last)
{
    VEC_EACH (object, from) {
        uint64_t number = key_record_number(object->key);
        if (number >= first && number <= last) {
            seed_break(seed);
            seed_put_versioned(seed, &object->bytes);
        }
    }
}

static void seed_log(struct buffer_list *seeds, const struct sample_objects *from)
{
    for (uint64_t last = 2; last <= 32; last *= 4)
        put_records(seeds_add(seeds), from, 1, last);
    VEC_EACH (object, from) {
        uint64_t number = key_snapshot_number(object->key);
        if (number == 0)
            continue;
        seed_put_versioned(seeds_add(seeds), &object->bytes);
        struct buffer *seed = seeds_add(seeds);
        seed_put_versioned(seed, &object->bytes);
        put_records(seed, from, number + 1, UINT64_MAX);
    }
}

/* Two records of version 1, then one from a later release, which says that it may be skipped. */
static void seed_mixed_log(struct buffer *seed)
{
    struct buffer object = {0};
    require_ok(record_encode(&object, &(struct record){.kind = RECORD_SKIPPED, .number = 3}));
    object.data[5] = 1;
    object.size -= sizeof(struct checksum);
    require_ok(envelope_seal(&object));
    put_records(seed, sample_first_store(), 1, 2);
    seed_break(seed);
    seed_put_versioned(seed, &object);
    buffer_free(&object);
}

void sample_seed_logs(struct buffer_list *seeds)
{
    seed_log(seeds, sample_store());
    seed_log(seeds, sample_first_store());
    seed_mixed_log(seeds_add(seeds));
}
