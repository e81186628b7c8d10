/* A load's threads add what they read straight to the sums. The terms of one tensor are read one
 * after another, so no two threads add to one sum, and the order of additions is always the same.
 */
#include "engine/weights/blend.h"

#include "base/pool.h"
#include "engine/formats/cast.h"
#include "engine/weights/low_rank.h"

#include <fenv.h>
#include <string.h>

enum {
    STEP = 2048,           /* values that are converted at once */
    SLAB_BYTES = 1 << 20,  /* of sums, that one task rounds and hands on */
    FACTOR_MOST = 2 << 20, /* values of one factor that are in memory */
};

/* A complex number is blended as its two parts. */
static ckpt_dtype real_part(ckpt_dtype dtype)
{
    if (dtype == CKPT_C64)
        return CKPT_F32;
    return dtype == CKPT_C128 ? CKPT_F64 : dtype;
}

static size_t parts_of(ckpt_dtype dtype)
{
    return real_part(dtype) == dtype ? 1 : 2;
}

size_t blend_sum_bytes(ckpt_dtype dtype)
{
    return cast_supports(real_part(dtype)) ? parts_of(dtype) * sizeof(double) : 0;
}

uint64_t stored_range_piece(ckpt_piece *piece, const struct stored_range *range, uint64_t first,
                            uint64_t count)
{
    uint64_t low = max_u64(first, range->start);
    uint64_t high = min_u64(first + count, range->start + range->count);
    *piece = tensor_source_piece(range->entry);
    piece->flags |= CKPT_PIECE_FLAT;
    piece->first = (int64_t)(range->first + (low - range->start));
    piece->count = low < high ? (int64_t)(high - low) : 0;
    return low;
}

uint64_t blend_stored_bytes(const struct blend *blend, uint64_t first, uint64_t count)
{
    uint64_t bytes = 0;
    for (const struct blend_term *term = blend->terms; term; term = term->next) {
        ckpt_piece piece;
        stored_range_piece(&piece, &term->range, first, count);
        bytes += (uint64_t)piece.count * ckpt_dtype_bits(term->range.entry->dtype) / 8;
    }
    return bytes;
}

/* ---- Terms ---- */

/* Where one piece of a load is added. */
struct addend {
    const struct blend_term *term;
    double *sums;
};

static void add_step(double *restrict sums, const double *restrict values, double weight,
                     size_t count)
{
    if (count == STEP) /* a fixed length lets the compiler vectorise */
        for (size_t i = 0; i < STEP; i++)
            sums[i] += weight * values[i];
    else
        for (size_t i = 0; i < count; i++)
            sums[i] += weight * values[i];
}

static int add_piece(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct addend *addend = arg;
    const struct stored_range *range = &addend->term->range;
    const ckpt_dtype route[] = {real_part(range->entry->dtype), range->via, real_part(range->held),
                                CKPT_F64};
    size_t width = ckpt_dtype_bits(route[0]) / 8, count = size / width;
    double values[STEP];
    for (size_t done = 0; done < count; done += STEP) {
        size_t now = min_u64(STEP, count - done);
        cast_through(values, (const uint8_t *)bytes + done * width, route, COUNT_OF(route), now);
        add_step(addend->sums + offset / width + done, values, addend->term->weight, now);
    }
    return CKPT_OK;
}

/* An output's part of the window. */
struct slot {
    const struct blend_output *output;
    double *sums;
    size_t size;                   /* how many */
    const struct blend_term *next; /* to be added */
    struct addend addend;
};

