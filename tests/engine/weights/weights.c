/* Reading safetensors in place through the public API. */
#include "base/buffer.h"
#include "tests/support/scratch.h"

#include <chunkpoint/chunkpoint.h>

enum {
    ROWS = 2100, /* so that the tensor takes more than one read */
    COLUMNS = 1000
};

static ckpt_weights *weights;
static const int64_t shape[] = {ROWS, COLUMNS};

/* Each element of "grid" is its own index. */
static void open_file(void)
{
    const char *header =
        "{\"__metadata__\":{\"format\":\"pt\",\"a \\\"note\":\"\\u00e9\"},"
        "\"grid\":{\"dtype\":\"U32\",\"shape\":[2100,1000],\"data_offsets\":[3,8400003]},"
        "\"abc\":{\"dtype\":\"U8\",\"shape\":[3],\"data_offsets\":[0,3]}}";
    struct buffer file = {0};
    buffer_put_u32(&file, (uint32_t)strlen(header));
    buffer_put_u32(&file, 0);
    buffer_printf(&file, "%sabc", header);
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++)
        buffer_put_u32(&file, i);
    scratch_write(scratch_path("m.safetensors"), file.data, file.size);
    buffer_free(&file);
    expect_ok(ckpt_weights_open(&weights, scratch_path("m.safetensors"), NULL));
}

static void close_file(void)
{
    ckpt_weights_close(weights);
}

TestSuite(weights, .init = open_file, .fini = close_file);

static ckpt_piece grid(void *data)
{
    return (ckpt_piece){sizeof(ckpt_piece), .name = "grid", .ndim = 2, .shape = shape,
                        .data = data};
}

static int load(const ckpt_piece *pieces, size_t count, uint64_t *read_bytes)
{
    ckpt_op *op;
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    TRY(ckpt_weights_load(&op, weights, pieces, count));
    int rc = ckpt_op_wait(op, CKPT_FOREVER);
    ckpt_op_progress(&progress, op);
    ckpt_op_close(op);
    cr_assert(rc != CKPT_OK || progress.done_bytes == progress.total_bytes);
    if (read_bytes)
        *read_bytes = progress.read_bytes;
    return rc;
}

Test(weights, lists_tensors_by_name_and_gives_the_metadata)
{
    cr_assert_eq(ckpt_weights_count(weights), 2);
    cr_assert_str_eq(ckpt_weights_entry(weights, 0)->name, "abc");
    cr_assert_null(ckpt_weights_entry(weights, 2));
    cr_assert_null(ckpt_weights_find(weights, "ab"));
    const ckpt_entry *entry = ckpt_weights_find(weights, "grid");
    cr_assert(entry->dtype == CKPT_U32 && entry->ndim == 2 && entry->size == 4 * ROWS * COLUMNS);
    cr_assert_arr_eq(entry->shape, shape, sizeof shape);
    cr_assert_str_eq(ckpt_weights_metadata(weights),
                     "{\"format\":\"pt\",\"a \\\"note\":\"\\u00e9\"}");
}

Test(weights, fills_whole_tensors_and_transposed_boxes_in_one_load)
{
    static uint32_t whole[ROWS * COLUMNS], columns[3][ROWS - 1];
    ckpt_piece pieces[] = {grid(whole), grid(columns)};
    pieces[1].offset = (int64_t[]){1, 997};
    pieces[1].extent = (int64_t[]){ROWS - 1, 3};
    pieces[1].strides = (int64_t[]){1, ROWS - 1};
    expect_ok(load(pieces, 2, NULL));
    size_t wrong = 0;
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++)
        wrong += whole[i] != i;
    for (uint32_t column = 0; column < 3; column++)
        for (uint32_t row = 0; row < ROWS - 1; row++)
            wrong += columns[column][row] != (row + 1) * COLUMNS + 997 + column;
    cr_assert_eq(wrong, 0);
}

Test(weights, reads_only_what_the_pieces_span)
{
    uint32_t flat[2], box[2];
    ckpt_piece pieces[] = {grid(flat), grid(box)};
    pieces[0].flags = CKPT_PIECE_FLAT;
    pieces[0].first = 5;
    pieces[0].count = 2;
    pieces[1].offset = (int64_t[]){1000, 7};
    pieces[1].extent = (int64_t[]){2, 1};
    uint64_t read_bytes = 0;
    expect_ok(load(pieces, 2, &read_bytes));
    cr_assert(flat[0] == 5 && flat[1] == 6 && box[0] == 1000007 && box[1] == 1001007);
    cr_assert_eq(read_bytes, 4 * (2 + COLUMNS + 1));
}

Test(weights, refuses_pieces_that_do_not_fit)
{
    char room[4];
    ckpt_piece piece = grid(room);
    piece.dtype = CKPT_F32;
    expect_error(load(&piece, 1, NULL), CKPT_EINVAL, "tensor \"grid\": it was saved as U32");
    piece.name = "other";
    expect_error(load(&piece, 1, NULL), CKPT_ENOTFOUND, "has no tensor \"other\"");
    piece = (ckpt_piece){sizeof piece, .name = "abc", .data = room, .size = 2};
    expect_error(load(&piece, 1, NULL), CKPT_EINVAL, "its memory only 2");
}

Test(weights, a_load_outlives_its_handle)
{
    char text[4] = "";
    ckpt_op *op;
    ckpt_piece piece = {sizeof piece, .name = "abc", .data = text, .size = 3};
    expect_ok(ckpt_weights_load(&op, weights, &piece, 1));
    ckpt_weights_close(weights);
    weights = NULL;
    expect_ok(ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    cr_assert_str_eq(text, "abc");
}

Test(weights, a_file_that_changed_since_it_was_opened_is_refused)
{
    char text[3];
    ckpt_piece piece = {sizeof piece, .name = "abc", .data = text, .size = 3};
    scratch_write(scratch_path("m.safetensors"), "other", 5);
    expect_error(load(&piece, 1, NULL), CKPT_ECONFLICT, "changed while");
}
