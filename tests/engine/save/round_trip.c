/* Every kind of entry and memory layout comes back as it was saved. */
#include "tests/support/fixture.h"

static ckpt_store *store;
static ckpt_run *run;

static void set_up(void)
{
    store = fixture_store("store");
    run = fixture_run(store, "run");
}

static void tear_down(void)
{
    ckpt_run_close(run);
    ckpt_store_close(store);
}

TestSuite(tensors, .init = set_up, .fini = tear_down);

static ckpt_piece typed(const char *name, ckpt_dtype dtype, uint32_t ndim, const int64_t *shape)
{
    size_t bits = ckpt_dtype_bits(dtype);
    for (uint32_t d = 0; d < ndim; d++)
        bits *= (size_t)shape[d];
    ckpt_piece piece = fixture_tensor(name, bits / 8, bits + dtype);
    piece.dtype = dtype;
    piece.ndim = ndim;
    piece.shape = shape;
    return piece;
}

static int load(const ckpt_piece *pieces, size_t count)
{
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    int rc = ckpt_checkpoint_load(checkpoint, pieces, count);
    ckpt_checkpoint_close(checkpoint);
    return rc;
}

Test(tensors, every_dtype_returns_its_bits)
{
    static const int64_t shape[] = {37, 1004};
    ckpt_piece pieces[CKPT_F6_E3M2];
    for (ckpt_dtype dtype = CKPT_BOOL; dtype <= CKPT_F6_E3M2; dtype++) {
        cr_assert_eq(ckpt_dtype_parse(ckpt_dtype_name(dtype)), dtype);
        ckpt_piece *piece = &pieces[dtype - 1];
        *piece = typed(ckpt_dtype_name(dtype), dtype, 2, shape);
        for (size_t i = 1; i < piece->size; i += 2)
            ((uint8_t *)piece->data)[i] &= 0x83; /* so that the codec has something to do */
    }
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, pieces, COUNT_OF(pieces)));
    ckpt_progress done = fixture_progress(op);
    cr_assert_lt(done.written_bytes, done.total_bytes);
    cr_assert_eq(done.done_bytes, done.total_bytes);
    expect_ok(fixture_compare(store, scratch_format("run@%s", done.id), pieces, COUNT_OF(pieces)));
}

Test(tensors, scalars_empty_tensors_blobs_and_files_are_listed_in_order)
{
    ckpt_piece pieces[] = {
        fixture_tensor("sub/\xff.bin", 3 * MIB + 1, 1),
        fixture_tensor("same", 10, 2),
        fixture_tensor("nothing", 0, 0),
        typed("same", CKPT_C128, 0, NULL),
        typed("empty", CKPT_F32, 3, (int64_t[]){4, 0, 2}),
    };
    pieces[0].kind = CKPT_FILE;
    pieces[1].kind = pieces[2].kind = CKPT_BLOB;
    pieces[0].shape = pieces[1].shape = pieces[2].shape = NULL;
    pieces[2].data = pieces[4].data = NULL;
    expect_ok(ckpt_run_save(run, 0, pieces, COUNT_OF(pieces), NULL));
    expect_ok(fixture_compare(store, "run@0", pieces, COUNT_OF(pieces)));

    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    cr_assert_eq(ckpt_checkpoint_count(checkpoint), COUNT_OF(pieces));
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        const ckpt_piece *saved = &pieces[COUNT_OF(pieces) - 1 - i];
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        cr_assert_str_eq(entry->name, saved->name);
        cr_assert(entry->size == saved->size && entry->dtype == saved->dtype);
        cr_assert_eq(ckpt_checkpoint_find(checkpoint, saved->kind, saved->name, CKPT_SHARED),
                     entry);
    }
    cr_assert_eq(ckpt_checkpoint_entry(checkpoint, 0)->shape[2], 2);
    cr_assert_null(ckpt_checkpoint_entry(checkpoint, COUNT_OF(pieces)));
    cr_assert_eq(ckpt_checkpoint_info(checkpoint)->logical_bytes, 3 * MIB + 1 + 10 + 16);
    ckpt_checkpoint_close(checkpoint);
}

