/* How far the values of two checkpoints differ. The two may be cut differently, so a window of the
 * first is loaded, and the same elements of the second are compared with it as they are read. */
#include "base/table.h"
#include "engine/inspect/moments.h"
#include "engine/inspect/streaming.h"
#include "engine/tensor/entry.h"

#include <math.h>
#include <string.h>

enum {
    WINDOW_BYTES = 64 << 20,
    MOST_SPANS = 4096
};

/* The columns of ckpt_checkpoint_diff. */
enum {
    NAME,
    KIND,
    RANK,
    CHANGE,
    BYTES,
    CHANGED_BYTES
};

struct compared_tensor {
    const ckpt_entry *before, *after; /* NULL if its values are not compared */
    bool has_same_shape;
    struct distance distance;
};

struct span {
    struct compared_tensor *tensor;
    const uint8_t *before;
    pthread_mutex_t *lock;
};

struct value_diff {
    ckpt_checkpoint *from, *to;
    struct meter *meter;
    ckpt_table *rows;
    struct compared_tensor *tensors; /* one for each row */
    pthread_mutex_t lock;

    struct pages window;
    size_t used, count;
    struct span spans[MOST_SPANS];
    ckpt_piece loaded[MOST_SPANS], streamed[MOST_SPANS];
};

static int compare_values(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct span *span = arg;
    const ckpt_entry *before = span->tensor->before, *after = span->tensor->after;
    size_t width = dtype_part_bytes(after->dtype);
    size_t whole = ckpt_dtype_bits(after->dtype) / 8;
    if (offset % whole != 0 || size % whole != 0)
        return fail(CKPT_ECORRUPT, "%s is cut within an element", entry_label(after).text);
    struct distance distance = {0};
    const uint8_t *same = span->before + offset / width * dtype_part_bytes(before->dtype);
    distance_add(&distance, (struct elements){before->dtype, same},
                 (struct elements){after->dtype, bytes}, size / width);
    pthread_mutex_lock(span->lock);
    distance_merge(&span->tensor->distance, &distance);
    pthread_mutex_unlock(span->lock);
    return CKPT_OK;
}

static int flush_window(struct value_diff *diff)
{
    size_t count = diff->count;
    diff->used = diff->count = 0;
    TRY(stream_pieces(diff->from, diff->loaded, count, diff->meter));
    return stream_pieces(diff->to, diff->streamed, count, diff->meter);
}

static ckpt_piece piece_for_range(const ckpt_entry *entry, uint64_t first, uint64_t count)
{
    ckpt_piece piece = piece_for_entry(entry);
    piece.flags |= CKPT_PIECE_FLAT;
    piece.first = (int64_t)first;
    piece.count = (int64_t)count;
    return piece;
}

static int compare_tensor(struct value_diff *diff, struct compared_tensor *tensor)
{
    uint64_t width = ckpt_dtype_bits(tensor->before->dtype) / 8, all = tensor->before->size / width;
    for (uint64_t first = 0, count; first < all; first += count) {
        count = min_u64(all - first, WINDOW_BYTES / width);
        if (diff->count == MOST_SPANS || diff->used + count * width > WINDOW_BYTES)
            TRY(flush_window(diff));
        size_t at = diff->count++;
        diff->loaded[at] = piece_for_range(tensor->before, first, count);
        diff->loaded[at].data = diff->window.data + diff->used;
        diff->spans[at] = (struct span){tensor, diff->loaded[at].data, &diff->lock};
        diff->streamed[at] = piece_for_range(tensor->after, first, count);
        diff->streamed[at].stream = compare_values;
        diff->streamed[at].stream_arg = &diff->spans[at];
        diff->used += count * width;
    }
    return CKPT_OK;
}

static bool is_comparable(ckpt_dtype a, ckpt_dtype b)
{
    return dtype_is_numeric(a) && dtype_is_numeric(b) && dtype_is_complex(a) == dtype_is_complex(b);
}

static bool cell_is(const struct value_diff *diff, size_t row, size_t column, const char *text)
{
    return strcmp(ckpt_table_get(diff->rows, row, column)->text, text) == 0;
}

