/* UTF-8 checks and hexadecimal. */
#include "base/text.h"
#include "base/memory.h"
#include "tests/support/scratch.h"

Test(text, only_well_formed_utf8_is_accepted)
{
    const char *const good[] = {
        "", "a", "\xc2\x80", "\xed\x9f\xbf", "\xee\x80\x80", "\xf4\x8f\xbf\xbf"};
    const char *const bad[] = {"\x80",         "\xc3",         "\xe2\x82",         "\xc0\xaf",
                               "\xe0\x9f\xbf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "a\xff"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        cr_assert(text_is_utf8(good[i]), "good %zu", i);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        cr_assert_not(text_is_utf8(bad[i]), "bad %zu", i);
}

Test(text, control_characters_are_found_and_replaced)
{
    cr_assert(text_has_control("a\n") && text_has_control("\x7f") && text_has_control("\xc2\x9b"));
    cr_assert_not(text_has_control("a \xc2\xa0\xe2\x82\xac"));
    char text[] = "\x1b[0m \xc3\xa9\xff\xc2\x9b\xe2\x82";
    text_make_printable(text);
    cr_assert_str_eq(text, "?[0m \xc3\xa9?????");
}

Test(text, a_prefix_may_be_empty_or_whole)
{
    cr_assert(text_starts_with("log/1", "") && text_starts_with("log/1", "log/1"));
    cr_assert_not(text_starts_with("log", "log/"));
}

Test(text, hex_is_lower_case_and_of_exact_length)
{
    char text[7];
    uint8_t bytes[3];
    cr_assert_str_eq(text_from_bytes(text, "\x00\xab\xf9", 3), "00abf9");
    cr_assert(text_to_bytes(bytes, 3, "00abf9.pack"));
    cr_assert_arr_eq(bytes, "\x00\xab\xf9", 3);
    cr_assert_not(text_to_bytes(bytes, 3, "00abf"));
    cr_assert_not(text_to_bytes(bytes, 3, "00ABF9"));
}
