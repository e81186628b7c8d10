/* Building views of a caller's pieces, and copying bytes through them. */
#include "engine/tensor/view.h"

#include "base/copy.h"

#include <inttypes.h>
#include <string.h>

/* Drops dimensions of one element and joins those that follow on in memory. */
static int simplify_strides(struct view *out, uint32_t ndim, const int64_t *extent,
                            const int64_t *strides, struct arena *arena)
{
    int64_t item = (int64_t)out->unit;
    int64_t grid[2][CKPT_MAX_DIMS];
    uint32_t kept = 0;
    for (uint32_t d = ndim; d-- > 0;) {
        int64_t stride, reach;
        if (extent[d] == 1)
            continue;
        if (__builtin_mul_overflow(strides[d], item, &stride) ||
            __builtin_mul_overflow(stride, extent[d] * CKPT_MAX_DIMS, &reach))
            return fail(CKPT_EINVAL, "the stride %" PRId64 " overflows", strides[d]);
        if (kept == 0 && stride == (int64_t)out->unit) {
            out->unit *= (uint64_t)extent[d];
        } else if (kept > 0 && stride == grid[0][kept - 1] * grid[1][kept - 1]) {
            grid[0][kept - 1] *= extent[d];
        } else {
            grid[0][kept] = extent[d];
            grid[1][kept++] = stride;
        }
    }
    if (kept == 0)
        return CKPT_OK;
    out->ndim = kept;
    out->extent = arena_copy(arena, grid[0], kept * sizeof(int64_t));
    out->stride = arena_copy(arena, grid[1], kept * sizeof(int64_t));
    return out->extent && out->stride ? CKPT_OK : CKPT_ENOMEM;
}

int view_of_piece(struct view *out, const ckpt_entry *entry, const struct region *region,
                  const ckpt_piece *given, struct arena *arena)
{
    *out = (struct view){
        .data = given->data, .stream = given->stream, .stream_arg = given->stream_arg};
    if (region->size == 0)
        return CKPT_OK;
    if (!given->data == !given->stream)
        return fail(CKPT_EINVAL, "a piece needs either `data` or `stream`");
    out->on_device = given->flags & CKPT_PIECE_DEVICE;
    if (out->on_device && given->stream)
        return fail(CKPT_EINVAL, "a device piece needs `data`");
    if (given->stream && !(out->stream_label = arena_strdup(arena, entry_label(entry).text)))
        return CKPT_ENOMEM;
    if (given->strides) {
        out->unit = ckpt_dtype_bits(entry->dtype) / 8;
        if (out->unit == 0 || given->stream)
            return fail(CKPT_EINVAL, "strides need memory, and a dtype of whole bytes");
        if (given->flags & CKPT_PIECE_FLAT)
            TRY(simplify_strides(out, 1, &given->count, given->strides, arena));
        else
            TRY(simplify_strides(out, entry->ndim, given->extent ? given->extent : entry->shape,
                                 given->strides, arena));
    }
    if (out->ndim == 0 && given->size != 0 && given->size < region->size)
        return fail(CKPT_EINVAL, "the piece has %" PRIu64 " bytes, but its memory only %" PRIu64,
                    region->size, given->size);
    return CKPT_OK;
}

bool view_repeats(const struct view *view)
{
    for (uint32_t d = 0; d < view->ndim; d++)
        if (view->stride[d] == 0)
            return true;
    return false;
}

int view_of_destination(struct view *out, struct region *region, const ckpt_entry *entry,
                        const ckpt_piece *given, struct arena *arena)
{
    if (given->dtype != CKPT_DTYPE_NONE && given->dtype != entry->dtype)
        return fail(CKPT_EINVAL, "it was saved as %s, not %s", ckpt_dtype_name(entry->dtype),
                    ckpt_dtype_name(given->dtype) ? ckpt_dtype_name(given->dtype)
                                                  : "an unknown dtype");
    if (given->shape && !entry_same_shape(entry, given->ndim, given->shape))
        return fail(CKPT_EINVAL, "it was saved with the shape %s, not %s",
                    shape_label(entry->ndim, entry->shape).text,
                    shape_label((uint32_t)min_u64(given->ndim, CKPT_MAX_DIMS), given->shape).text);
    /* With nothing to say how large the destination is, a changed model would overrun it. */
    bool bounded = given->shape || given->extent || (given->size && !given->strides) ||
                   given->stream || (given->flags & CKPT_PIECE_FLAT) || entry->ndim == 0 ||
                   entry->size == 0;
    if (!bounded)
        return fail(CKPT_EINVAL, "it has the shape %s, and the piece gives no shape%s",
                    shape_label(entry->ndim, entry->shape).text,
                    given->strides ? " for its strides" : " or size");
    TRY(region_of_piece(region, entry, given, arena));
    TRY(view_of_piece(out, entry, region, given, arena));
    if (view_repeats(out))
        return fail(CKPT_EINVAL, "a destination cannot have a stride of 0");
    return CKPT_OK;
}

