/* Encoding and decoding the parts and the root of a manifest. Stored bytes are untrusted. */
#include "engine/manifest/manifest.h"

#include "base/map.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static int compare_pieces(const void *a, const void *b)
{
    const struct stored_piece *x = a, *y = b;
    int order = entry_compare(x, y);
    if (order != 0)
        return order;
    return x->region.start != y->region.start ? COMPARE(x->region.start, y->region.start)
                                              : COMPARE(x->region.size, y->region.size);
}

static void encode_stored(struct buffer *out, const struct chunk *chunk,
                          const struct pack_list *packs)
{
    buffer_put_u32(
        out, (uint32_t)(packs_find(packs->items, packs->count, chunk->pack.id) - packs->items));
    chunk_encode(out, chunk);
    bool has_own_id = !uid_equal(chunk->id, chunk_id_by_content(chunk));
    buffer_put_varint(out, has_own_id);
    buffer_put(out, &chunk->id, has_own_id ? sizeof chunk->id : 0);
}

static void encode_chunk(struct buffer *out, const struct chunk *chunk,
                         const struct pack_list *packs)
{
    const struct chain *chain = chunk->chain;
    encode_stored(out, chunk_link(chunk, 0), packs);
    buffer_put_varint(out, chunk_link_count(chunk) - 1);
    if (!chain)
        return;
    for (const struct link *link = chain->links + 1; link < chain->links + chain->count; link++) {
        encode_stored(out, &link->stored, packs);
        buffer_put(out, &link->result, sizeof link->result);
    }
    buffer_put_varint(out, (uint64_t)chain->since_step);
    buffer_put_varint(out, chain->age);
}

static void encode_piece(struct buffer *out, const struct stored_piece *piece,
                         const struct pack_list *packs)
{
    entry_encode(out, &piece->entry);
    region_encode(out, &piece->entry, &piece->region);
    buffer_put_varint(out, piece->is_frozen);
    buffer_put_varint(out, piece->chunk_count);
    for (size_t i = 0; i < piece->chunk_count; i++) {
        encode_chunk(out, &piece->chunks[i], packs);
        buffer_put_varint(out, piece->chunks[i].nan);
    }
}

int part_encode(struct buffer *out, struct part *part)
{
    sort_items(part->pieces, part->piece_count, sizeof *part->pieces, compare_pieces);
    struct chunk_list chunks = {0};
    struct pack_list packs = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < part->piece_count; i++)
        for (size_t j = 0; rc == CKPT_OK && j < part->pieces[i].chunk_count; j++)
            rc = chunk_list_add_links(&chunks, &part->pieces[i].chunks[j]);
    if (rc == CKPT_OK)
        rc = chunks_list_packs(&packs, &chunks);
    VEC_FREE(&chunks);

    envelope_begin(out, OBJECT_PART);
    buffer_put(out, &part->save, sizeof part->save);
    buffer_put_varint(out, (uint64_t)part->step);
    buffer_put_varint(out, part->rank);
    buffer_put_varint(out, part->world_size);
    buffer_put_varint(out, (uint64_t)part->status);
    buffer_put_text(out, part->message);
    packs_encode(out, packs.items, packs.count);
    buffer_put_varint(out, part->piece_count);
    for (size_t i = 0; rc == CKPT_OK && i < part->piece_count; i++)
        encode_piece(out, &part->pieces[i], &packs);
    buffer_put_varint(out, part->replica_count);
    for (size_t i = 0; i < part->replica_count; i++) {
        const struct replica *replica = &part->replicas[i];
        buffer_put(out, &replica->key, sizeof replica->key);
        buffer_put(out, &replica->contents, sizeof replica->contents);
        buffer_put_text(out, replica->name);
    }
    buffer_put_varint(out, part->balance);
    VEC_FREE(&packs);
    return rc == CKPT_OK ? envelope_seal(out) : rc;
}

