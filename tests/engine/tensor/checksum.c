/* The checksum of a tensor, to which its pieces add. */
#include "tests/support/fixture.h"

#include <chunkpoint/bindings.h>

enum {
    LAYERS = 3,
    ROWS = 37,
    COLUMNS = 50,
    ELEMENTS = LAYERS * ROWS * COLUMNS
};

static const int64_t shape[] = {LAYERS, ROWS, COLUMNS};
static const ckpt_dtype dtypes[] = {CKPT_U8, CKPT_BF16, CKPT_F32, CKPT_F64, CKPT_C128};

static ckpt_piece whole(ckpt_dtype dtype)
{
    size_t size = (size_t)ELEMENTS * ckpt_dtype_bits(dtype) / 8;
    ckpt_piece piece = {sizeof piece, .dtype = dtype, .ndim = 3, .shape = shape,
                        .data = fixture_alloc(size)};
    fixture_fill(piece.data, size, 1);
    return piece;
}

static uint64_t sum_of(const ckpt_piece *pieces, size_t count)
{
    uint64_t sum;
    expect_ok(ckpt_pieces_sum(&sum, pieces, count));
    return sum;
}

static uint8_t *element(ckpt_piece piece, int64_t index)
{
    return (uint8_t *)piece.data + index * ckpt_dtype_bits(piece.dtype) / 8;
}

Test(tensor_sum, is_the_same_however_the_tensor_is_cut)
{
    static const int64_t strides[] = {(int64_t)ROWS * COLUMNS, COLUMNS, 1};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        ckpt_piece all = whole(dtypes[i]), flat[] = {all, all};
        flat[0].flags = flat[1].flags = CKPT_PIECE_FLAT;
        flat[0].count = flat[1].first = 1029;
        flat[1].count = ELEMENTS - 1029;
        flat[1].data = element(all, 1029);
        cr_assert_eq(sum_of(flat, 2), sum_of(&all, 1));

        for (uint32_t d = 0; d < 3; d++) {
            int64_t offset[3] = {0}, first[3], second[3];
            memcpy(first, shape, sizeof shape);
            memcpy(second, shape, sizeof shape);
            second[d] -= offset[d] = first[d] = 2;
            ckpt_piece boxes[] = {all, all};
            boxes[0].strides = boxes[1].strides = strides;
            boxes[0].extent = first;
            boxes[1].extent = second;
            boxes[1].offset = offset;
            boxes[1].data = element(all, 2 * strides[d]);
            cr_assert_eq(sum_of(boxes, 2), sum_of(&all, 1), "cut along %u", d);
        }
    }
}

Test(tensor_sum, shows_any_flipped_bit_and_moved_values)
{
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        ckpt_piece all = whole(dtypes[i]);
        uint64_t before = sum_of(&all, 1);
        for (unsigned bit = 0; bit < ckpt_dtype_bits(all.dtype); bit++) {
            uint8_t *byte = element(all, ELEMENTS - 1 - bit) + bit / 8;
            *byte ^= 1U << bit % 8;
            cr_assert_neq(sum_of(&all, 1), before);
            *byte ^= 1U << bit % 8;
        }
        uint8_t block[1024];
        memcpy(block, all.data, sizeof block);
        memcpy(all.data, element(all, 1024), sizeof block);
        memcpy(element(all, 1024), block, sizeof block);
        cr_assert_neq(sum_of(&all, 1), before);
    }
}

/* Stored checkpoints hold such sums. */
Test(tensor_sum, is_as_the_format_defines_it)
{
    uint16_t words[1025] = {[0] = 1, [1024] = 2};
    ckpt_piece piece = {sizeof piece, .dtype = CKPT_U16, .ndim = 1, .shape = (int64_t[]){1025},
                        .data = words};
    cr_assert_eq(sum_of(&piece, 1), 0xb06ee7957a5030bbU);
}

Test(tensor_sum, refuses_what_it_cannot_read)
{
    uint64_t sum;
    ckpt_piece piece = whole(CKPT_F32);
    piece.strides = (int64_t[]){1, LAYERS, (int64_t)LAYERS * ROWS};
    expect_error(ckpt_pieces_sum(&sum, &piece, 1), CKPT_EINVAL, "must be contiguous");
    piece = whole(CKPT_F32);
    piece.extent = (int64_t[]){LAYERS + 1, 1, 1};
    expect_error(ckpt_pieces_sum(&sum, &piece, 1), CKPT_EINVAL, "outside the shape");
    piece = whole(CKPT_F32);
    piece.flags = CKPT_PIECE_DEVICE;
    expect_error(ckpt_pieces_sum(&sum, &piece, 1), CKPT_EINVAL, "host memory");
}
