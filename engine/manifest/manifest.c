#include "engine/manifest/manifest.h"

#include "base/map.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

void chunk_encode(struct buffer *out, const struct chunk *row)
{
    uint8_t codec = (uint8_t)row->codec;
    buffer_put(out, &row->address, sizeof row->address);
    buffer_put(out, &row->check, sizeof row->check);
    buffer_put_u32(out, row->raw_size);
    buffer_put_u32(out, row->offset);
    buffer_put_u32(out, row->stored_size);
    buffer_put(out, &codec, 1);
}

void chunk_decode(struct cursor *in, struct chunk *row)
{
    uint8_t codec;
    cursor_get(in, &row->address, sizeof row->address);
    cursor_get(in, &row->check, sizeof row->check);
    row->raw_size = cursor_u32(in);
    row->offset = cursor_u32(in);
    row->stored_size = cursor_u32(in);
    cursor_get(in, &codec, 1);
    row->codec = codec;
    cursor_require(in, row->stored_size > 0 && row->stored_size <= row->raw_size &&
                           row->raw_size <= CHUNK_BYTES);
}

static int compare_places(const void *a, const void *b)
{
    const struct chunk *x = *(const struct chunk *const *)a, *y = *(const struct chunk *const *)b;
    int order = pack_id_compare(&x->pack.id, &y->pack.id);
    return order != 0 ? order : COMPARE(x->offset, y->offset);
}

int chunks_list_packs(struct pack_list *packs, struct chunk_list *rows)
{
    VEC_SORT(rows, compare_places);
    for (size_t i = 0; i < rows->count; i++) {
        const struct chunk *row = rows->items[i];
        if (i == 0 || pack_id_compare(&rows->items[i - 1]->pack.id, &row->pack.id) != 0) {
            TRY(VEC_PUSH(packs, row->pack));
            packs->items[packs->count - 1].used = 0;
        } else if (rows->items[i - 1]->offset == row->offset) {
            continue;
        }
        struct pack_ref *pack = &packs->items[packs->count - 1];
        pack->used += row->stored_size + CHUNK_ROW_BYTES;
    }
    VEC_EACH (pack, packs)
        pack->used += PACK_FRAME_BYTES;
    return CKPT_OK;
}

static int compare_pieces(const void *a, const void *b)
{
    const struct stored_piece *x = a, *y = b;
    int order = entry_compare(x, y);
    if (order != 0)
        return order;
    return x->area.start != y->area.start ? COMPARE(x->area.start, y->area.start)
                                          : COMPARE(x->area.size, y->area.size);
}

static void encode_piece(struct buffer *out, const struct stored_piece *piece,
                         const struct pack_ref *packs, size_t count)
{
    entry_encode(out, &piece->entry);
    region_encode(out, &piece->entry, &piece->area);
    buffer_put_varint(out, piece->chunk_count);
    for (size_t i = 0; i < piece->chunk_count; i++) {
        const struct chunk *row = &piece->chunks[i];
        buffer_put_u32(out, (uint32_t)(packs_find(packs, count, row->pack.id) - packs));
        chunk_encode(out, row);
    }
}

int part_encode(struct buffer *out, struct part *listed)
{
    sort_items(listed->pieces, listed->piece_count, sizeof *listed->pieces, compare_pieces);
    struct chunk_list rows = {0};
    struct pack_list packs = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < listed->piece_count; i++)
        for (size_t j = 0; rc == CKPT_OK && j < listed->pieces[i].chunk_count; j++)
            rc = VEC_PUSH(&rows, &listed->pieces[i].chunks[j]);
    if (rc == CKPT_OK)
        rc = chunks_list_packs(&packs, &rows);
    VEC_FREE(&rows);

    envelope_begin(out, OBJECT_PART);
    buffer_put(out, &listed->save, sizeof listed->save);
    buffer_put_varint(out, (uint64_t)listed->step);
    buffer_put_varint(out, listed->rank);
    buffer_put_varint(out, listed->world_size);
    buffer_put_varint(out, (uint64_t)listed->status);
    buffer_put_text(out, listed->message);
    packs_encode(out, packs.items, packs.count);
    buffer_put_varint(out, listed->piece_count);
    for (size_t i = 0; rc == CKPT_OK && i < listed->piece_count; i++)
        encode_piece(out, &listed->pieces[i], packs.items, packs.count);
    buffer_put_varint(out, listed->replica_count);
    for (size_t i = 0; i < listed->replica_count; i++) {
        const struct replica *copy = &listed->replicas[i];
        buffer_put(out, &copy->key, sizeof copy->key);
        buffer_put(out, &copy->contents, sizeof copy->contents);
        buffer_put_text(out, copy->name);
    }
    VEC_FREE(&packs);
    return rc == CKPT_OK ? envelope_seal(out) : rc;
}

