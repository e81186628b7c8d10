/* Joining device copies. At most one is pending: the next either extends it or flushes it. */
#include "engine/gpu/copy_batch.h"

int copy_batch_flush(struct copy_batch *batch)
{
    struct copy_rows rows = batch->pending;
    batch->pending = (struct copy_rows){0};
    if (rows.count == 0)
        return CKPT_OK;
    batch->stream->busy = true;
    return batch->stream->cuda->copy(&rows, batch->stream->stream);
}

static int64_t distance(const uint8_t *from, const uint8_t *to)
{
    return (int64_t)((uintptr_t)to - (uintptr_t)from);
}

static bool is_pitch(int64_t step, size_t width)
{
    return step >= (int64_t)width && step <= INT32_MAX;
}

static bool join(struct copy_rows *last, const uint8_t *to, const uint8_t *from, size_t size)
{
    int64_t to_step = distance(last->to, to), from_step = distance(last->from, from);
    if (last->count == 1 && to_step == (int64_t)last->width && from_step == to_step) {
        last->width += size;
        return true;
    }
    if (size != last->width)
        return false;
    if (last->count == 1 && is_pitch(to_step, size) && is_pitch(from_step, size)) {
        last->to_pitch = to_step;
        last->from_pitch = from_step;
    } else if (last->count == 1 || to_step != (int64_t)last->count * last->to_pitch ||
               from_step != (int64_t)last->count * last->from_pitch) {
        return false;
    }
    last->count++;
    return true;
}

static int add(struct copy_batch *batch, const void *owner, struct copy_rows rows)
{
    if (batch->pending.count > 0 && owner == batch->owner &&
        join(&batch->pending, rows.to, rows.from, rows.width))
        return CKPT_OK;
    TRY(copy_batch_flush(batch));
    batch->owner = owner;
    batch->pending = rows;
    batch->pending.count = 1;
    return CKPT_OK;
}

int copy_batch_read(struct copy_batch *batch, const struct view *view, uint64_t local, uint8_t *to,
                    size_t size)
{
    for (size_t done = 0, run; done < size; done += run) {
        const uint8_t *from = view_run(&run, view, local + done, size - done);
        TRY(add(batch, view, (struct copy_rows){.to = to + done, .from = from, .width = run}));
    }
    return CKPT_OK;
}

int copy_batch_write(struct copy_batch *batch, const struct view *view, uint64_t local,
                     const uint8_t *from, size_t size)
{
    for (size_t done = 0, run; done < size; done += run) {
        uint8_t *to = view_run(&run, view, local + done, size - done);
        TRY(add(batch, view, (struct copy_rows){.to = to, .from = from + done, .width = run}));
    }
    return CKPT_OK;
}

int copy_batch_copy(struct copy_batch *batch, uint8_t *to, const uint8_t *from, size_t size)
{
    return add(batch, NULL, (struct copy_rows){.to = to, .from = from, .width = size});
}