static void decode_stored(struct cursor *in, struct chunk *chunk, const struct part *part)
{
    uint32_t pack = cursor_u32(in);
    chunk_decode(in, chunk);
    chunk->id = chunk_id_by_content(chunk);
    if (in->version != 1 && cursor_varint(in, 1))
        cursor_get(in, &chunk->id, sizeof chunk->id);
    if (!cursor_require(in, pack < part->pack_count))
        return;
    chunk->pack = part->packs[pack];
    cursor_require(in, (uint64_t)chunk->offset + chunk->stored_size <= chunk->pack.size);
}

/* A chain is spelled out in its chunk's place, so it can have no loop. */
static void decode_chunk(struct cursor *in, struct chunk *chunk, struct part *part)
{
    decode_stored(in, chunk, part);
    size_t deltas = in->version == 1 ? 0 : cursor_varint(in, CHAIN_MOST_LINKS - 1);
    if (deltas == 0)
        return;
    struct chain *chain = chain_copy(chunk, deltas, &part->arena);
    if (!chain) {
        in->status = CKPT_ENOMEM;
        return;
    }
    while (chain->count <= deltas) {
        struct link *link = &chain->links[chain->count++];
        decode_stored(in, &link->stored, part);
        link->stored.is_delta = true;
        cursor_get(in, &link->result, sizeof link->result);
    }
    chain->since_step = (int64_t)cursor_varint(in, INT64_MAX);
    chain->age = (uint32_t)cursor_varint(in, INT32_MAX);
    *chunk = chunk_of_chain(chain);
}

static void decode_piece(struct cursor *in, struct stored_piece *piece, struct part *part)
{
    entry_decode(in, &piece->entry, &part->arena);
    region_decode(in, &piece->region, &piece->entry, &part->arena);
    piece->is_frozen = in->version != 1 && cursor_varint(in, 1);
    piece->chunks = cursor_array(in, &piece->chunk_count, 4 + CHUNK_ROW_BYTES, &part->arena,
                                 sizeof(struct chunk));
    uint64_t covered = 0;
    for (size_t i = 0; i < piece->chunk_count && in->status == CKPT_OK; i++) {
        decode_chunk(in, &piece->chunks[i], part);
        piece->chunks[i].nan =
            in->version == 1 ? NAN_UNKNOWN : (uint8_t)cursor_varint(in, NAN_PRESENT);
        covered += piece->chunks[i].raw_size;
    }
    cursor_require(in, covered == piece->region.size);
}

int part_decode(struct part *out, const struct buffer *object)
{
    *out = (struct part){0};
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_PART));
    cursor_get(&in, &out->save, sizeof out->save);
    out->step = (int64_t)cursor_varint(&in, INT64_MAX);
    out->rank = (uint32_t)cursor_varint(&in, CKPT_MAX_RANKS - 1);
    out->world_size = (uint32_t)cursor_varint(&in, CKPT_MAX_RANKS);
    out->status = (int)cursor_varint(&in, INT32_MAX);
    out->message = cursor_text(&in, &out->arena);
    out->packs = packs_decode(&in, &out->pack_count, &out->arena);
    out->pieces = cursor_array(&in, &out->piece_count, 9, &out->arena, sizeof *out->pieces);
    for (size_t i = 0; i < out->piece_count && in.status == CKPT_OK; i++) {
        decode_piece(&in, &out->pieces[i], out);
        cursor_require(&in, i == 0 || compare_pieces(&out->pieces[i - 1], &out->pieces[i]) <= 0);
    }
    out->replicas = cursor_array(&in, &out->replica_count, 25, &out->arena, sizeof(struct replica));
    for (size_t i = 0; i < out->replica_count; i++) {
        struct replica *replica = &out->replicas[i];
        cursor_get(&in, &replica->key, sizeof replica->key);
        cursor_get(&in, &replica->contents, sizeof replica->contents);
        replica->name = cursor_text(&in, &out->arena);
        cursor_require(&in, strlen(replica->name) <= CKPT_MAX_NAME_BYTES);
    }
    out->balance = in.version == 1 ? 0 : cursor_varint(&in, UINT64_MAX);
    int rc = cursor_finish(&in);
    if (rc != CKPT_OK)
        part_free(out);
    return rc;
}

