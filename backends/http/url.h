/* Percent-encoding, and URLs that are safe to show. */
#ifndef BACKENDS_HTTP_URL_H
#define BACKENDS_HTTP_URL_H

#include "base/buffer.h"

enum {
    URL_SHOWN_SIZE = 400
};

/* Appends `text` with all but letters, digits and "-._~" encoded, keeping a terminator. */
void url_encode(struct buffer *out, const char *text);

/* The same, but slashes stay. */
void url_encode_path(struct buffer *out, const char *path);

/* Decodes in place. False if an escape is malformed or stands for a zero byte. */
bool url_decode(char *text, bool plus_is_space);

/* `url` without its user, password, query and fragment, any of which may be a secret. */
const char *url_shown(char out[URL_SHOWN_SIZE], const char *url);

#endif
