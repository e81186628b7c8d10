/* Formatting and escaping. Characters are read in the C.UTF-8 locale, which main selects. */
#include "tools/cli/text.h"

#include "tools/cli/failure.h"

#include <chunkpoint/bindings.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <wchar.h>

__attribute__((format(printf, 1, 2))) static struct short_text show(const char *format, ...)
{
    struct short_text out;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    return out;
}

struct short_text show_real(double value)
{
    if (isnan(value))
        return show("NaN");
    if (isinf(value))
        return show("%sInfinity", value < 0 ? "-" : "");
    /* %g drops trailing zeros, so 15 digits cover every shorter form of a normal number. */
    int digits = isnormal(value) ? DBL_DIG : 1;
    struct short_text out = show("%.*g", digits, value);
    while (strtod(out.text, NULL) != value)
        out = show("%.*g", ++digits, value);
    return strpbrk(out.text, ".e") ? out : show("%s.0", out.text);
}

struct short_text show_rounded(double value)
{
    return isfinite(value) ? show("%.6g", value) : show_real(value);
}

struct short_text show_size(uint64_t bytes)
{
    return show("%s", ckpt_size_show(bytes).text);
}

struct short_text show_time_as(int64_t ms, const char *strftime_format)
{
    struct short_text out;
    time_t seconds = ms / 1000;
    struct tm parts;
    if (!gmtime_r(&seconds, &parts) ||
        !strftime(out.text, sizeof out.text, strftime_format, &parts))
        return show("?");
    return out;
}

struct short_text show_time(int64_t ms)
{
    return show_time_as(ms, "%Y-%m-%d %H:%M:%S");
}

struct short_text show_count(uint64_t count, const char *noun)
{
    return show("%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
}

char *joined(const char *const *items, size_t count)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = present(open_memstream(&text, &size));
    for (size_t i = 0; i < count; i++)
        fprintf(out, "%s%s", i ? ", " : "", items[i]);
    fclose(out);
    return present(text);
}

uint32_t next_character(const char **text)
{
    wchar_t code = 0;
    mbstate_t state = {0};
    size_t size = mbrtowc(&code, *text, strnlen(*text, 4), &state);
    bool valid = size <= 4 && code <= 0x10ffff;
    *text += valid ? size : 1;
    return valid ? (uint32_t)code : 0xfffd;
}

bool is_control(uint32_t code)
{
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

static struct short_text spell_control(uint32_t code)
{
    if (code == '\n')
        return show("\\n");
    if (code == '\t')
        return show("\\t");
    return code < 0x80 ? show("\\x%02x", code) : show("\\u%04x", code);
}

static size_t put_character(FILE *out, uint32_t code)
{
    if (is_control(code)) {
        struct short_text spelled = spell_control(code);
        if (out)
            fputs(spelled.text, out);
        return strlen(spelled.text);
    }
    if (out && code < 0x80)
        putc((int)code, out);
    else if (out)
        fprintf(out, "%lc", (wint_t)code);
    int width = wcwidth((wchar_t)code);
    return width < 0 ? 1 : (size_t)width;
}

size_t put_plain(FILE *out, const char *text)
{
    size_t width = 0;
    while (*text)
        width += put_character(out, next_character(&text));
    return width;
}

void put_html(FILE *out, const char *text)
{
    while (*text) {
        uint32_t code = next_character(&text);
        if (code < 0x80 && strchr("&<>\"'", (int)code))
            fprintf(out, "&#%u;", code);
        else
            put_character(out, code);
    }
}

void say(FILE *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *line = formatted_from(format, arguments);
    va_end(arguments);
    put_plain(out, line);
    putc('\n', out);
    free(line);
}
