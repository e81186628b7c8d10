#include "base/text.h"

#include <stdint.h>
#include <string.h>

/* The length of the character at `s`, or 0 if it is not valid UTF-8. */
static size_t character_size(const unsigned char *s)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (s[0] < 0x80)
        return 1;
    if (s[0] < 0xc0 || s[0] > 0xf4)
        return 0;
    size_t size = s[0] < 0xe0 ? 2 : s[0] < 0xf0 ? 3 : 4;
    uint32_t code = s[0] & (0x7fU >> size);
    for (size_t i = 1; i < size; i++) {
        if ((s[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (s[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code < 0xe000;
    return code < smallest[size] || code > 0x10ffff || surrogate ? 0 : size;
}

static bool is_control(const unsigned char *s)
{
    return s[0] < 0x20 || s[0] == 0x7f || (s[0] == 0xc2 && s[1] >= 0x80 && s[1] < 0xa0);
}

bool text_is_utf8(const char *text)
{
    for (size_t size; *text; text += size) {
        size = character_size((const unsigned char *)text);
        if (size == 0)
            return false;
    }
    return true;
}

bool text_has_control(const char *text)
{
    for (; *text; text++)
        if (is_control((const unsigned char *)text))
            return true;
    return false;
}

bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

void text_make_printable(char *text)
{
    for (unsigned char *s = (unsigned char *)text; *s; s += character_size(s))
        if (is_control(s) || character_size(s) == 0)
            *s = '?';
}

static const char digits[] = "0123456789abcdef";

char *text_from_bytes(char *out, const void *bytes, size_t size)
{
    const uint8_t *in = bytes;
    for (size_t i = 0; i < size; i++) {
        out[2 * i] = digits[in[i] >> 4];
        out[2 * i + 1] = digits[in[i] & 15];
    }
    out[2 * size] = '\0';
    return out;
}

bool text_to_bytes(void *bytes, size_t size, const char *text)
{
    if (strspn(text, digits) < 2 * size)
        return false;
    uint8_t *out = bytes;
    for (size_t i = 0; i < size; i++)
        out[i] = (uint8_t)((strchr(digits, text[2 * i]) - digits) << 4 |
                           (strchr(digits, text[2 * i + 1]) - digits));
    return true;
}

bool text_is_hex(const char *text, size_t count)
{
    return text && strspn(text, "0123456789abcdef") == count && !text[count];
}