/* One load adds the next term of each slot for which that lies in `source`. */
static int add_next_terms(struct blender *blender, const struct tensor_source *source,
                          struct slot *slots, size_t count, ckpt_piece *pieces)
{
    ckpt_piece *piece = pieces;
    for (struct slot *slot = slots; slot < slots + count; slot++) {
        const struct blend_term *term = slot->next;
        if (!term || term->range.source != source)
            continue;
        slot->next = term->next;
        const struct blend_output *output = slot->output;
        uint64_t start = stored_range_piece(piece, &term->range, output->first, output->count);
        if (piece->count == 0)
            continue;
        slot->addend =
            (struct addend){term, slot->sums + (start - output->first) * parts_of(output->dtype)};
        piece->stream = add_piece;
        piece->stream_arg = &slot->addend;
        piece++;
    }
    return tensor_source_load(source, pieces, (size_t)(piece - pieces), blender->op);
}

static int add_terms(struct blender *blender, struct slot *slots, size_t count)
{
    ckpt_piece *pieces = mem_alloc(count, sizeof *pieces);
    int rc = pieces ? CKPT_OK : CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++)
        while (rc == CKPT_OK && slots[i].next)
            rc = add_next_terms(blender, slots[i].next->range.source, slots + i, count - i, pieces);
    mem_free(pieces);
    return rc;
}

/* ---- Updates ---- */

/* A box of a factor that is seen as a matrix: its first dimension by all the others. */
struct factor_box {
    const ckpt_entry *entry;
    int64_t offset[CKPT_MAX_DIMS], extent[CKPT_MAX_DIMS];
    double *values;
};

static uint64_t row_size(const ckpt_entry *entry)
{
    return entry->size * 8 / ckpt_dtype_bits(entry->dtype) / (uint64_t)entry->shape[0];
}

static int widen_piece(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct factor_box *box = arg;
    const ckpt_dtype route[] = {box->entry->dtype, CKPT_F64};
    size_t width = ckpt_dtype_bits(route[0]) / 8;
    cast_through(box->values + offset / width, bytes, route, COUNT_OF(route), size / width);
    return CKPT_OK;
}

static ckpt_piece whole_box(struct factor_box *box, const ckpt_entry *entry)
{
    *box = (struct factor_box){.entry = entry};
    memcpy(box->extent, entry->shape, entry->ndim * sizeof *entry->shape);
    ckpt_piece piece = tensor_source_piece(entry);
    piece.offset = box->offset;
    piece.extent = box->extent;
    piece.stream = widen_piece;
    piece.stream_arg = box;
    return piece;
}

static void narrow_box(struct factor_box *box, unsigned dim, uint64_t offset, uint64_t extent)
{
    box->offset[dim] = (int64_t)offset;
    box->extent[dim] = (int64_t)extent;
}

/* It reads only the rows that the slot has, and of a high rank only a part at a time. */
static int add_update(struct blender *blender, const struct slot *slot,
                      const struct lora_update *update)
{
    bool is_transposed = update->is_transposed;
    uint64_t rank = (uint64_t)update->a->shape[0];
    uint64_t columns = is_transposed ? (uint64_t)update->b->shape[0] : row_size(update->a);
    uint64_t first = update->first + slot->output->first, top = first / columns;
    uint64_t rows = (first + slot->size - 1) / columns + 1 - top;
    uint64_t most = min_u64(rank, max_u64(1, FACTOR_MOST / max_u64(rows, columns)));
    uint64_t a_lines = is_transposed ? rows : columns, b_lines = is_transposed ? columns : rows;

    struct factor_box a, b;
    ckpt_piece pieces[] = {whole_box(&a, update->a), whole_box(&b, update->b)};
    narrow_box(is_transposed ? &a : &b, is_transposed ? 1 : 0, top, rows);
    a.values = mem_alloc(a_lines * most, sizeof *a.values);
    b.values = mem_alloc(b_lines * most, sizeof *b.values);
    int rc = a.values && b.values ? CKPT_OK : CKPT_ENOMEM;
    for (uint64_t done = 0; done < rank && rc == CKPT_OK; done += most) {
        uint64_t now = min_u64(most, rank - done);
        narrow_box(&a, 0, done, now);
        narrow_box(&b, 1, done, now);
        struct factor from_a = {a.values, a_lines, 1, a_lines};
        struct factor from_b = {b.values, b_lines, now, 1};
        struct low_rank_product product = {is_transposed ? from_a : from_b,
                                           is_transposed ? from_b : from_a, now, update->scale};
        rc = tensor_source_load(update->source, pieces, COUNT_OF(pieces), blender->op);
        if (rc == CKPT_OK)
            rc = low_rank_add(slot->sums, first % columns, slot->size, &product, blender->threads);
    }
    mem_free(a.values);
    mem_free(b.values);
    return rc;
}

