/* The statistics of each tensor of a checkpoint, taken from the chunks as they are read. */
#include "base/table.h"
#include "engine/inspect/moments.h"
#include "engine/inspect/streaming.h"

#include <math.h>

struct tensor_stats {
    const ckpt_entry *entry;
    pthread_mutex_t *lock;
    struct moments moments;
};

struct stats {
    ckpt_checkpoint *checkpoint;
    pthread_mutex_t lock;
    VEC(struct tensor_stats) tensors;
    VEC(ckpt_piece) pieces;
};

static int take_values(void *arg, uint64_t offset, void *bytes, size_t size)
{
    struct tensor_stats *tensor = arg;
    size_t width = dtype_part_bytes(tensor->entry->dtype);
    if (offset % width != 0 || size % width != 0)
        return fail(CKPT_ECORRUPT, "%s is cut within an element", entry_label(tensor->entry).text);
    struct moments moments = {0};
    moments_add(&moments, (struct elements){tensor->entry->dtype, bytes}, size / width);
    pthread_mutex_lock(tensor->lock);
    moments_merge(&tensor->moments, &moments);
    pthread_mutex_unlock(tensor->lock);
    return CKPT_OK;
}

static void add_row(ckpt_table *report, const struct tensor_stats *tensor)
{
    const struct moments *moments = &tensor->moments;
    ckpt_dtype dtype = tensor->entry->dtype;
    bool is_real = dtype != CKPT_C64 && dtype != CKPT_C128;
    const double cells[] = {(double)sqrtl(moments->squares), moments->least, moments->most,
                            (double)(moments->sum / max_u64(moments->count, 1))};
    table_add_entry(report, tensor->entry);
    for (size_t i = 0; i < COUNT_OF(cells); i++) {
        if (moments->count > 0 && (is_real || i == 0))
            table_add_real(report, cells[i]);
        else
            table_add_null(report);
    }
    table_add_integer(report, (int64_t)moments->nans);
    table_add_integer(report, (int64_t)moments->infinities);
}

static int run_stats(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"name", "kind", "rank", "norm",      "min",
                                          "max",  "mean", "nans", "infinities"};
    struct stats *stats = arg;
    for (size_t i = 0; i < ckpt_checkpoint_count(stats->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(stats->checkpoint, i);
        if (entry->kind == CKPT_TENSOR)
            TRY(VEC_PUSH(&stats->tensors,
                         (struct tensor_stats){.entry = entry, .lock = &stats->lock}));
    }
    VEC_EACH (tensor, &stats->tensors) {
        if (!dtype_is_numeric(tensor->entry->dtype) || tensor->entry->size == 0)
            continue;
        ckpt_piece piece = piece_for_entry(tensor->entry);
        piece.stream = take_values;
        piece.stream_arg = tensor;
        op_meter(op)->total_bytes += tensor->entry->size;
        TRY(VEC_PUSH(&stats->pieces, piece));
    }
    TRY(stream_pieces(stats->checkpoint, stats->pieces.items, stats->pieces.count, op_meter(op)));
    ckpt_table *report;
    TRY(op_new_report(&report, op, columns, COUNT_OF(columns)));
    VEC_EACH (tensor, &stats->tensors)
        add_row(report, tensor);
    return CKPT_OK;
}

static void release_stats(void *arg)
{
    struct stats *stats = arg;
    pthread_mutex_destroy(&stats->lock);
    VEC_FREE(&stats->tensors);
    VEC_FREE(&stats->pieces);
    ckpt_checkpoint_close(stats->checkpoint);
    mem_free(stats);
}

int ckpt_checkpoint_stats(ckpt_op **op, ckpt_checkpoint *checkpoint)
{
    REQUIRE(op);
    *op = NULL;
    TRY(checkpoint_check(checkpoint));
    struct stats *stats = mem_alloc(1, sizeof *stats);
    if (!stats)
        return CKPT_ENOMEM;
    stats->checkpoint = checkpoint_retain(checkpoint);
    pthread_mutex_init(&stats->lock, NULL);
    return op_start(op, run_stats, release_stats, stats);
}
