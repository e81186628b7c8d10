/* The JSON writer. Each member of the outermost value gets a line of its own. */
#include "tools/cli/json.h"

#include "tools/cli/failure.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

static void put_character(FILE *out, uint32_t code)
{
    if (is_control(code))
        fprintf(out, "\\u%04x", code);
    else if (code < 0x80)
        putc((int)code, out);
    else
        fprintf(out, "%lc", (wint_t)code);
}

static void put_string(const char *text)
{
    putchar('"');
    while (*text) {
        uint32_t code = next_character(&text);
        if (code == '"' || code == '\\')
            putchar('\\');
        put_character(stdout, code);
    }
    putchar('"');
}

static void begin_value(struct emitter *emitter, const char *name)
{
    if (emitter->after_value)
        fputs(emitter->depth == 1 ? "," : ", ", stdout);
    if (emitter->depth == 1)
        fputs("\n  ", stdout);
    if (name) {
        put_string(name);
        fputs(": ", stdout);
    }
    emitter->after_value = true;
}

void emit_open(struct emitter *emitter, const char *name, char bracket)
{
    begin_value(emitter, name);
    putchar(bracket);
    emitter->depth++;
    emitter->after_value = false;
}

void emit_close(struct emitter *emitter, char bracket)
{
    bool outermost = --emitter->depth == 0;
    if (outermost && emitter->after_value)
        putchar('\n');
    putchar(bracket);
    if (outermost)
        putchar('\n');
    emitter->after_value = true;
}

void emit_text(struct emitter *emitter, const char *name, const char *text)
{
    begin_value(emitter, name);
    if (text)
        put_string(text);
    else
        fputs("null", stdout);
}

void emit_texts(struct emitter *emitter, const char *name, const char *const *items, size_t count)
{
    emit_open(emitter, name, '[');
    for (size_t i = 0; i < count; i++)
        emit_text(emitter, NULL, items[i]);
    emit_close(emitter, ']');
}

void emit_integer(struct emitter *emitter, const char *name, int64_t value)
{
    begin_value(emitter, name);
    printf("%" PRId64, value);
}

void emit_real(struct emitter *emitter, const char *name, double value)
{
    begin_value(emitter, name);
    const char *quote = isfinite(value) ? "" : "\"";
    printf("%s%s%s", quote, show_real(value).text, quote);
}

char *compact_document(const char *text)
{
    char *compact = NULL;
    size_t size = 0;
    FILE *out = present(open_memstream(&compact, &size));
    bool in_string = false;
    bool escaped = false;
    while (*text) {
        if (!in_string && strchr(" \t\r\n", *text)) {
            text++;
            continue;
        }
        uint32_t code = next_character(&text);
        put_character(out, code);
        if (!in_string && (code == ',' || code == ':'))
            putc(' ', out);
        in_string ^= code == '"' && !escaped;
        escaped = code == '\\' && !escaped;
    }
    fclose(out);
    return present(compact);
}

void emit_document(struct emitter *emitter, const char *name, const char *text)
{
    size_t flags = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_t *parsed = text ? json_loads(text, flags, NULL) : NULL;
    if (!parsed) {
        emit_text(emitter, name, text);
        return;
    }
    json_decref(parsed);
    char *compact = compact_document(text);
    begin_value(emitter, name);
    fputs(compact, stdout);
    free(compact);
}