uint8_t *view_direct(const struct view *view, uint64_t local)
{
    return view->data && view->ndim == 0 && !view->on_device ? view->data + local : NULL;
}

uint8_t *view_run(size_t *run, const struct view *view, uint64_t local, size_t size)
{
    *run = size;
    if (view->ndim == 0)
        return view->data + local;
    uint64_t index = local / view->unit, within = local % view->unit;
    int64_t at = (int64_t)within;
    for (uint32_t d = 0; d < view->ndim; index /= (uint64_t)view->extent[d++])
        at += (int64_t)(index % (uint64_t)view->extent[d]) * view->stride[d];
    *run = min_u64(view->unit - within, size);
    return view->data + at;
}

/* Inlined with a constant size, each copy is one move. */
static inline __attribute__((always_inline)) void copy_units(uint8_t *to, int64_t to_step,
                                                             const uint8_t *from, int64_t from_step,
                                                             int64_t count, size_t size)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, size);
}

static void copy_row(uint8_t *to, int64_t to_step, const uint8_t *from, int64_t from_step,
                     int64_t count, size_t size)
{
    if (size == 2)
        copy_units(to, to_step, from, from_step, count, 2);
    else if (size == 4)
        copy_units(to, to_step, from, from_step, count, 4);
    else if (size == 8)
        copy_units(to, to_step, from, from_step, count, 8);
    else
        copy_units(to, to_step, from, from_step, count, size);
}

static void copy_strided(const struct view *view, uint64_t local, uint8_t *bytes, size_t size,
                         bool write)
{
    while (size > 0) {
        size_t each;
        uint8_t *at = view_run(&each, view, local, size);
        uint64_t row = (uint64_t)view->extent[0];
        size_t count = each < view->unit ? 1 : min_u64(row - local / view->unit % row, size / each);
        if (write)
            copy_row(at, view->stride[0], bytes, (int64_t)each, (int64_t)count, each);
        else
            copy_row(bytes, (int64_t)each, at, view->stride[0], (int64_t)count, each);
        local += count * each;
        bytes += count * each;
        size -= count * each;
    }
}

/* A callback's status reaches the log and the operation's result. So one that is no failure of
 * ours, such as -1, or that would be taken for news of the operation itself, becomes CKPT_EIO. */
static int call_stream(const struct view *view, uint64_t local, uint8_t *bytes, size_t size)
{
    ckpt_error_set(CKPT_EIO, "its stream function failed");
    int rc = view->stream(view->stream_arg, local, bytes, size);
    if (rc == CKPT_OK)
        return rc;
    bool usable = rc > 0 && rc <= CKPT_EDEVICE && rc != CKPT_EPENDING && rc != CKPT_EUNKNOWN;
    if (!usable)
        rc = fail(CKPT_EIO, "its stream function returned %d", rc);
    return fail_within(rc, "%s", view->stream_label);
}

static int transfer(const struct view *view, uint64_t local, uint8_t *bytes, size_t size,
                    bool write)
{
    if (view->stream)
        return call_stream(view, local, bytes, size);
    uint8_t *direct = view_direct(view, local);
    if (!direct)
        copy_strided(view, local, bytes, size, write);
    else
        copy_bulk(write ? direct : bytes, write ? bytes : direct, size);
    return CKPT_OK;
}

int view_read(const struct view *view, uint64_t local, void *bytes, size_t size)
{
    return transfer(view, local, bytes, size, false);
}

int view_write(const struct view *view, uint64_t local, const void *bytes, size_t size)
{
    return transfer(view, local, (uint8_t *)bytes, size, true);
}