static void decode_piece(struct cursor *in, struct stored_piece *piece, struct part *listed)
{
    entry_decode(in, &piece->entry, &listed->memory);
    region_decode(in, &piece->area, &piece->entry, &listed->memory);
    piece->chunks = cursor_array(in, &piece->chunk_count, 4 + CHUNK_ROW_BYTES, &listed->memory,
                                 sizeof(struct chunk));
    uint64_t covered = 0;
    for (size_t i = 0; i < piece->chunk_count; i++) {
        struct chunk *row = &piece->chunks[i];
        uint32_t pack = cursor_u32(in);
        chunk_decode(in, row);
        if (!cursor_require(in, pack < listed->pack_count))
            return;
        row->pack = listed->packs[pack];
        cursor_require(in, (uint64_t)row->offset + row->stored_size <= row->pack.size);
        covered += row->raw_size;
    }
    cursor_require(in, covered == piece->area.size);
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
    out->message = cursor_text(&in, &out->memory);
    out->packs = packs_decode(&in, &out->pack_count, &out->memory);
    out->pieces = cursor_array(&in, &out->piece_count, 9, &out->memory, sizeof *out->pieces);
    for (size_t i = 0; i < out->piece_count && in.status == CKPT_OK; i++) {
        decode_piece(&in, &out->pieces[i], out);
        cursor_require(&in, i == 0 || compare_pieces(&out->pieces[i - 1], &out->pieces[i]) <= 0);
    }
    out->replicas =
        cursor_array(&in, &out->replica_count, 25, &out->memory, sizeof(struct replica));
    for (size_t i = 0; i < out->replica_count; i++) {
        struct replica *copy = &out->replicas[i];
        cursor_get(&in, &copy->key, sizeof copy->key);
        cursor_get(&in, &copy->contents, sizeof copy->contents);
        copy->name = cursor_text(&in, &out->memory);
        cursor_require(&in, strlen(copy->name) <= CKPT_MAX_NAME_BYTES);
    }
    int rc = cursor_finish(&in);
    if (rc != CKPT_OK)
        part_free(out);
    return rc;
}

void part_free(struct part *listed)
{
    arena_free(&listed->memory);
    *listed = (struct part){0};
}

const struct stored_piece *part_find(const struct part *listed, const ckpt_entry *entry,
                                     const struct region *area)
{
    if (listed->piece_count == 0)
        return NULL;
    struct stored_piece key = {.entry = *entry, .area = *area};
    const struct stored_piece *found =
        bsearch(&key, listed->pieces, listed->piece_count, sizeof key, compare_pieces);
    bool same =
        found && entry_same_type(&found->entry, entry) && region_equal(entry, &found->area, area);
    return same ? found : NULL;
}

int part_add_digest(struct checksum *digest, const struct part *listed)
{
    struct buffer text = {0};
    for (size_t i = 0; i < listed->piece_count; i++) {
        const struct stored_piece *piece = &listed->pieces[i];
        text.size = 0;
        buffer_put_varint(&text, listed->rank);
        entry_encode(&text, &piece->entry);
        region_encode(&text, &piece->entry, &piece->area);
        for (size_t j = 0; j < piece->chunk_count; j++)
            buffer_put(&text, &piece->chunks[j].address, sizeof(struct chunk_address));
        struct checksum sum = checksum_of(text.data, text.size);
        for (size_t j = 0; j < sizeof sum.bytes; j++)
            digest->bytes[j] += sum.bytes[j];
    }
    int rc = buffer_status(&text);
    buffer_free(&text);
    return rc;
}

/* The first entry with a tiling spells it out, and later ones name that entry. */
static int encode_tiles(struct buffer *out, const struct root *top, const struct root_entry *listed,
                        struct map *spelled)
{
    const struct root_entry *earlier = map_get(spelled, &listed->tiles, sizeof(void *));
    if (earlier && entry_same_type(&earlier->entry, &listed->entry)) {
        buffer_put_varint(out, (uint64_t)(earlier - top->entries) + 1);
        return CKPT_OK;
    }
    buffer_put_varint(out, 0);
    buffer_put_varint(out, listed->tile_count);
    for (size_t i = 0; i < listed->tile_count; i++) {
        buffer_put_varint(out, listed->tiles[i].rank);
        region_encode(out, &listed->entry, &listed->tiles[i].area);
    }
    return map_put(spelled, &listed->tiles, sizeof(void *), listed);
}

