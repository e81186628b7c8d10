/* Writing and checking the envelope of a stored object. */
#include "engine/object/envelope.h"

#include <string.h>

unsigned envelope_version(enum object_kind kind)
{
    bool changed = kind == OBJECT_RECORD || kind == OBJECT_SNAPSHOT || kind == OBJECT_ROOT ||
                   kind == OBJECT_PART;
    return changed ? 2 : 1;
}

void envelope_begin_as(struct buffer *out, enum object_kind kind, unsigned version, uint8_t flags)
{
    const uint8_t header[8] = {'C', 'K', 'P', 'T', (uint8_t)kind, flags, (uint8_t)version, 0};
    out->size = 0;
    buffer_put(out, header, sizeof header);
}

void envelope_begin(struct buffer *out, enum object_kind kind)
{
    envelope_begin_as(out, kind, envelope_version(kind), 0);
}

uint8_t envelope_flags(const struct buffer *object)
{
    return object->data[5];
}

int envelope_seal(struct buffer *out)
{
    TRY(buffer_status(out));
    if (out->size > OBJECT_MAX_BYTES - sizeof(struct checksum))
        return fail(CKPT_ELIMIT, "a manifest or log object would be larger than 4 GiB");
    struct checksum sum = checksum_of(out->data, out->size);
    buffer_put(out, &sum, sizeof sum);
    return buffer_status(out);
}

struct checksum envelope_checksum(const struct buffer *object)
{
    struct checksum sum = {0};
    if (object->size >= ENVELOPE_BYTES)
        memcpy(&sum, object->data + object->size - sizeof sum, sizeof sum);
    return sum;
}

int envelope_open(struct cursor *body, const struct buffer *object, enum object_kind kind)
{
    const uint8_t *bytes = object->data;
    *body = (struct cursor){.status = CKPT_ECORRUPT};
    if (object->size < ENVELOPE_BYTES)
        return fail(CKPT_ECORRUPT, "it is cut short at %zu bytes", object->size);
    /* The checksum comes first, so that a flipped bit is not mistaken for a newer format. */
    if (!checksum_equal(checksum_of(bytes, object->size - sizeof(struct checksum)),
                        envelope_checksum(object)))
        return fail(CKPT_ECORRUPT, "its checksum does not match");
    if (memcmp(bytes, "CKPT", 4) != 0 || bytes[4] != kind)
        return fail(CKPT_ECORRUPT, "it is another kind of object");
    unsigned version = bytes[6] | (unsigned)bytes[7] << 8;
    if (version > envelope_version(kind))
        return fail(
            CKPT_EVERSION,
            "it has the newer format %u, and this release reads up to %u: upgrade Chunkpoint",
            version, envelope_version(kind));
    *body = cursor_over(bytes + 8, object->size - ENVELOPE_BYTES);
    body->version = version;
    return CKPT_OK;
}
