/* Small operations on UTF-8 text. */
#ifndef BASE_TEXT_H
#define BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

bool text_is_utf8(const char *text);
bool text_has_control(const char *text);
bool text_starts_with(const char *text, const char *prefix);

/* Replaces control characters and invalid bytes with '?', in place. */
void text_make_printable(char *text);

/* Writes 2 * size lower-case digits and a terminator, and returns `out`. */
char *text_from_bytes(char *out, const void *bytes, size_t size);

/* Reads 2 * size lower-case hex digits from the start of `text`; false if they are not there. */
bool text_to_bytes(void *bytes, size_t size, const char *text);

/* Whether it is exactly so many lower-case hex digits. NULL is not. */
bool text_is_hex(const char *text, size_t count);

#endif
