/* Reading a large JSON object one member at a time, and quoting names.
 *
 * Jansson's tree takes up to 70 times the size of its text, so it is given only one key or one
 * small value at a time. The punctuation between them is read here. */
#ifndef ENGINE_FORMATS_JSON_H
#define ENGINE_FORMATS_JSON_H

#include "base/buffer.h"

#include <jansson.h>

struct json_reader {
    const char *text;
    size_t size, at;
};

/* The size of the byte-order mark that an editor put before the text, or 0. */
size_t json_mark_size(const char *text, size_t size);

/* Must read exactly one value. `key` lasts for the call. */
typedef int (*json_member_fn)(void *arg, struct json_reader *reader, const char *key);

/* Skips white space, and gives the next byte without taking it; 0 at the end. */
char json_peek(struct json_reader *reader);

/* Reads an object. A key that comes twice is refused. */
int json_read_members(struct json_reader *reader, json_member_fn member, void *arg);

/* Reads an array. Its items have no key. */
int json_read_items(struct json_reader *reader, json_member_fn item, void *arg);

/* Reads one value, for json_decref. Unless it is a string, its text is at most 1 MiB. */
int json_read_value(json_t **value, struct json_reader *reader);

/* Fails unless only white space is left. */
int json_read_end(struct json_reader *reader);

/* Appends UTF-8 text as a JSON string. */
void json_put_quoted(struct buffer *out, const char *text);

#endif
