/* A checksum of a tensor to which its pieces each add their share, however it is cut.
 *
 * It is the sum of its words, each times an odd number that its place in the whole tensor gives. So
 * a change to one word always shows. docs/format.md has the definition. */
#include "engine/tensor/entry.h"
#include "engine/tensor/region.h"

#include <chunkpoint/bindings.h>
#include <pthread.h>

enum {
    BLOCK_WORDS = 1024,
    LONGEST_WORD = 4
};

typedef uint16_t half_word __attribute__((aligned(1), may_alias));
typedef uint32_t full_word __attribute__((aligned(1), may_alias));

static uint32_t factors[BLOCK_WORDS];
static pthread_once_t factors_once = PTHREAD_ONCE_INIT;

/* SplitMix64's output for a counter, made odd. */
static uint64_t odd_hash(uint64_t counter)
{
    uint64_t z = (counter + 1) * 0x9e3779b97f4a7c15U;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9U;
    z = (z ^ z >> 27) * 0x94d049bb133111ebU;
    return (z ^ z >> 31) | 1;
}

static void make_factors(void)
{
    for (size_t i = 0; i < BLOCK_WORDS; i++)
        factors[i] = (uint32_t)odd_hash(i);
}

/* Inlined for each width and for a whole block, so that the loop is vectorized. */
static inline __attribute__((always_inline)) uint64_t
weighted_sum(const uint8_t *words, size_t width, const uint32_t *factor, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *at = words + i * width;
        uint32_t word = width == 1   ? *at
                        : width == 2 ? *(const half_word *)at
                                     : *(const full_word *)at;
        sum += (uint64_t)word * factor[i];
    }
    return sum;
}

/* `start` and `size` are in bytes, of the whole tensor. */
static uint64_t sum_range(const uint8_t *bytes, size_t width, uint64_t start, uint64_t size)
{
    uint64_t sum = 0;
    for (uint64_t at = start / width, end = at + size / width; at < end;) {
        const uint32_t *factor = factors + at % BLOCK_WORDS;
        size_t count = min_u64(end - at, BLOCK_WORDS - at % BLOCK_WORDS);
        uint64_t block = count < BLOCK_WORDS ? weighted_sum(bytes, width, factor, count)
                         : width == 1        ? weighted_sum(bytes, 1, factors, BLOCK_WORDS)
                         : width == 2        ? weighted_sum(bytes, 2, factors, BLOCK_WORDS)
                                      : weighted_sum(bytes, LONGEST_WORD, factors, BLOCK_WORDS);
        sum += block * odd_hash(BLOCK_WORDS + at / BLOCK_WORDS);
        bytes += count * width;
        at += count;
    }
    return sum;
}

/* Row by row. */
static uint64_t sum_box(const ckpt_piece *piece, const ckpt_entry *entry, size_t width)
{
    uint32_t last = entry->ndim - 1;
    int64_t bits = ckpt_dtype_bits(entry->dtype), index[CKPT_MAX_DIMS] = {0};
    uint64_t sum = 0, row_bytes = (uint64_t)(piece->extent[last] * bits / 8);
    for (int64_t row = 0; index[0] < piece->extent[0]; row++) {
        int64_t place = 0, held = piece->strides ? 0 : row * piece->extent[last];
        for (uint32_t d = 0; d <= last; d++) {
            place = place * entry->shape[d] + index[d] + (piece->offset ? piece->offset[d] : 0);
            held += piece->strides ? index[d] * piece->strides[d] : 0;
        }
        sum += sum_range((const uint8_t *)piece->data + held * bits / 8, width,
                         (uint64_t)(place * bits / 8), row_bytes);
        uint32_t d = last;
        for (index[d] = piece->extent[d]; d > 0 && index[d] == piece->extent[d]; index[--d]++)
            index[d] = 0;
    }
    return sum;
}

static int add_piece(uint64_t *sum, const ckpt_piece *given)
{
    ckpt_piece piece;
    TRY(options_copy(&piece, sizeof piece, given, "ckpt_piece"));
    ckpt_entry entry = {.name = "sum",
                        .dtype = piece.dtype,
                        .ndim = piece.ndim,
                        .shape = piece.shape,
                        .rank = CKPT_SHARED};
    TRY(entry_validate(&entry));
    struct arena scratch = {0};
    struct region region;
    int rc = region_of_piece(&region, &entry, &piece, &scratch);
    arena_free(&scratch);
    if (rc != CKPT_OK || region.size == 0)
        return rc;
    if (!piece.data || (piece.flags & CKPT_PIECE_DEVICE))
        return fail(CKPT_EINVAL, "a piece to sum needs its data in host memory");
    unsigned bits = ckpt_dtype_bits(piece.dtype);
    size_t width = bits < 8 ? 1 : min_u64(bits / 8, LONGEST_WORD);
    bool is_flat = piece.flags & CKPT_PIECE_FLAT;
    uint32_t last = is_flat ? 0 : entry.ndim - 1;
    if (!is_flat && entry.ndim > 0 && !piece.extent)
        piece.extent = entry.shape;
    if (piece.strides && (is_flat || entry.ndim > 0) && piece.strides[last] != 1 &&
        (is_flat ? piece.count : piece.extent[last]) > 1)
        return fail(CKPT_EINVAL, "the rows of a piece to sum must be contiguous");
    bool is_range = is_flat || entry.ndim == 0 || (!piece.strides && !region.extent);
    *sum += is_range ? sum_range(piece.data, width, region.start, region.size)
                     : sum_box(&piece, &entry, width);
    return CKPT_OK;
}

int ckpt_pieces_sum(uint64_t *sum, const ckpt_piece *pieces, size_t count)
{
    if (!sum || (count > 0 && !pieces))
        return fail(CKPT_EINVAL, "`sum` or `pieces` is NULL");
    *sum = 0;
    pthread_once(&factors_once, make_factors);
    for (size_t i = 0; i < count; i++)
        TRY(add_piece(sum, (const void *)((const char *)pieces + i * pieces->struct_size)));
    return CKPT_OK;
}
