/* Percent-encoding as RFC 3986 and AWS signatures define it. */
#include "backends/http/url.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNRESERVED "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~"

static void encode(struct buffer *out, const char *text, const char *kept)
{
    for (;;) {
        size_t plain = strspn(text, kept);
        buffer_printf(out, "%.*s", (int)plain, text);
        if (!text[plain])
            return;
        buffer_printf(out, "%%%02X", (unsigned char)text[plain]);
        text += plain + 1;
    }
}

void url_encode(struct buffer *out, const char *text)
{
    encode(out, text, UNRESERVED);
}

void url_encode_path(struct buffer *out, const char *path)
{
    encode(out, path, UNRESERVED "/");
}

bool url_decode(char *text, bool plus_is_space)
{
    char *out = text;
    for (; *text; text++, out++) {
        if (*text != '%') {
            *out = plus_is_space && *text == '+' ? ' ' : *text;
            continue;
        }
        if (!isxdigit((unsigned char)text[1]) || !isxdigit((unsigned char)text[2]))
            return false;
        *out = (char)strtol((char[]){text[1], text[2], 0}, NULL, 16);
        if (!*out)
            return false;
        text += 2;
    }
    *out = 0;
    return true;
}

const char *url_shown(char out[URL_SHOWN_SIZE], const char *url)
{
    const char *mark = strstr(url, "://");
    const char *host = mark ? mark + 3 : url;
    const char *at = memrchr(host, '@', strcspn(host, "/?#"));
    const char *rest = at ? at + 1 : host;
    snprintf(out, URL_SHOWN_SIZE, "%.*s%.*s", (int)(host - url), url, (int)strcspn(rest, "?#"),
             rest);
    return out;
}
