/* Writing and reading the little-endian encodings of stored objects.
 *
 * Both sides remember their first failure and do nothing afterwards, so a caller checks once, at
 * the end. A cursor never reads past its bytes and yields zeros once it has failed. */
#ifndef BASE_BUFFER_H
#define BASE_BUFFER_H

#include "base/memory.h"

/* Growable bytes. Zero is empty. */
struct buffer {
    uint8_t *data;
    size_t size, capacity;
    bool failed;
};

/* Adds `size` bytes for the caller to fill; NULL on failure. */
uint8_t *buffer_extend(struct buffer *out, size_t size);
void buffer_put(struct buffer *out, const void *bytes, size_t size);
void buffer_put_u32(struct buffer *out, uint32_t value);
void buffer_put_varint(struct buffer *out, uint64_t value); /* unsigned LEB128 */
void buffer_put_double(struct buffer *out, double value);
void buffer_put_text(struct buffer *out,
                     const char *text); /* a varint size, then bytes; NULL is empty */

/* Appends formatted text, and keeps a terminator after `size`. */
void buffer_printf(struct buffer *out, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The text that buffer_printf built, or "" if there is none. */
const char *buffer_text(const struct buffer *out);

int buffer_status(const struct buffer *out);
void buffer_free(struct buffer *out);

struct cursor {
    const uint8_t *at;
    size_t left;
    int status;       /* CKPT_ECORRUPT or CKPT_ENOMEM after a failure */
    unsigned version; /* of the encoding, or 0 for bytes that this process encoded */
};

static inline struct cursor cursor_over(const void *bytes, size_t size)
{
    return (struct cursor){.at = bytes, .left = size};
}

/* Fails the cursor as damaged unless `valid`. Returns whether it is still good. */
bool cursor_require(struct cursor *in, bool valid);

const uint8_t *cursor_skip(struct cursor *in, size_t size); /* the bytes skipped, or NULL */
void cursor_get(struct cursor *in, void *bytes, size_t size);
uint32_t cursor_u32(struct cursor *in);
uint64_t cursor_varint(struct cursor *in, uint64_t largest);
double cursor_double(struct cursor *in);
const char *cursor_text(struct cursor *in, struct arena *arena); /* never NULL */

/* Reads a count and allocates that many zeroed items. Each takes at least `encoded_size` bytes of
 * the input, which bounds what damaged input can make us allocate. On failure the count is 0. */
void *cursor_array(struct cursor *in, size_t *count, size_t encoded_size, struct arena *arena,
                   size_t item_size);

/* The cursor's status; leftover bytes count as damage. */
int cursor_finish(struct cursor *in);

#endif
