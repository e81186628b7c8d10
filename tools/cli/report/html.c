/* Escapes and shortens text for the page. */
#include "tools/cli/report/html.h"

#include "tools/cli/failure.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_TIP_BYTES = 600
};

void put_between(FILE *out, const char *open, const char *text, const char *close)
{
    fputs(open, out);
    put_html(out, text);
    fputs(close, out);
}

static size_t character_start(const char *text, size_t at)
{
    while (at > 0 && ((unsigned char)text[at] & 0xc0) == 0x80)
        at--;
    return at;
}

bool cut(char *text, size_t most)
{
    if (strlen(text) <= most)
        return false;
    text[character_start(text, most)] = '\0';
    return true;
}

void put_shortened(FILE *out, const char *text, size_t most)
{
    size_t size = strlen(text);
    if (size > most) {
        char *start = formatted("%.*s", (int)character_start(text, most / 3), text);
        put_between(out, "", start, "&hellip;");
        free(start);
        text += character_start(text, size - (most - most / 3));
    }
    put_html(out, text);
}

void put_abridged(FILE *out, const char *text, size_t most)
{
    if (strlen(text) <= most) {
        put_html(out, text);
        return;
    }
    fputs("<span title='", out);
    put_shortened(out, text, MOST_TIP_BYTES);
    fputs("'>", out);
    put_shortened(out, text, most);
    fputs("</span>", out);
}
