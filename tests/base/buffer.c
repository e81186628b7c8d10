/* Encoding with a buffer, and decoding untrusted bytes with a cursor. */
#include "base/buffer.h"
#include "tests/support/scratch.h"

#include <math.h>

Test(buffer, the_encodings_are_little_endian_and_leb128)
{
    struct buffer out = {0};
    buffer_put_u32(&out, 0x04030201);
    buffer_put_varint(&out, 300);
    buffer_put_text(&out, "hi");
    buffer_put_text(&out, NULL);
    buffer_put_double(&out, 1.0);
    const uint8_t wanted[] = {1, 2, 3, 4, 0xac, 2, 2, 'h', 'i', 0, 0, 0, 0, 0, 0, 0, 0xf0, 0x3f};
    cr_assert_eq(out.size, sizeof wanted);
    cr_assert_arr_eq(out.data, wanted, sizeof wanted);
    buffer_free(&out);
}

Test(buffer, values_come_back_and_every_truncation_is_damage)
{
    const uint64_t numbers[] = {0, 127, 128, UINT32_MAX, 1ULL << 63, UINT64_MAX};
    struct buffer out = {0};
    struct arena memory = {0};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        buffer_put_varint(&out, numbers[i]);
    buffer_put_double(&out, NAN);
    buffer_put_text(&out, "loss");
    buffer_put_u32(&out, 7);
    for (size_t size = 0; size <= out.size; size++) {
        struct cursor in = cursor_over(out.data, size);
        bool same = true;
        for (size_t i = 0; i < COUNT_OF(numbers); i++)
            same &= cursor_varint(&in, UINT64_MAX) == numbers[i];
        same &= isnan(cursor_double(&in)) != 0;
        same &= strcmp(cursor_text(&in, &memory), "loss") == 0;
        same &= cursor_u32(&in) == 7;
        cr_assert_eq(same, size == out.size);
        cr_assert_eq(cursor_finish(&in), size == out.size ? CKPT_OK : CKPT_ECORRUPT);
    }
    arena_free(&memory);
    buffer_free(&out);
}

Test(buffer, formatted_text_is_appended_and_terminated)
{
    struct buffer out = {0};
    cr_assert_str_eq(buffer_text(&out), "");
    buffer_printf(&out, "%s@%d", "run", 5);
    buffer_printf(&out, "%3000s", "!");
    cr_assert_str_eq(buffer_text(&out), scratch_format("run@5%3000s", "!"));
    buffer_free(&out);
}

Test(buffer, a_failure_is_remembered)
{
    const size_t sizes[] = {PTRDIFF_MAX, SIZE_MAX - 2, SIZE_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct buffer out = {0};
        buffer_put_u32(&out, 1);
        cr_assert_null(buffer_extend(&out, sizes[i]));
        buffer_put_u32(&out, 2);
        cr_assert_eq(out.size, 4);
        expect_error(buffer_status(&out), CKPT_ENOMEM, "out of memory");
        buffer_free(&out);
    }
}

Test(cursor, a_number_past_its_limit_or_past_64_bits_is_damage)
{
    struct cursor in = cursor_over("\x0b\x01", 2);
    cr_assert_eq(cursor_varint(&in, 10), 0);
    cr_assert_eq(cursor_varint(&in, 10), 0, "a failed cursor yields only zeros");
    expect_error(cursor_finish(&in), CKPT_ECORRUPT, "malformed");
    in = cursor_over("\xff\xff\xff\xff\xff\xff\xff\xff\xff\x02", 10);
    cr_assert_eq(cursor_varint(&in, UINT64_MAX), 0);
    cr_assert_eq(in.status, CKPT_ECORRUPT);
}

Test(cursor, leftover_bytes_and_terminators_within_text_are_damage)
{
    struct arena memory = {0};
    struct cursor in = cursor_over("\x01\x01", 2);
    cr_assert_eq(cursor_varint(&in, 1), 1);
    expect_error(cursor_finish(&in), CKPT_ECORRUPT, "malformed");
    in = cursor_over("\x03x\0y", 4);
    cr_assert_str_eq(cursor_text(&in, &memory), "");
    cr_assert_eq(in.status, CKPT_ECORRUPT);
    arena_free(&memory);
}

Test(cursor, a_count_cannot_ask_for_more_than_the_input_could_hold)
{
    struct arena memory = {0};
    size_t count;
    struct cursor in = cursor_over("\x03......", 7);
    cr_assert_null(cursor_array(&in, &count, 4, &memory, 64));
    cr_assert(count == 0 && in.status == CKPT_ECORRUPT && !memory.blocks);
    in = cursor_over("\x03......", 7);
    cr_assert_not_null(cursor_array(&in, &count, 2, &memory, 64));
    cr_assert_eq(count, 3);
    arena_free(&memory);
}