void part_free(struct part *part)
{
    arena_free(&part->arena);
    *part = (struct part){0};
}

const struct stored_piece *part_find(const struct part *part, const ckpt_entry *entry,
                                     const struct region *region)
{
    if (part->piece_count == 0)
        return NULL;
    struct stored_piece key = {.entry = *entry, .region = *region};
    const struct stored_piece *piece =
        bsearch(&key, part->pieces, part->piece_count, sizeof key, compare_pieces);
    bool same = piece && entry_same_type(&piece->entry, entry) &&
                region_equal(entry, &piece->region, region);
    return same ? piece : NULL;
}

int part_add_digest(struct checksum *digest, const struct part *part)
{
    struct buffer text = {0};
    for (size_t i = 0; i < part->piece_count; i++) {
        const struct stored_piece *piece = &part->pieces[i];
        text.size = 0;
        buffer_put_varint(&text, part->rank);
        entry_encode(&text, &piece->entry);
        region_encode(&text, &piece->entry, &piece->region);
        for (size_t j = 0; j < piece->chunk_count; j++)
            buffer_put(&text, &piece->chunks[j].check, sizeof(struct checksum));
        struct checksum sum = checksum_of(text.data, text.size);
        for (size_t j = 0; j < sizeof sum.bytes; j++)
            digest->bytes[j] += sum.bytes[j];
    }
    int rc = buffer_status(&text);
    buffer_free(&text);
    return rc;
}

/* The first entry with a tiling spells it out, and later ones name that entry. */
static int encode_tiles(struct buffer *out, const struct root *root, const struct root_entry *entry,
                        struct map *spelled)
{
    const struct root_entry *earlier = map_get(spelled, &entry->tiles, sizeof(void *));
    if (earlier && entry_same_type(&earlier->entry, &entry->entry)) {
        buffer_put_varint(out, (uint64_t)(earlier - root->entries) + 1);
        return CKPT_OK;
    }
    buffer_put_varint(out, 0);
    buffer_put_varint(out, entry->tile_count);
    for (size_t i = 0; i < entry->tile_count; i++) {
        buffer_put_varint(out, entry->tiles[i].rank);
        region_encode(out, &entry->entry, &entry->tiles[i].region);
    }
    return map_put(spelled, &entry->tiles, sizeof(void *), entry);
}

int root_encode(struct buffer *out, const struct root *root)
{
    envelope_begin(out, OBJECT_ROOT);
    buffer_put(out, &root->save, sizeof root->save);
    description_encode(out, &root->description);
    buffer_put_varint(out, root->part_count);
    for (size_t i = 0; i < root->part_count; i++) {
        buffer_put_varint(out, root->parts[i].size);
        buffer_put(out, &root->parts[i].check, sizeof(struct checksum));
    }
    buffer_put_varint(out, root->entry_count);
    struct map spelled = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < root->entry_count; i++) {
        entry_encode(out, &root->entries[i].entry);
        buffer_put_varint(out, root->entries[i].has_nan);
        rc = encode_tiles(out, root, &root->entries[i], &spelled);
    }
    map_free(&spelled);
    return rc == CKPT_OK ? envelope_seal(out) : rc;
}

