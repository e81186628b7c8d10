/* Encoding and comparing the rows of chunks. */
#include "engine/manifest/chunk.h"

#include <string.h>

void chunk_encode(struct buffer *out, const struct chunk *chunk)
{
    uint8_t codec = (uint8_t)chunk->codec;
    buffer_put(out, &chunk->sha256, sizeof chunk->sha256);
    buffer_put(out, &chunk->check, sizeof chunk->check);
    buffer_put_u32(out, chunk->raw_size);
    buffer_put_u32(out, chunk->offset);
    buffer_put_u32(out, chunk->stored_size);
    buffer_put(out, &codec, 1);
}

void chunk_decode(struct cursor *in, struct chunk *chunk)
{
    uint8_t codec;
    cursor_get(in, &chunk->sha256, sizeof chunk->sha256);
    cursor_get(in, &chunk->check, sizeof chunk->check);
    chunk->raw_size = cursor_u32(in);
    chunk->offset = cursor_u32(in);
    chunk->stored_size = cursor_u32(in);
    cursor_get(in, &codec, 1);
    chunk->codec = codec;
    cursor_require(in, chunk->stored_size > 0 && chunk->stored_size <= chunk->raw_size &&
                           chunk->raw_size <= CHUNK_BYTES);
}

bool chunk_has_sha256(const struct chunk *chunk)
{
    return memcmp(&chunk->sha256, &(struct sha256){0}, sizeof chunk->sha256) != 0;
}

int chunk_add_sha256(struct chunk *chunk, const void *raw)
{
    return chunk_has_sha256(chunk) ? CKPT_OK : sha256_of(&chunk->sha256, raw, chunk->raw_size);
}

struct uid chunk_id_by_content(const struct chunk *chunk)
{
    struct uid id;
    memcpy(&id, &chunk->sha256, sizeof id);
    return id;
}

static enum chunk_likeness compare_rows(const struct chunk *a, const struct chunk *b)
{
    if (a->raw_size != b->raw_size || !checksum_equal(a->check, b->check))
        return CHUNKS_DIFFER;
    if (chunk_has_sha256(a) && chunk_has_sha256(b))
        return memcmp(&a->sha256, &b->sha256, sizeof a->sha256) == 0 ? CHUNKS_ARE_SAME
                                                                     : CHUNKS_DIFFER;
    return uid_is_set(a->id) && uid_equal(a->id, b->id) ? CHUNKS_ARE_SAME : CHUNKS_MAY_BE_SAME;
}

enum chunk_likeness chunk_compare(const struct chunk *a, const struct chunk *b)
{
    enum chunk_likeness likeness = compare_rows(a, b);
    if (likeness == CHUNKS_DIFFER || !a->chain || !b->chain || a->chain->count != b->chain->count)
        return likeness;
    for (size_t link = 0; link < a->chain->count; link++)
        if (compare_rows(chunk_link(a, link), chunk_link(b, link)) != CHUNKS_ARE_SAME)
            return CHUNKS_MAY_BE_SAME;
    return CHUNKS_ARE_SAME;
}

struct chain *chain_copy(const struct chunk *chunk, size_t more_links, struct arena *arena)
{
    size_t count = chunk_link_count(chunk);
    struct chain *copy =
        arena_alloc(arena, 1, sizeof *copy + (count + more_links) * sizeof(struct link));
    if (copy && chunk->chain) {
        memcpy(copy, chunk->chain, sizeof *copy + count * sizeof(struct link));
    } else if (copy) {
        copy->links[copy->count++] = (struct link){*chunk, chunk->check};
    }
    return copy;
}

struct chunk chunk_of_chain(struct chain *chain)
{
    const struct chunk *base = &chain->links[0].stored;
    return chain->count == 1 ? *base
                             : (struct chunk){.check = chain->links[chain->count - 1].result,
                                              .raw_size = base->raw_size,
                                              .chain = chain};
}

void chunk_point_to(struct chunk *chunk, const struct chunk *same)
{
    struct chunk own = *chunk;
    *chunk = *same;
    chunk->sha256 = chunk_has_sha256(&own) ? own.sha256 : chunk->sha256;
    chunk->id = uid_is_set(own.id) ? own.id : chunk->id;
    chunk->nan = own.nan != NAN_UNKNOWN ? own.nan : chunk->nan;
    chunk->is_delta = own.is_delta;
}

struct checksum chunk_position(const ckpt_entry *entry, const struct region *region, uint64_t local)
{
    uint64_t fields[] = {entry->kind, (uint64_t)entry->rank, entry->dtype,
                         region->extent ? local : region->start + local};
    struct checksum sum = checksum_chain(checksum_of(entry->name, strlen(entry->name)),
                                         checksum_of(fields, sizeof fields));
    if (!region->extent)
        return sum;
    size_t size = entry->ndim * sizeof *region->extent;
    return checksum_chain(checksum_chain(sum, checksum_of(region->offset, size)),
                          checksum_of(region->extent, size));
}

static int compare_locations(const void *a, const void *b)
{
    const struct chunk *x = *(const struct chunk *const *)a, *y = *(const struct chunk *const *)b;
    int order = pack_id_compare(&x->pack.id, &y->pack.id);
    return order != 0 ? order : COMPARE(x->offset, y->offset);
}

int chunk_list_add_links(struct chunk_list *links, const struct chunk *chunk)
{
    for (size_t link = 0; link < chunk_link_count(chunk); link++)
        TRY(VEC_PUSH(links, chunk_link(chunk, link)));
    return CKPT_OK;
}

int chunks_list_packs(struct pack_list *packs, struct chunk_list *chunks)
{
    VEC_SORT(chunks, compare_locations);
    for (size_t i = 0; i < chunks->count; i++) {
        const struct chunk *chunk = chunks->items[i];
        if (i == 0 || pack_id_compare(&chunks->items[i - 1]->pack.id, &chunk->pack.id) != 0) {
            TRY(VEC_PUSH(packs, chunk->pack));
            packs->items[packs->count - 1].used = 0;
        } else if (chunks->items[i - 1]->offset == chunk->offset) {
            continue;
        }
        struct pack_ref *pack = &packs->items[packs->count - 1];
        pack->used += chunk->stored_size + CHUNK_ROW_BYTES;
    }
    VEC_EACH (pack, packs)
        pack->used += PACK_FRAME_BYTES;
    return CKPT_OK;
}
