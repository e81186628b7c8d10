/* Manifests: the description of a checkpoint's contents. Each rank writes a part, which lists its
 * chunks, and one root says which part holds what.
 *
 * The commit record pins the root by its checksum, and the root pins each part the same way. */
#ifndef ENGINE_MANIFEST_MANIFEST_H
#define ENGINE_MANIFEST_MANIFEST_H

#include "engine/manifest/chunk.h"
#include "engine/manifest/summary.h"

/* A region of an entry; its chunks, joined in order, are the region's row-major bytes. */
struct stored_piece {
    ckpt_entry entry;
    struct region region;
    struct chunk *chunks;
    size_t chunk_count;
    bool is_frozen; /* its save expected it to stay as it is */
};

/* A rank's checksum of a piece that others hold too. All who hold it must agree. */
struct replica {
    uint64_t key;
    struct checksum contents;
    const char *name;
};

struct part {
    struct arena arena;
    struct uid save;
    int64_t step;
    uint32_t rank, world_size;
    int status; /* if not CKPT_OK, this is only a note that the rank failed */
    const char *message;
    struct stored_piece *pieces; /* by entry, then start */
    size_t piece_count;
    struct replica *replicas;
    size_t replica_count;
    /* The replicas again, as one number, for nodes that cannot read each other's parts. The
     * balances of a save's parts add up to 0 if the holders of every piece agree. */
    uint64_t balance;
    struct pack_ref *packs; /* those that its chunks lie in; set by decoding */
    size_t pack_count;
};

/* Sorts the pieces first. */
int part_encode(struct buffer *out, struct part *part);
int part_decode(struct part *out, const struct buffer *object);
void part_free(struct part *part);
const struct stored_piece *part_find(const struct part *part, const ckpt_entry *entry,
                                     const struct region *region);

/* Adds a part to the digest of a manifest, which starts as zero. Manifests that are cut alike and
 * hold the same bytes have the same digest, in whatever order their parts are added. */
int part_add_digest(struct checksum *digest, const struct part *part);

struct object_ref {
    uint64_t size;
    struct checksum check;
};

static inline struct object_ref object_ref_of(const struct buffer *object)
{
    return (struct object_ref){object->size, envelope_checksum(object)};
}

/* Entries that are tiled alike share one array of tiles, in memory and as stored. */
struct root_entry {
    ckpt_entry entry;
    const struct tile *tiles;
    size_t tile_count;
    bool has_nan;
    uint64_t longest_span; /* of a tile, from its first byte to its last; set by decoding */
};

struct tile_range {
    const struct tile *first, *end;
};

/* No tile outside these meets the region. */
struct tile_range root_tiles_near(const struct root_entry *entry, const struct region *region);

struct root {
    struct arena arena;
    struct uid save;
    struct description description;
    struct object_ref *parts; /* by rank; in a share, those of other nodes have a size of 0 */
    size_t part_count;
    struct root_entry *entries; /* sorted */
    size_t entry_count;
    unsigned version; /* of the object that it was decoded from */
};

static inline bool root_has_part(const struct root *root, size_t rank)
{
    return root->parts[rank].size > 0 || !summary_is_share(&root->description.summary);
}

int root_encode(struct buffer *out, const struct root *root);
int root_decode(struct root *out, const struct buffer *object);
void root_free(struct root *root);
const struct root_entry *root_find(const struct root *root, ckpt_kind kind, const char *name,
                                   int32_t rank);

#endif