static void decode_tiles(struct cursor *in, struct root *root, size_t index)
{
    struct root_entry *entry = &root->entries[index];
    size_t earlier = cursor_varint(in, index);
    if (earlier > 0) {
        const struct root_entry *same = &root->entries[earlier - 1];
        cursor_require(in, entry_same_type(&same->entry, &entry->entry));
        entry->tiles = same->tiles;
        entry->tile_count = same->tile_count;
        entry->longest_span = same->longest_span;
        return;
    }
    struct tile *tiles = cursor_array(in, &entry->tile_count, 4, &root->arena, sizeof *tiles);
    entry->tiles = tiles;
    for (size_t i = 0; i < entry->tile_count; i++) {
        tiles[i].rank = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
        region_decode(in, &tiles[i].region, &entry->entry, &root->arena);
        cursor_require(in, tiles[i].rank < root->part_count && tiles[i].region.size > 0 &&
                               (i == 0 || tiles[i - 1].region.start < tiles[i].region.start));
    }
    /* A gap would let a load succeed without filling its destination. No load opens a share. */
    if (in->status == CKPT_OK && !summary_is_share(&root->description.summary))
        cursor_require(in, tiling_check(&entry->entry, tiles, entry->tile_count) == CKPT_OK);
    for (size_t i = 0; i < entry->tile_count && in->status == CKPT_OK; i++)
        entry->longest_span =
            max_u64(entry->longest_span,
                    region_end(&entry->entry, &tiles[i].region) - tiles[i].region.start);
}

static bool is_label(const char *name)
{
    return strlen(name) <= CKPT_MAX_LABEL_BYTES && text_is_utf8(name);
}

/* A repair takes these from the root into the log, and from there they reach every listing. */
static bool has_valid_labels(const struct description *description)
{
    const struct summary *summary = &description->summary;
    bool valid =
        is_label(description->run) && is_label(summary->base_run) && is_label(summary->attachment);
    for (size_t i = 0; valid && i < description->tags.count; i++)
        valid = is_label(description->tags.items[i]);
    for (size_t i = 0; valid && i < summary->metrics.count; i++)
        valid = is_label(summary->metrics.items[i].name);
    return valid;
}

int root_decode(struct root *out, const struct buffer *object)
{
    *out = (struct root){0};
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_ROOT));
    out->version = in.version;
    cursor_get(&in, &out->save, sizeof out->save);
    description_decode(&in, &out->description, &out->arena);
    cursor_require(&in, has_valid_labels(&out->description));
    out->parts = cursor_array(&in, &out->part_count, 17, &out->arena, sizeof *out->parts);
    for (size_t i = 0; i < out->part_count; i++) {
        out->parts[i].size = cursor_varint(&in, OBJECT_MAX_BYTES);
        cursor_get(&in, &out->parts[i].check, sizeof(struct checksum));
    }
    out->entries = cursor_array(&in, &out->entry_count, 6, &out->arena, sizeof *out->entries);
    for (size_t i = 0; i < out->entry_count && in.status == CKPT_OK; i++) {
        entry_decode(&in, &out->entries[i].entry, &out->arena);
        out->entries[i].has_nan = in.version != 1 && cursor_varint(&in, 1);
        if (cursor_require(&in,
                           i == 0 || entry_compare(&out->entries[i - 1], &out->entries[i]) < 0))
            decode_tiles(&in, out, i);
    }
    int rc = cursor_finish(&in);
    if (rc != CKPT_OK)
        root_free(out);
    return rc;
}

void root_free(struct root *root)
{
    arena_free(&root->arena);
    *root = (struct root){0};
}

const struct root_entry *root_find(const struct root *root, ckpt_kind kind, const char *name,
                                   int32_t rank)
{
    if (root->entry_count == 0)
        return NULL;
    ckpt_entry key = {.name = name, .kind = kind, .rank = rank};
    return bsearch(&key, root->entries, root->entry_count, sizeof *root->entries, entry_compare);
}

struct tile_range root_tiles_near(const struct root_entry *entry, const struct region *region)
{
    const struct tile *tiles = entry->tiles;
    uint64_t from = region->start - min_u64(region->start, entry->longest_span);
    uint64_t to = region_end(&entry->entry, region);
    return (struct tile_range){tiles + tiling_count_before(tiles, entry->tile_count, from),
                               tiles + tiling_count_before(tiles, entry->tile_count, to)};
}
