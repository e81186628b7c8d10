/* The frame around every stored object: magic, kind and format version first, a checksum last. */
#ifndef ENGINE_MODEL_ENVELOPE_H
#define ENGINE_MODEL_ENVELOPE_H

#include "engine/model/ids.h"

enum {
    FORMAT_VERSION = 1,
    ENVELOPE_BYTES = 8 + sizeof(checksum)
};

/* No object but a pack is larger, which bounds what a reader allocates. */
#define OBJECT_MAX_BYTES ((uint64_t)4 << 30)

typedef enum object_kind {
    OBJECT_MARKER = 'M',
    OBJECT_RECORD = 'L',
    OBJECT_SNAPSHOT = 'S',
    OBJECT_ROOT = 'R',
    OBJECT_PART = 'P',
    OBJECT_PACK_INDEX = 'I',
    OBJECT_SIGNAL = 'G',
    OBJECT_HEARTBEAT = 'H'
} object_kind;

/* Empties `out` and starts an object. */
void envelope_begin(buffer *out, object_kind kind);

/* Ends it, and returns the buffer's status. */
int envelope_seal(buffer *out);

/* The checksum that a sealed object ends with, which also identifies it. */
checksum envelope_checksum(const buffer *object);

/* Checks an object and gives a cursor over its body. */
int envelope_open(cursor *body, const buffer *object, object_kind kind);

#endif
