/* What a fuzz target is, and what all of them share. tests/fuzz/run says how to run them. */
#ifndef TESTS_FUZZ_HARNESS_FUZZ_H
#define TESTS_FUZZ_HARNESS_FUZZ_H

#include "engine/object/envelope.h"

#include <chunkpoint/backend.h>
#include <string.h>

struct buffer_list {
    VEC_MEMBERS(struct buffer);
};

struct fuzz_target {
    const char *name;
    void (*seed)(struct buffer_list *seeds); /* adds inputs that the parser accepts */
    bool (*run)(ckpt_bytes input);           /* whether it did; a finding aborts */
};

/* The name of each file in targets/, which defines fuzz_NAME. CMake supplies FUZZ_TARGETS. */
#define TARGET(name) extern const struct fuzz_target fuzz_##name;
FUZZ_TARGETS
#undef TARGET

/* Readies the process, which is fit for nothing else afterwards. NULL if there is no such target.
 */
const struct fuzz_target *fuzz_start(const char *name);

_Noreturn void fuzz_fail(const char *claim, const char *file, int line);
#define require(claim) ((claim) ? (void)0 : fuzz_fail(#claim, __FILE__, __LINE__))
#define require_ok(call) require((call) == CKPT_OK)

/* An input of several fields has this between them. Unlike a length, it survives an insertion. */
#define FIELD_BREAK "\n@#@\n"

/* Takes the next field off the front. Once `rest->data` is NULL, all are empty. */
ckpt_bytes fuzz_field(ckpt_bytes *rest);

/* Takes the next byte, or 0. */
uint8_t fuzz_byte(ckpt_bytes *rest);

/* Copies with nothing after them, so that a read past the end is seen. mem_free them. */
void *fuzz_copy(ckpt_bytes bytes);
char *fuzz_text(ckpt_bytes bytes);

/* Replaces `out` by an object with this body and the right checksum; and the reverse. */
void fuzz_seal(struct buffer *out, enum object_kind kind, ckpt_bytes body);
ckpt_bytes fuzz_body(const struct buffer *object);

/* The same for a kind that has several versions. Its input is a byte that chooses the envelope's
 * version and flags, and then the body. */
void fuzz_seal_versioned(struct buffer *out, enum object_kind kind, ckpt_bytes input);
unsigned fuzz_version(enum object_kind kind, uint8_t choice);
void seed_put_versioned(struct buffer *seed, const struct buffer *object);

bool fuzz_same(const struct buffer *a, const struct buffer *b);

/* An empty seed, to be filled before the next is added. */
struct buffer *seeds_add(struct buffer_list *seeds);
void seeds_add_text(struct buffer_list *seeds, const char *text);
void seed_put(struct buffer *seed, ckpt_bytes bytes);
void seed_break(struct buffer *seed);
void buffers_free(struct buffer_list *list);

#endif
