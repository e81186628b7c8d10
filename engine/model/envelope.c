#include "engine/model/envelope.h"

#include <string.h>

void envelope_begin(buffer *out, object_kind kind)
{
    const uint8_t header[8] = {'C', 'K', 'P', 'T', (uint8_t)kind, 0, FORMAT_VERSION, 0};
    out->size = 0;
    buffer_put(out, header, sizeof header);
}

int envelope_seal(buffer *out)
{
    TRY(buffer_status(out));
    if (out->size > OBJECT_MAX_BYTES - sizeof(checksum))
        return fail(CKPT_ELIMIT, "a manifest or log object would be larger than 4 GiB");
    checksum sum = checksum_of(out->data, out->size);
    buffer_put(out, &sum, sizeof sum);
    return buffer_status(out);
}

checksum envelope_checksum(const buffer *object)
{
    checksum sum = {0};
    if (object->size >= ENVELOPE_BYTES)
        memcpy(&sum, object->data + object->size - sizeof sum, sizeof sum);
    return sum;
}

int envelope_open(cursor *body, const buffer *object, object_kind kind)
{
    const uint8_t *bytes = object->data;
    *body = (cursor){.status = CKPT_ECORRUPT};
    if (object->size < ENVELOPE_BYTES)
        return fail(CKPT_ECORRUPT, "it is cut short at %zu bytes", object->size);
    /* The checksum comes first, so that a flipped bit is not mistaken for a newer format. */
    if (!checksum_equal(checksum_of(bytes, object->size - sizeof(checksum)),
                        envelope_checksum(object)))
        return fail(CKPT_ECORRUPT, "its checksum does not match");
    if (memcmp(bytes, "CKPT", 4) != 0 || bytes[4] != kind)
        return fail(CKPT_ECORRUPT, "it is another kind of object");
    unsigned version = bytes[6] | (unsigned)bytes[7] << 8;
    if (version > FORMAT_VERSION)
        return fail(
            CKPT_EVERSION,
            "it has the newer format %u, and this release reads up to %d: upgrade Chunkpoint",
            version, FORMAT_VERSION);
    *body = cursor_over(bytes + 8, object->size - ENVELOPE_BYTES);
    return CKPT_OK;
}
