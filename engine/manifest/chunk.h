/* A chunk as a manifest lists it, and what shows two rows to be of the same bytes.
 *
 * Chunks are found by their checksums, but anyone can make two that share one. So equal checksums
 * are never enough: the bytes, the SHA-256s or the ids must agree too. Only a job may do without,
 * for a position of a tensor that it has itself saved or loaded. */
#ifndef ENGINE_MANIFEST_CHUNK_H
#define ENGINE_MANIFEST_CHUNK_H

#include "engine/object/envelope.h"
#include "engine/tensor/tiling.h"

enum {
    CHUNK_BYTES = 1 << 20,
    CHAIN_MOST_LINKS = 64
};

enum chunk_nan {
    NAN_UNKNOWN,
    NAN_ABSENT,
    NAN_PRESENT
};

struct chunk {
    struct sha256 sha256;  /* of the raw bytes, or zero */
    struct checksum check; /* likewise, and always there */
    struct uid id;         /* given when the bytes were first stored, and kept by every copy */
    uint32_t raw_size;
    uint32_t codec;
    uint32_t offset, stored_size;
    struct pack_ref pack;
    uint8_t nan;   /* an enum chunk_nan, for the dtype of its piece */
    bool is_delta; /* it is a link of a chain, and not the first */
    /* If it is stored as this, it has only a checksum, a raw size and `nan` beside. */
    struct chain *chain;
};

/* The links are stored chunks like any other, so what deals in stored bytes need not know of
 * chains. */
struct link {
    struct chunk stored;
    struct checksum result; /* of the chunk's bytes, once this has been applied */
};

/* A whole chunk, its base, and the deltas that lead on from it. */
struct chain {
    int64_t since_step; /* no earlier checkpoint needs any of it as a chain */
    uint32_t age;       /* how many saves have had it */
    uint32_t count;
    struct link links[];
};

/* A chunk without a chain is its own only link. */
static inline size_t chunk_link_count(const struct chunk *chunk)
{
    return chunk->chain ? chunk->chain->count : 1;
}

static inline struct chunk *chunk_link(const struct chunk *chunk, size_t link)
{
    return chunk->chain ? &chunk->chain->links[link].stored : (struct chunk *)chunk;
}

/* The links of any chunk, with room for some more; or NULL. */
struct chain *chain_copy(const struct chunk *chunk, size_t more_links, struct arena *arena);
struct chunk chunk_of_chain(struct chain *chain);

static inline struct location chunk_location(const struct chunk *chunk)
{
    return (struct location){chunk->pack.id, chunk->offset};
}

/* A row of a chunk table, without its pack and id, which only a part gives. */
enum {
    CHUNK_ROW_BYTES = 32 + 16 + 3 * 4 + 1,
    /* What a pack holds beside its chunks and their rows. */
    PACK_FRAME_BYTES = ENVELOPE_BYTES + sizeof(struct pack_id) + 2 * sizeof(uint32_t)
};

void chunk_encode(struct buffer *out, const struct chunk *chunk);
void chunk_decode(struct cursor *in, struct chunk *chunk);

bool chunk_has_sha256(const struct chunk *chunk);

/* Does nothing if it has one. */
int chunk_add_sha256(struct chunk *chunk, const void *raw);

/* The id of a chunk that had a SHA-256 from the start. */
struct uid chunk_id_by_content(const struct chunk *chunk);

enum chunk_likeness {
    CHUNKS_DIFFER,
    CHUNKS_MAY_BE_SAME, /* only their bytes can tell */
    CHUNKS_ARE_SAME
};

enum chunk_likeness chunk_compare(const struct chunk *a, const struct chunk *b);

/* Has it lie where `same` does, and take that one's SHA-256 and id if it lacks them. */
void chunk_point_to(struct chunk *chunk, const struct chunk *same);

/* Names where in its entry the chunk at offset `local` of a region starts. Ranges of any length
 * agree on that, and boxes only with the same box. */
struct checksum chunk_position(const ckpt_entry *entry, const struct region *region,
                               uint64_t local);

struct chunk_list {
    VEC_MEMBERS(const struct chunk *);
};
struct pack_list {
    VEC_MEMBERS(struct pack_ref);
};

int chunk_list_add_links(struct chunk_list *links, const struct chunk *chunk);

/* Adds the packs that the chunks lie in, with how much of each they use. It reorders the chunks. */
int chunks_list_packs(struct pack_list *packs, struct chunk_list *chunks);

#endif