/* ---- The window ---- */

/* Adding to -0 changes no number, and no zero's sign. */
static void clear_sums(double *sums, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] = -0.0;
}

static void divide_step(double *restrict means, const double *restrict sums, double divisor,
                        size_t count)
{
    if (count == STEP)
        for (size_t i = 0; i < STEP; i++)
            means[i] = sums[i] / divisor;
    else
        for (size_t i = 0; i < count; i++)
            means[i] = sums[i] / divisor;
}

struct slab {
    const struct slot *slot;
    size_t first, size;
};

/* The results take the place of their sums, which are at least as wide. */
static int finish_slab(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct slab *slab = (const struct slab *)arg + index;
    const struct blend_output *output = slab->slot->output;
    const ckpt_dtype route[] = {CKPT_F64, real_part(output->dtype)};
    size_t width = ckpt_dtype_bits(route[1]) / 8;
    double *sums = slab->slot->sums + slab->first, means[STEP];
    for (size_t done = 0; done < slab->size; done += STEP) {
        size_t now = min_u64(STEP, slab->size - done);
        divide_step(means, sums + done, output->blend->divisor, now);
        cast_through((uint8_t *)sums + done * width, means, route, COUNT_OF(route), now);
    }
    return output->stream(output->stream_arg, slab->first * width, sums, slab->size * width);
}

static int finish_slots(struct blender *blender, const struct slot *slots, size_t count)
{
    const size_t most = SLAB_BYTES / sizeof(double);
    VEC(struct slab) slabs = {0};
    int rc = CKPT_OK;
    for (const struct slot *slot = slots; slot < slots + count; slot++)
        for (size_t first = 0; first < slot->size && rc == CKPT_OK; first += most)
            rc = VEC_PUSH(&slabs, (struct slab){slot, first, min_u64(most, slot->size - first)});
    if (rc == CKPT_OK)
        rc = parallel_for(slabs.count, blender->threads, finish_slab, slabs.items);
    VEC_FREE(&slabs);
    return rc;
}

static int run_slots(struct blender *blender, struct slot *slots, size_t count, size_t size)
{
    TRY(pages_reserve(&blender->sums, size * sizeof(double)));
    double *sums = (double *)blender->sums.data;
    clear_sums(sums, size);
    for (size_t i = 0; i < count; sums += slots[i++].size)
        slots[i].sums = sums;
    TRY(add_terms(blender, slots, count));
    for (const struct slot *slot = slots; slot < slots + count; slot++)
        for (const struct lora_update *update = slot->output->blend->updates;
             update && slot->size > 0; update = update->next)
            TRY(add_update(blender, slot, update));
    return finish_slots(blender, slots, count);
}

int blender_run(struct blender *blender, const struct blend_output *outputs, size_t count)
{
    struct slot *slots = mem_alloc(count, sizeof *slots);
    if (!slots)
        return CKPT_ENOMEM;
    size_t size = 0;
    for (size_t i = 0; i < count; size += slots[i++].size)
        slots[i] = (struct slot){.output = &outputs[i],
                                 .size = outputs[i].count * parts_of(outputs[i].dtype),
                                 .next = outputs[i].blend->terms};
    fenv_t host; /* the threads that start from here inherit the default */
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    int rc = size > 0 ? run_slots(blender, slots, count, size) : CKPT_OK;
    fesetenv(&host);
    mem_free(slots);
    return rc;
}

void blender_free(struct blender *blender)
{
    pages_free(&blender->sums);
}