Test(tensors, a_checkpoint_may_hold_nothing)
{
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 5, NULL, 0));
    expect_ok(fixture_finish(op));
    expect_ok(fixture_compare(store, "run@5", NULL, 0));
}

enum {
    ROWS = 700,
    COLUMNS = 501 /* together more than one chunk, which ends inside a row */
};

static const struct layout {
    int64_t origin, strides[2];
} layouts[] = {
    {0, {COLUMNS, 1}},
    {0, {1, ROWS}},
    {ROWS * COLUMNS - 1, {-COLUMNS, -1}},
    {(ROWS - 1) * COLUMNS, {-COLUMNS, 1}},
    {3, {COLUMNS + 7, 1}},
    {1, {2 * COLUMNS, 2}},
    {0, {0, 1}},
    {0, {1, 0}},
    {9, {0, 0}},
};

static ckpt_piece laid_out(const char *name, const struct layout *layout, uint32_t *memory)
{
    static const int64_t shape[] = {ROWS, COLUMNS};
    return (ckpt_piece){.struct_size = sizeof(ckpt_piece),
                        .name = name,
                        .dtype = CKPT_U32,
                        .ndim = 2,
                        .shape = shape,
                        .strides = layout->strides,
                        .data = memory + layout->origin};
}

static bool same_values(const ckpt_piece *a, const ckpt_piece *b)
{
    for (int64_t i = 0; i < ROWS; i++)
        for (int64_t j = 0; j < COLUMNS; j++)
            if (((uint32_t *)a->data)[i * a->strides[0] + j * a->strides[1]] !=
                ((uint32_t *)b->data)[i * b->strides[0] + j * b->strides[1]])
                return false;
    return true;
}

Test(tensors, any_strides_load_under_any_others)
{
    size_t room = sizeof(uint32_t) * 2 * ROWS * COLUMNS;
    uint32_t *from = fixture_tensor("", room, 1).data, *to = fixture_alloc(room);
    ckpt_piece saved[COUNT_OF(layouts)];
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        saved[i] = laid_out(scratch_format("t%zu", i), &layouts[i], from);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, saved, COUNT_OF(saved)));
    expect_ok(fixture_finish(op));
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        ckpt_piece wanted = laid_out(saved[i].name, &layouts[(i + 1) % 6], to);
        expect_ok(load(&wanted, 1));
        cr_assert(same_values(&saved[i], &wanted), "layout %zu", i);
    }
    ckpt_piece broadcast = laid_out("t0", &layouts[6], to);
    expect_error(load(&broadcast, 1), CKPT_EINVAL, "stride of 0");
}

struct flow {
    uint8_t *bytes;
    bool writes;
    int status;
};

static int move_bytes(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct flow *through = arg;
    if (through->status != CKPT_OK && offset > 0)
        return through->status;
    memcpy(through->writes ? through->bytes + offset : bytes,
           through->writes ? bytes : through->bytes + offset, size);
    return CKPT_OK;
}

static ckpt_piece streamed(ckpt_piece piece, struct flow *through)
{
    piece.data = NULL;
    piece.stream = move_bytes;
    piece.stream_arg = through;
    return piece;
}

Test(tensors, streams_stand_in_for_memory)
{
    ckpt_piece w = fixture_tensor("w", 3 * MIB + 5, 1);
    struct flow in = {.bytes = w.data}, out = {.bytes = fixture_alloc(w.size), .writes = true};
    ckpt_piece source = streamed(w, &in), sink = streamed(w, &out);
    expect_ok(ckpt_run_save(run, 1, &source, 1, NULL));
    expect_ok(load(&sink, 1));
    cr_assert(memcmp(out.bytes, w.data, w.size) == 0);
    out.status = CKPT_ENOSPACE;
    expect_error(load(&sink, 1), CKPT_ENOSPACE, "tensor \"w\": its stream function failed");
}

