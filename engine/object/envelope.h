/* The frame around every stored object: magic, kind and version first, a checksum last.
 *
 * Each kind of object has versions of its own, so a release can read whatever has not changed. */
#ifndef ENGINE_OBJECT_ENVELOPE_H
#define ENGINE_OBJECT_ENVELOPE_H

#include "engine/object/ids.h"

enum {
    FORMAT_VERSION =
        2, /* of a store as a whole: what a release must know in order to write to it */
    ENVELOPE_BYTES = 8 + sizeof(struct checksum)
};

/* No object but a pack is larger, which bounds what a reader allocates. */
#define OBJECT_MAX_BYTES ((uint64_t)4 << 30)

enum object_kind {
    OBJECT_MARKER = 'M',
    OBJECT_RECORD = 'L',
    OBJECT_SNAPSHOT = 'S',
    OBJECT_ROOT = 'R',
    OBJECT_PART = 'P',
    OBJECT_PACK_INDEX = 'I',
    OBJECT_METADATA = 'D',
    OBJECT_SIGNAL = 'G',
    OBJECT_HEARTBEAT = 'H'
};

/* The version in which this release writes a kind, and up to which it reads it. */
unsigned envelope_version(enum object_kind kind);

/* Empties `out` and starts an object. */
void envelope_begin(struct buffer *out, enum object_kind kind);

/* The same in an earlier version, and with the kind's own flags. */
void envelope_begin_as(struct buffer *out, enum object_kind kind, unsigned version, uint8_t flags);
uint8_t envelope_flags(const struct buffer *object);

/* Ends it, and returns the buffer's status. */
int envelope_seal(struct buffer *out);

/* The checksum that a sealed object ends with, which also identifies it. */
struct checksum envelope_checksum(const struct buffer *object);

/* Checks an object and gives a cursor over its body, which knows its version. */
int envelope_open(struct cursor *body, const struct buffer *object, enum object_kind kind);

#endif