int root_encode(struct buffer *out, const struct root *top)
{
    envelope_begin(out, OBJECT_ROOT);
    buffer_put(out, &top->save, sizeof top->save);
    description_encode(out, &top->said);
    buffer_put_varint(out, top->part_count);
    for (size_t i = 0; i < top->part_count; i++) {
        buffer_put_varint(out, top->parts[i].size);
        buffer_put(out, &top->parts[i].check, sizeof(struct checksum));
    }
    buffer_put_varint(out, top->entry_count);
    struct map spelled = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < top->entry_count; i++) {
        entry_encode(out, &top->entries[i].entry);
        rc = encode_tiles(out, top, &top->entries[i], &spelled);
    }
    map_free(&spelled);
    return rc == CKPT_OK ? envelope_seal(out) : rc;
}

static void decode_tiles(struct cursor *in, struct root *top, size_t index)
{
    struct root_entry *listed = &top->entries[index];
    size_t earlier = cursor_varint(in, index);
    if (earlier > 0) {
        const struct root_entry *same = &top->entries[earlier - 1];
        cursor_require(in, entry_same_type(&same->entry, &listed->entry));
        listed->tiles = same->tiles;
        listed->tile_count = same->tile_count;
        listed->longest_span = same->longest_span;
        return;
    }
    struct tile *tiles = cursor_array(in, &listed->tile_count, 4, &top->memory, sizeof *tiles);
    listed->tiles = tiles;
    for (size_t i = 0; i < listed->tile_count; i++) {
        tiles[i].rank = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
        region_decode(in, &tiles[i].area, &listed->entry, &top->memory);
        cursor_require(in, tiles[i].rank < top->part_count && tiles[i].area.size > 0 &&
                               (i == 0 || tiles[i - 1].area.start < tiles[i].area.start));
    }
    /* A gap would let a load succeed without filling its destination. */
    if (in->status == CKPT_OK)
        cursor_require(in, tiling_check(&listed->entry, tiles, listed->tile_count) == CKPT_OK);
    for (size_t i = 0; i < listed->tile_count && in->status == CKPT_OK; i++)
        listed->longest_span = max_u64(
            listed->longest_span, region_end(&listed->entry, &tiles[i].area) - tiles[i].area.start);
}

static bool is_label(const char *name)
{
    return strlen(name) <= CKPT_MAX_LABEL_BYTES && text_is_utf8(name);
}

/* A repair takes these from the root into the log, and from there they reach every listing. */
static bool has_valid_labels(const struct description *said)
{
    const struct summary *facts = &said->facts;
    bool sound = is_label(said->run) && is_label(facts->base_run) && is_label(facts->attachment);
    for (size_t i = 0; sound && i < said->tags.count; i++)
        sound = is_label(said->tags.items[i]);
    for (size_t i = 0; sound && i < facts->metrics.count; i++)
        sound = is_label(facts->metrics.items[i].name);
    return sound;
}

int root_decode(struct root *out, const struct buffer *object)
{
    *out = (struct root){0};
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_ROOT));
    out->version = in.version;
    cursor_get(&in, &out->save, sizeof out->save);
    description_decode(&in, &out->said, &out->memory);
    cursor_require(&in, has_valid_labels(&out->said));
    out->parts = cursor_array(&in, &out->part_count, 17, &out->memory, sizeof *out->parts);
    for (size_t i = 0; i < out->part_count; i++) {
        out->parts[i].size = cursor_varint(&in, OBJECT_MAX_BYTES);
        cursor_get(&in, &out->parts[i].check, sizeof(struct checksum));
    }
    out->entries = cursor_array(&in, &out->entry_count, 6, &out->memory, sizeof *out->entries);
    for (size_t i = 0; i < out->entry_count && in.status == CKPT_OK; i++) {
        entry_decode(&in, &out->entries[i].entry, &out->memory);
        if (cursor_require(&in,
                           i == 0 || entry_compare(&out->entries[i - 1], &out->entries[i]) < 0))
            decode_tiles(&in, out, i);
    }
    int rc = cursor_finish(&in);
    if (rc != CKPT_OK)
        root_free(out);
    return rc;
}

void root_free(struct root *top)
{
    arena_free(&top->memory);
    *top = (struct root){0};
}

const struct root_entry *root_find(const struct root *top, ckpt_kind kind, const char *name,
                                   int32_t rank)
{
    if (top->entry_count == 0)
        return NULL;
    ckpt_entry key = {.name = name, .kind = kind, .rank = rank};
    return bsearch(&key, top->entries, top->entry_count, sizeof *top->entries, entry_compare);
}

struct tile_range root_tiles_near(const struct root_entry *listed, const struct region *area)
{
    const struct tile *tiles = listed->tiles;
    uint64_t from = area->start - min_u64(area->start, listed->longest_span);
    uint64_t to = region_end(&listed->entry, area);
    return (struct tile_range){tiles + tiling_count_before(tiles, listed->tile_count, from),
                               tiles + tiling_count_before(tiles, listed->tile_count, to)};
}