Test(tensors, a_stream_may_fail_with_any_number_and_the_store_stays_sound)
{
    ckpt_piece w = fixture_tensor("w", 2 * MIB, 1);
    const int statuses[] = {-1, CKPT_EPENDING, CKPT_EUNKNOWN, 1000};
    for (size_t i = 0; i < COUNT_OF(statuses); i++) {
        ckpt_piece source = streamed(w, &(struct flow){.bytes = w.data, .status = statuses[i]});
        ckpt_op *op;
        expect_ok(fixture_submit(&op, run, 1, &source, 1));
        expect_error(fixture_finish(op), CKPT_EIO, "tensor \"w\": its stream function returned");
    }
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    ckpt_store *fresh = fixture_store("store");
    expect_ok(fixture_compare(fresh, "run", &w, 1));
    ckpt_store_close(fresh);
}

Test(tensors, pieces_narrower_than_a_byte_must_fall_on_whole_bytes)
{
    ckpt_piece w = typed("w", CKPT_F6_E2M3, 2, (int64_t[]){3, 8});
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    uint8_t got[9];
    ckpt_piece right = {.struct_size = sizeof right,
                        .name = "w",
                        .offset = (int64_t[]){0, 4},
                        .extent = (int64_t[]){3, 4},
                        .data = got};
    expect_ok(load(&right, 1));
    for (size_t row = 0; row < 3; row++)
        cr_assert(memcmp(got + 3 * row, (uint8_t *)w.data + 6 * row + 3, 3) == 0);
    right.offset = (int64_t[]){0, 2};
    expect_error(load(&right, 1), CKPT_EINVAL, "whole bytes");
    w.strides = (int64_t[]){8, 1};
    expect_error(load(&w, 1), CKPT_EINVAL, "dtype of whole bytes");
}

Test(tensors, a_load_checks_every_piece_before_it_changes_any)
{
    ckpt_piece saved[] = {fixture_tensor("a", 100, 1), typed("b", CKPT_F32, 2, (int64_t[]){2, 3})};
    expect_ok(ckpt_run_save(run, 1, saved, 2, NULL));
    const struct {
        ckpt_piece piece;
        int status;
        const char *words;
    } cases[] = {
        {{.name = "c", .size = 24}, CKPT_ENOTFOUND, "has no tensor \"c\""},
        {{.name = "b", .kind = CKPT_BLOB, .size = 24}, CKPT_ENOTFOUND, "has no blob \"b\""},
        {{.name = "b", .dtype = CKPT_BF16, .size = 24}, CKPT_EINVAL, "saved as F32, not BF16"},
        {{.name = "b", .ndim = 2, .shape = (int64_t[]){3, 2}}, CKPT_EINVAL, "[2, 3], not [3, 2]"},
        {{.name = "b", .size = 23}, CKPT_EINVAL, "its memory only 23"},
        {{.name = "b"}, CKPT_EINVAL, "no shape or size"},
        {{.name = "b", .size = 4, .strides = (int64_t[]){1, 2}}, CKPT_EINVAL, "for its strides"},
        {{.name = "b", .extent = (int64_t[]){2, 4}}, CKPT_EINVAL, "outside the shape"},
        {{.name = "b", .flags = CKPT_PIECE_FLAT, .first = 5, .count = 2}, CKPT_EINVAL, "outside"},
    };
    uint8_t *memory = fixture_alloc(100), *zeros = fixture_alloc(100);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ckpt_piece wanted[] = {saved[0], cases[i].piece};
        wanted[0].data = wanted[1].data = memory;
        wanted[1].struct_size = sizeof *wanted;
        expect_error(load(wanted, 2), cases[i].status, cases[i].words);
        cr_assert(memcmp(memory, zeros, 100) == 0);
    }
}

