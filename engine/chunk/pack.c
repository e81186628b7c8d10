/* Writing a pack's index, and checking that of a stored pack. */
#include "engine/chunk/pack.h"

#include <inttypes.h>

int pack_encode_index(struct buffer *out, struct pack_id id, struct chunk *const *chunks,
                      size_t count)
{
    envelope_begin(out, OBJECT_PACK_INDEX);
    buffer_put(out, &id, sizeof id);
    buffer_put_u32(out, (uint32_t)count);
    for (size_t i = 0; i < count; i++)
        chunk_encode(out, chunks[i]);
    TRY(envelope_seal(out));
    buffer_put_u32(out, (uint32_t)out->size);
    return buffer_status(out);
}

static int check_rows(const struct buffer *index, struct pack_ref pack)
{
    struct cursor in;
    TRY(envelope_open(&in, index, OBJECT_PACK_INDEX));
    struct pack_id id;
    cursor_get(&in, &id, sizeof id);
    uint32_t count = cursor_u32(&in);
    uint64_t end = 0;
    for (uint32_t i = 0; i < count && in.status == CKPT_OK; i++) {
        struct chunk chunk;
        chunk_decode(&in, &chunk);
        cursor_require(&in, chunk.offset == end);
        end += chunk.stored_size;
    }
    cursor_require(&in,
                   pack_id_compare(&id, &pack.id) == 0 && end + pack_overhead(count) == pack.size);
    return cursor_finish(&in);
}

int pack_check_index(struct storage *storage, struct pack_ref pack, const cancel_flag *cancel)
{
    struct object_key key = key_of_pack(pack.id);
    uint32_t tail[2] = {0};
    size_t got = 0;
    /* Asking for more than should be there shows a pack that has grown, too. */
    int rc =
        storage_get(storage, key.text, pack.size - sizeof *tail, tail, sizeof tail, &got, cancel);
    if (rc == CKPT_ENOTFOUND)
        return fail(CKPT_ECORRUPT, "the pack is missing");
    TRY(rc);
    if (got != sizeof *tail)
        return fail(CKPT_ECORRUPT, "the pack is not %" PRIu32 " bytes long", pack.size);
    if (tail[0] > pack.size - sizeof *tail)
        return fail(CKPT_ECORRUPT, "the pack's index has an impossible size");
    struct buffer index = {0};
    rc = buffer_extend(&index, tail[0]) ? CKPT_OK : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        rc = storage_get(storage, key.text, pack.size - sizeof *tail - tail[0], index.data,
                         index.size, &index.size, cancel);
    if (rc == CKPT_OK && (rc = check_rows(&index, pack)) != CKPT_OK)
        error_prefix("the pack's index");
    buffer_free(&index);
    return rc == CKPT_ENOTFOUND ? fail(CKPT_ECORRUPT, "the pack is missing") : rc;
}
