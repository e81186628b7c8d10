/* The product is made a tile at a time, in registers, from factors that are laid out in the order
 * in which the tiles read them. */
#include "engine/weights/low_rank.h"

#include "base/memory.h"
#include "base/pool.h"

#include <string.h>

enum {
    LANES = 4,
    TILE_ROWS = 4,
    TILE_COLUMNS = 2 * LANES,
    BAND_ROWS = 4 * TILE_ROWS /* of one task */
};

typedef double lanes __attribute__((vector_size(LANES * sizeof(double)), aligned(sizeof(double))));

struct multiplication {
    const struct low_rank_product *product;
    const double *rows, *columns; /* packed */
    double *sums;
    uint64_t first, end;
};

/* Interleaves each `width` lines, and fills the last group with zeros. */
static double *pack(const struct factor *factor, size_t rank, size_t width)
{
    double *packed = mem_alloc(round_up(factor->lines, width) * rank, sizeof *packed);
    for (size_t line = 0; packed && line < factor->lines; line++) {
        double *out = packed + line / width * width * rank + line % width;
        for (size_t k = 0; k < rank; k++)
            out[k * width] = factor->values[line * factor->line_stride + k * factor->rank_stride];
    }
    return packed;
}

#define INLINED static inline __attribute__((always_inline))

INLINED void add_row(const struct multiplication *job, size_t row, size_t column,
                     const lanes *values)
{
    size_t width = job->product->columns.lines;
    uint64_t at = (uint64_t)row * width + column;
    if (at >= job->first && at + TILE_COLUMNS <= job->end && column + TILE_COLUMNS <= width) {
        lanes *sums = (lanes *)(job->sums + (at - job->first));
        sums[0] += values[0];
        sums[1] += values[1];
        return;
    }
    double each[TILE_COLUMNS];
    memcpy(each, values, sizeof each);
    for (size_t i = 0; i < TILE_COLUMNS && column + i < width; i++)
        if (at + i >= job->first && at + i < job->end)
            job->sums[at + i - job->first] += each[i];
}

INLINED void add_tile(const struct multiplication *job, size_t row, size_t column)
{
    size_t rank = job->product->rank;
    const double *left = job->rows + row * rank;
    const lanes *right = (const lanes *)(job->columns + column * rank);
    lanes low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    for (size_t k = 0; k < rank; k++, left += TILE_ROWS, right += 2) {
#pragma GCC unroll 4
        for (size_t i = 0; i < TILE_ROWS; i++) {
            low[i] += right[0] * left[i];
            high[i] += right[1] * left[i];
        }
    }
    double scale = job->product->scale;
#pragma GCC unroll 4
    for (size_t i = 0; i < TILE_ROWS; i++)
        add_row(job, row + i, column, (const lanes[]){low[i] * scale, high[i] * scale});
}

INLINED int add_band(const struct multiplication *job, size_t band)
{
    size_t end = min_u64((band + 1) * BAND_ROWS, job->product->rows.lines);
    for (size_t column = 0; column < job->product->columns.lines; column += TILE_COLUMNS)
        for (size_t row = band * BAND_ROWS; row < end; row += TILE_ROWS)
            add_tile(job, row, column);
    return CKPT_OK;
}

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) static int add_band_avx2(const struct multiplication *job,
                                                             size_t band)
{
    return add_band(job, band);
}
#endif

static int run_band(void *job, unsigned worker, size_t band)
{
    (void)worker;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return add_band_avx2(job, band);
#endif
    return add_band(job, band);
}

int low_rank_add(double *sums, uint64_t first, uint64_t count,
                 const struct low_rank_product *product, unsigned threads)
{
    double *rows = pack(&product->rows, product->rank, TILE_ROWS);
    double *columns = pack(&product->columns, product->rank, TILE_COLUMNS);
    struct multiplication job = {product, rows, columns, .first = first, .end = first + count};
    job.sums = sums;
    size_t bands = round_up(product->rows.lines, BAND_ROWS) / BAND_ROWS;
    int rc = rows && columns ? parallel_for(bands, threads, run_band, &job) : CKPT_ENOMEM;
    mem_free(rows);
    mem_free(columns);
    return rc;
}