Test(tensors, a_subset_reads_only_the_chunks_that_it_needs)
{
    ckpt_piece saved[] = {fixture_tensor("a", 8 * MIB, 1), fixture_tensor("b", 100, 2)};
    expect_ok(ckpt_run_save(run, 1, saved, 2, NULL));
    faults_reset();
    expect_ok(fixture_compare(store, "run", &saved[1], 1));
    cr_assert_eq(faults_bytes(FAULT_GET, "/pack-"), 100);

    ckpt_piece middle = saved[0];
    middle.flags = CKPT_PIECE_FLAT;
    middle.first = 5 * MIB - 10;
    middle.size = middle.count = 20;
    middle.data = (uint8_t *)middle.data + middle.first;
    faults_reset();
    expect_ok(fixture_compare(store, "run", &middle, 1));
    cr_assert_leq(faults_bytes(FAULT_GET, "/pack-"), 2 * MIB + 16 * KIB);
}

Test(tensors, tied_tensors_load_into_one_buffer)
{
    ckpt_piece tied[] = {fixture_tensor("a", 3 * MIB, 1), fixture_tensor("b", 3 * MIB, 1)};
    expect_ok(ckpt_run_save(run, 1, tied, 2, NULL));
    const void *saved = tied[0].data;
    tied[0].data = tied[1].data = fixture_alloc(3 * MIB);
    expect_ok(load(tied, 2));
    cr_assert(memcmp(saved, tied[0].data, 3 * MIB) == 0);
}

