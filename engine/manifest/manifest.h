/* Manifests: a part from each rank lists its chunks, and the root says which part holds what.
 *
 * The commit record pins the root by its checksum, and the root pins each part the same way. */
#ifndef ENGINE_MANIFEST_MANIFEST_H
#define ENGINE_MANIFEST_MANIFEST_H

#include "engine/manifest/summary.h"
#include "engine/object/envelope.h"
#include "engine/tensor/tiling.h"

enum {
    CHUNK_BYTES = 1 << 20
};

typedef struct chunk {
    chunk_address address;
    checksum check; /* of the raw bytes */
    uint32_t raw_size;
    uint32_t codec;
    uint32_t offset, stored_size;
    pack_ref pack;
} chunk;

static inline location chunk_location(const chunk *row)
{
    return (location){row->pack.id, row->offset};
}

/* A row of a chunk table, without its pack, which parts and pack indexes give differently. */
enum {
    CHUNK_ROW_BYTES = 32 + 16 + 3 * 4 + 1,
    /* What a pack holds beside its chunks and their rows. */
    PACK_FRAME_BYTES = ENVELOPE_BYTES + sizeof(pack_id) + 2 * sizeof(uint32_t)
};

void chunk_encode(buffer *out, const chunk *row);
void chunk_decode(cursor *in, chunk *row);

typedef VEC(const chunk *) chunk_list;
typedef VEC(pack_ref) pack_list;

/* Adds the packs that the rows lie in, with how much of each they use. It reorders the rows. */
int chunks_list_packs(pack_list *packs, chunk_list *rows);

/* A region of an entry; its chunks, joined in order, are the region's row-major bytes. */
typedef struct stored_piece {
    ckpt_entry entry;
    region area;
    chunk *chunks;
    size_t chunk_count;
} stored_piece;

/* A rank's word on the contents of a piece that others hold too. All who hold it must agree. */
typedef struct replica {
    uint64_t key;
    checksum contents;
    const char *name;
} replica;

typedef struct part {
    arena memory;
    uid save;
    int64_t step;
    uint32_t rank, world_size;
    int status; /* if not CKPT_OK, this is only a note that the rank failed */
    const char *message;
    stored_piece *pieces; /* by entry, then start */
    size_t piece_count;
    replica *replicas;
    size_t replica_count;
    pack_ref *packs; /* those that its chunks lie in; set by decoding */
    size_t pack_count;
} part;

/* Sorts the pieces first. */
int part_encode(buffer *out, part *listed);
int part_decode(part *out, const buffer *object);
void part_free(part *listed);
const stored_piece *part_find(const part *listed, const ckpt_entry *entry, const region *area);

/* Adds a part to the digest of a manifest, which starts as zero. Manifests that are cut alike and
 * hold the same bytes have the same digest, in whatever order their parts are added. */
int part_add_digest(checksum *digest, const part *listed);

typedef struct object_ref {
    uint64_t size;
    checksum check;
} object_ref;

static inline object_ref object_ref_of(const buffer *object)
{
    return (object_ref){object->size, envelope_checksum(object)};
}

/* Entries that are tiled alike share one array of tiles, in memory and as stored. */
typedef struct root_entry {
    ckpt_entry entry;
    const tile *tiles;
    size_t tile_count;
    uint64_t longest_span; /* of a tile, from its first byte to its last; set by decoding */
} root_entry;

typedef struct tile_range {
    const tile *first, *end;
} tile_range;

/* No tile outside these meets the region. */
tile_range root_tiles_near(const root_entry *listed, const region *area);

typedef struct root {
    arena memory;
    uid save;
    description said;
    object_ref *parts; /* by rank */
    size_t part_count;
    root_entry *entries; /* sorted */
    size_t entry_count;
    unsigned version; /* of the object that it was decoded from */
} root;

int root_encode(buffer *out, const root *top);
int root_decode(root *out, const buffer *object);
void root_free(root *top);
const root_entry *root_find(const root *top, ckpt_kind kind, const char *name, int32_t rank);

#endif
