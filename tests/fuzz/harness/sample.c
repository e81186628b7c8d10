#include "tests/fuzz/harness/sample.h"

#include "engine/log/snapshot.h"
#include "engine/ops/store.h"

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

static sample_objects sample;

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
    save("fork", 1, ranges, 2, (ckpt_save_options){.base = "run@1"});
}

/* The records that only a crash, a mirror or damage would bring about. */
static int compose_rare(void *arg, state *now, record *change)
{
    static location place = {.offset = WHOLE_PACK};
    run_state *run;
    TRY(state_find_run(&run, now, "fork"));
    change->kind = *(const record_kind *)arg;
    change->run = "fork";
    change->save = (uid){{1}};
    change->damaged = &place;
    change->damaged_count = 1;
    bool names_one = change->kind == RECORD_DAMAGE || change->kind == RECORD_RELEASE;
    return names_one ? record_add_id(change, run->checkpoints.items->facts.id) : CKPT_OK;
}

static int write_snapshot(void *arg, state *now)
{
    snapshot_write(now, arg);
    return CKPT_OK;
}

static int compose_reset(void *arg, state *now, record *change)
{
    buffer *bytes = arg;
    TRY(state_encode(bytes, now));
    change->kind = RECORD_RESET;
    change->state = bytes->data;
    change->state_size = bytes->size;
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
    record_kind rare[] = {RECORD_BEGIN,  RECORD_ABORT,  RECORD_RELEASE,
                          RECORD_DAMAGE, RECORD_POLICY, RECORD_BEGIN};
    for (size_t i = 0; i < COUNT_OF(rare); i++)
        require_ok(log_append(&store->log, compose_rare, &rare[i], NULL));
    require_ok(log_look(&store->log, write_snapshot, store->io, NULL));
    buffer bytes = {0};
    require_ok(log_append(&store->log, compose_reset, &bytes, NULL));
    buffer_free(&bytes);
    require_ok(ckpt_store_set_metrics(store, "run@3", &(ckpt_metric){"loss", 0.25}, 1));
    ckpt_store_close(store);

    store = objects_open_store(0);
    require_ok(ckpt_store_detach(store, "run@1", "notes"));
    ckpt_store_close(store);
}

static int keep_object(void *arg, const char *key, uint64_t size)
{
    sample_object object = {.key = mem_strdup(key)};
    TRY(storage_get_all(arg, key, size, size, &object.bytes, NULL));
    return VEC_PUSH(&sample, object);
}

const sample_objects *sample_store(void)
{
    if (sample.count > 0)
        return &sample;
    objects_clear();
    save_checkpoints();
    change_checkpoints();
    require_ok(storage_list(objects_storage(), "", "", keep_object, objects_storage(), NULL));
    return &sample;
}

bool sample_is(const sample_object *object, object_kind kind)
{
    cursor body;
    return envelope_open(&body, &object->bytes, kind) == CKPT_OK;
}

void sample_restore(const char *words)
{
    const sample_objects *all = sample_store();
    objects_clear();
    VEC_EACH (object, all)
        if (strstr(object->key, words))
            objects_put(object->key, &object->bytes);
}

static void put_records(buffer *seed, uint64_t first, uint64_t last)
{
    VEC_EACH (object, &sample) {
        uint64_t number = key_record_number(object->key);
        if (number >= first && number <= last) {
            seed_break(seed);
            seed_put(seed, fuzz_body(&object->bytes));
        }
    }
}

void sample_seed_logs(buffer_list *seeds)
{
    sample_store();
    for (uint64_t last = 2; last <= 32; last *= 2)
        put_records(seeds_add(seeds), 1, last);
    VEC_EACH (object, &sample) {
        uint64_t number = key_snapshot_number(object->key);
        if (number == 0)
            continue;
        seed_put(seeds_add(seeds), fuzz_body(&object->bytes));
        buffer *seed = seeds_add(seeds);
        seed_put(seed, fuzz_body(&object->bytes));
        put_records(seed, number + 1, UINT64_MAX);
    }
}
