/* Writes one JSON value to standard output. Jansson's writer would refuse NaN and text that is not
 * UTF-8, round large integers in metadata, and print 0.1 with 17 digits.
 *
 * Every function takes the member's name, which is NULL in an array and at the top. */
#ifndef TOOLS_CLI_JSON_H
#define TOOLS_CLI_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Starts zeroed. */
struct emitter {
    unsigned depth;
    bool after_value;
};

/* `bracket` is one of {[ and then the matching one of }]. */
void emit_open(struct emitter *emitter, const char *name, char bracket);
void emit_close(struct emitter *emitter, char bracket);

/* NULL text gives null. */
void emit_text(struct emitter *emitter, const char *name, const char *text);
void emit_texts(struct emitter *emitter, const char *name, const char *const *items, size_t count);
void emit_integer(struct emitter *emitter, const char *name, int64_t value);

/* NaN and the infinities become the strings "NaN", "Infinity" and "-Infinity". */
void emit_real(struct emitter *emitter, const char *name, double value);

/* Embeds JSON text with its numbers as written. It comes from a store, which is not trusted,
 * so text that is not JSON becomes a string. */
void emit_document(struct emitter *emitter, const char *name, const char *text);

/* JSON text without the space between its tokens, and with control characters escaped. The caller
 * frees the result. */
char *compact_document(const char *text);

#endif