static void choose_tensor(struct value_diff *diff, size_t row)
{
    if (!cell_is(diff, row, KIND, kind_name(CKPT_TENSOR)) || cell_is(diff, row, CHANGE, "same"))
        return;
    const char *name = ckpt_table_get(diff->rows, row, NAME)->text;
    const ckpt_value *cell = ckpt_table_get(diff->rows, row, RANK);
    int32_t rank = cell->type == CKPT_VALUE_NULL ? CKPT_SHARED : (int32_t)cell->integer;
    const ckpt_entry *before = ckpt_checkpoint_find(diff->from, CKPT_TENSOR, name, rank),
                     *after = ckpt_checkpoint_find(diff->to, CKPT_TENSOR, name, rank);
    struct compared_tensor *tensor = &diff->tensors[row];
    tensor->has_same_shape = before && after && entry_same_shape(before, after->ndim, after->shape);
    if (!tensor->has_same_shape || !is_comparable(before->dtype, after->dtype))
        return;
    tensor->before = before;
    tensor->after = after;
    diff->meter->total_bytes += before->size + after->size;
}

static void add_distance(ckpt_table *report, const struct distance *distance)
{
    const struct moments *differences = &distance->differences;
    double beyond = differences->nans ? NAN : differences->infinities ? INFINITY : 0;
    double norm = beyond + (double)sqrtl(differences->squares);
    table_add_integer(report, (int64_t)distance->changed);
    table_add_real(report, beyond + fmax(fabs(differences->least), fabs(differences->most)));
    table_add_real(report, norm);
    table_add_real(report, norm == 0 ? 0 : norm / (double)sqrtl(distance->before.squares));
}

/* The values settle what the manifests left open. */
static void add_row(ckpt_table *report, const struct value_diff *diff, size_t row)
{
    const struct compared_tensor *tensor = &diff->tensors[row];
    bool settles = tensor->before && cell_is(diff, row, CHANGE, "resharded");
    bool is_same = tensor->distance.changed == 0;
    for (size_t column = NAME; column <= CHANGED_BYTES; column++) {
        if (settles && column == CHANGE)
            table_add_text(report, is_same ? "same" : "changed");
        else if (column == CHANGE && tensor->has_same_shape &&
                 cell_is(diff, row, CHANGE, "reshaped"))
            table_add_text(report, "retyped");
        else if (settles && is_same && column == CHANGED_BYTES)
            table_add_integer(report, 0);
        else
            table_add_value(report, ckpt_table_get(diff->rows, row, column));
    }
    if (tensor->before ||
        (cell_is(diff, row, KIND, kind_name(CKPT_TENSOR)) && cell_is(diff, row, CHANGE, "same")))
        add_distance(report, &tensor->distance);
    else
        for (size_t column = CHANGED_BYTES + 1; column < ckpt_table_columns(report); column++)
            table_add_null(report);
}

static int run_diff(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {
        "name",          "kind",           "rank",     "change",    "bytes",
        "changed_bytes", "changed_values", "max_diff", "diff_norm", "relative_diff"};
    struct value_diff *diff = arg;
    diff->meter = op_meter(op);
    TRY(ckpt_checkpoint_diff(&diff->rows, diff->from, diff->to));
    size_t rows = ckpt_table_rows(diff->rows);
    diff->tensors = mem_alloc(rows, sizeof *diff->tensors);
    TRY(diff->tensors ? pages_reserve(&diff->window, WINDOW_BYTES) : CKPT_ENOMEM);
    for (size_t row = 0; row < rows; row++)
        choose_tensor(diff, row);
    for (size_t row = 0; row < rows; row++)
        TRY(diff->tensors[row].before ? compare_tensor(diff, &diff->tensors[row]) : CKPT_OK);
    TRY(flush_window(diff));
    ckpt_table *report;
    TRY(op_new_report(&report, op, columns, COUNT_OF(columns)));
    for (size_t row = 0; row < rows; row++)
        add_row(report, diff, row);
    return CKPT_OK;
}

static void release_diff(void *arg)
{
    struct value_diff *diff = arg;
    pthread_mutex_destroy(&diff->lock);
    pages_free(&diff->window);
    mem_free(diff->tensors);
    ckpt_table_free(diff->rows);
    ckpt_checkpoint_close(diff->from);
    ckpt_checkpoint_close(diff->to);
    mem_free(diff);
}

int ckpt_checkpoint_diff_values(ckpt_op **op, ckpt_checkpoint *from, ckpt_checkpoint *to)
{
    REQUIRE(op);
    *op = NULL;
    TRY(checkpoint_check(from));
    TRY(checkpoint_check(to));
    struct value_diff *diff = mem_alloc(1, sizeof *diff);
    if (!diff)
        return CKPT_ENOMEM;
    diff->from = checkpoint_retain(from);
    diff->to = checkpoint_retain(to);
    pthread_mutex_init(&diff->lock, NULL);
    return op_start(op, run_diff, release_diff, diff);
}
