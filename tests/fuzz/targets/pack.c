/* A pack: its chunks in one field, and the body of its index in the next. Without a second field,
 * the first is the whole pack. */
#include "engine/chunk/pack.h"
#include "tests/fuzz/harness/sample.h"

static void seed(struct buffer_list *seeds)
{
    VEC_EACH (object, sample_store()) {
        if (key_parse_save_object(object->key).kind != SAVE_PACK)
            continue;
        uint32_t index_size;
        size_t end = object->bytes.size - sizeof index_size;
        memcpy(&index_size, object->bytes.data + end, sizeof index_size);
        struct buffer index = {.data = object->bytes.data + end - index_size, .size = index_size};
        struct buffer *added = seeds_add(seeds);
        buffer_put(added, object->bytes.data, end - index_size);
        seed_break(added);
        seed_put(added, fuzz_body(&index));
    }
}

/* The rows of an index that passes describe every byte before it. */
static void check_rows(ckpt_bytes body, size_t chunk_bytes)
{
    struct cursor in = cursor_over(body.data, body.size);
    cursor_skip(&in, sizeof(struct pack_id));
    size_t end = 0;
    for (uint32_t left = cursor_u32(&in); left > 0; left--) {
        struct chunk chunk;
        chunk_decode(&in, &chunk);
        require(chunk.offset == end && chunk.raw_size <= CHUNK_BYTES);
        end += chunk.stored_size;
    }
    require(cursor_finish(&in) == CKPT_OK && end == chunk_bytes);
}

static bool run(ckpt_bytes input)
{
    ckpt_bytes chunks = fuzz_field(&input);
    struct buffer pack = {0}, index = {0};
    buffer_put(&pack, chunks.data, chunks.size);
    if (input.data) {
        fuzz_seal(&index, OBJECT_PACK_INDEX, input);
        buffer_put(&pack, index.data, index.size);
        buffer_put_u32(&pack, (uint32_t)index.size);
    }
    struct pack_ref ref = {.size = (uint32_t)pack.size};
    struct cursor body = cursor_over(input.data, input.size);
    cursor_get(&body, &ref.id, sizeof ref.id);
    objects_clear();
    objects_put(key_of_pack(ref.id).text, &pack);

    int rc = pack_check_index(objects_storage(), ref, NULL);
    require(rc == CKPT_OK || rc == CKPT_ECORRUPT);
    if (rc == CKPT_OK)
        check_rows(input, chunks.size);
    buffer_free(&pack);
    buffer_free(&index);
    return rc == CKPT_OK;
}

const struct fuzz_target fuzz_pack = {"pack", seed, run};