Test(tensors, bad_pieces_are_refused_and_change_nothing)
{
    char *long_name = memset(fixture_alloc(CKPT_MAX_NAME_BYTES + 2), 'n', CKPT_MAX_NAME_BYTES + 1);
    int64_t four[] = {4}, many[CKPT_MAX_DIMS + 1] = {0};
    const struct {
        ckpt_piece piece;
        int status;
        const char *words;
    } cases[] = {
        {{.dtype = CKPT_U8}, CKPT_EINVAL, "needs a name"},
        {{.name = long_name, .dtype = CKPT_U8}, CKPT_ELIMIT, "limit of 4096 bytes"},
        {{.name = "\xff", .dtype = CKPT_U8}, CKPT_EINVAL, "not UTF-8"},
        {{.name = "w"}, CKPT_EINVAL, "unknown dtype"},
        {{.name = "w", .kind = (ckpt_kind)3}, CKPT_EINVAL, "known kind"},
        {{.name = "w", .dtype = CKPT_U8, .flags = 1 << 20}, CKPT_EUNSUPPORTED, "flag"},
        {{.name = "w", .dtype = CKPT_U8, .ndim = 1}, CKPT_EINVAL, "no shape"},
        {{.name = "w", .dtype = CKPT_U8, .ndim = 33, .shape = many}, CKPT_ELIMIT, "33 dimensions"},
        {{.name = "w", .dtype = CKPT_U8, .ndim = 1, .shape = (int64_t[]){-1}},
         CKPT_EINVAL,
         "negative"},
        {{.name = "w", .dtype = CKPT_U8, .ndim = 3, .shape = (int64_t[]){0, 1LL << 32, 1LL << 32}},
         CKPT_ELIMIT,
         "overflows"},
        {{.name = "w", .dtype = CKPT_F4}, CKPT_EINVAL, "whole bytes"},
        {{.name = "w", .dtype = CKPT_F32, .ndim = 1, .shape = four, .size = 15},
         CKPT_EINVAL,
         "memory only 15"},
        {{.name = "w",
          .dtype = CKPT_F32,
          .ndim = 1,
          .shape = four,
          .strides = (int64_t[]){INT64_MAX}},
         CKPT_EINVAL,
         "overflows"},
        {{.name = "w", .dtype = CKPT_U8, .ndim = 1, .shape = four, .offset = four},
         CKPT_EINVAL,
         "needs an extent"},
        {{.name = "w", .dtype = CKPT_U8, .ndim = 1, .shape = four, .count = 4},
         CKPT_EINVAL,
         "CKPT_PIECE_FLAT"},
        {{.name = "w", .dtype = CKPT_U8, .stream = move_bytes}, CKPT_EINVAL, "either"},
        {{.name = "w", .kind = CKPT_BLOB, .size = UINT64_MAX}, CKPT_ELIMIT, "overflows"},
        {{.name = "a/../../b", .kind = CKPT_FILE}, CKPT_EINVAL, "relative path"},
        {{.name = "/a", .kind = CKPT_FILE}, CKPT_EINVAL, "relative path"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ckpt_piece piece = cases[i].piece;
        piece.struct_size = sizeof piece;
        piece.data = many;
        expect_error(ckpt_run_save(run, 1, &piece, 1, NULL), cases[i].status, cases[i].words);
    }
    cr_assert_eq(fixture_objects("store", "log/").count, 0);
}

Test(tensors, too_many_pieces_are_refused_before_any_is_read)
{
    ckpt_piece w = fixture_tensor("w", 4, 1);
    expect_error(ckpt_run_save(run, 1, &w, SIZE_MAX, NULL), CKPT_ELIMIT, "limit of 4000000 pieces");
    ckpt_save *save;
    expect_ok(ckpt_save_begin(&save, run, 1, NULL));
    expect_ok(ckpt_save_add(save, &w, 1));
    expect_error(ckpt_save_add(save, &w, CKPT_MAX_ENTRIES), CKPT_ELIMIT, "limit of 4000000 pieces");
    expect_error(ckpt_save_submit(NULL, save), CKPT_ELIMIT, "limit of 4000000 pieces");
    cr_assert_eq(fixture_objects("store", "log/").count, 0);
}

Test(tensors, input_at_the_limits_is_kept)
{
    int64_t shape[CKPT_MAX_DIMS];
    for (size_t d = 0; d < CKPT_MAX_DIMS; d++)
        shape[d] = d % 4 ? 1 : 2;
    char *name = memset(fixture_alloc(CKPT_MAX_NAME_BYTES + 1), 'n', CKPT_MAX_NAME_BYTES);
    ckpt_piece w = typed(name, CKPT_I16, CKPT_MAX_DIMS, shape);
    char *json =
        memset(fixture_alloc(CKPT_MAX_METADATA_BYTES + 2), ' ', CKPT_MAX_METADATA_BYTES + 1);
    json[0] = '1';
    ckpt_save_options options = {.struct_size = sizeof options, .metadata = json};
    expect_error(ckpt_run_save(run, INT64_MAX, &w, 1, &options), CKPT_ELIMIT, "metadata");
    json[CKPT_MAX_METADATA_BYTES] = '\0';
    expect_error(ckpt_run_save(run, -1, &w, 1, &options), CKPT_EINVAL, "negative");
    expect_ok(ckpt_run_save(run, INT64_MAX, &w, 1, &options));
    expect_ok(fixture_compare(store, "run@9223372036854775807", &w, 1));
}

Test(tensors, bad_options_are_refused)
{
    const struct {
        ckpt_save_options options;
        int status;
        const char *words;
    } cases[] = {
        {{.metadata = "{\"a\": }"}, CKPT_EINVAL, "not JSON"},
        {{.flags = 1 << 20}, CKPT_EUNSUPPORTED, "flags"},
        {{.tags = (const char *[]){"123"}, .tag_count = 1}, CKPT_EINVAL, "cannot be a tag"},
        {{.metrics = &(ckpt_metric){"a\nb", 1}, .metric_count = 1}, CKPT_EINVAL, "control"},
        {{.metric_count = 1}, CKPT_EINVAL, "NULL"},
        {{.metric_count = CKPT_MAX_METRICS + 1}, CKPT_ELIMIT, "limit"},
        {{.base = "other@1"}, CKPT_ENOTFOUND, "the base"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ckpt_save_options options = cases[i].options;
        options.struct_size = sizeof options;
        expect_error(ckpt_run_save(run, 1, NULL, 0, &options), cases[i].status, cases[i].words);
    }
    cr_assert_eq(fixture_objects("store", "log/").count, 0);
}
