#include "engine/manifest/assemble.h"

#include <inttypes.h>
#include <string.h>

struct joined_entry {
    ckpt_entry entry;
    uint32_t first_rank;
    VEC(struct tile) tiles;
};

struct first_copy {
    struct checksum contents;
    uint32_t rank;
};

int assembly_begin(struct assembly *whole, struct uid save, const struct description *said,
                   size_t part_count)
{
    *whole = (struct assembly){.top = {.save = save, .said = *said, .part_count = part_count}};
    whole->top.parts = arena_alloc(&whole->top.memory, part_count, sizeof(struct object_ref));
    return whole->top.parts ? CKPT_OK : CKPT_ENOMEM;
}

static int find_or_add(struct joined_entry **out, struct assembly *whole, const ckpt_entry *entry,
                       uint32_t rank)
{
    uint8_t key[1 + sizeof entry->rank + CKPT_MAX_NAME_BYTES];
    size_t size = 1 + sizeof entry->rank + strlen(entry->name);
    key[0] = (uint8_t)entry->kind;
    memcpy(key + 1, &entry->rank, sizeof entry->rank);
    memcpy(key + 1 + sizeof entry->rank, entry->name, strlen(entry->name));
    *out = map_get(&whole->by_name, key, size);
    if (*out)
        return CKPT_OK;
    if (whole->entries.count == CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "the checkpoint has more than the limit of %d entries",
                    CKPT_MAX_ENTRIES);
    struct arena *memory = &whole->top.memory;
    struct joined_entry *added = arena_alloc(memory, 1, sizeof *added);
    if (!added)
        return CKPT_ENOMEM;
    *added = (struct joined_entry){.entry = *entry, .first_rank = rank};
    TRY(entry_keep(&added->entry, memory));
    *out = added;
    TRY(VEC_PUSH(&whole->entries, added));
    return map_put(&whole->by_name, key, size, added);
}

static int add_piece(struct assembly *whole, const struct stored_piece *piece, uint32_t rank)
{
    const ckpt_entry *entry = &piece->entry;
    struct joined_entry *known;
    TRY(find_or_add(&known, whole, entry, rank));
    TRY(entry_require_same_type(&known->entry, known->first_rank, entry, rank));
    struct tile added = {rank, piece->area};
    if (added.area.size == 0)
        return CKPT_OK;
    TRY(region_keep(&added.area, entry, &whole->top.memory));
    return VEC_PUSH(&known->tiles, added);
}

static int add_replica(struct assembly *whole, const struct replica *copy, uint32_t rank)
{
    const struct first_copy *first = map_get(&whole->replicas, &copy->key, sizeof copy->key);
    if (!first) {
        first = arena_copy(&whole->top.memory, &(struct first_copy){copy->contents, rank},
                           sizeof *first);
        return first ? map_put(&whole->replicas, &copy->key, sizeof copy->key, first) : CKPT_ENOMEM;
    }
    return checksum_equal(first->contents, copy->contents)
               ? CKPT_OK
               : entry_fail_differing(copy->name, first->rank, rank);
}

static int add_part(struct assembly *whole, uint32_t rank, const struct part *listed)
{
    const struct root *top = &whole->top;
    if (listed->status != CKPT_OK)
        return fail(listed->status, "rank %" PRIu32 ": %s", assembly_writer(whole, rank),
                    listed->message);
    if (!uid_equal(listed->save, top->save) || listed->rank != rank ||
        listed->world_size != top->part_count)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " has a world size of %" PRIu32 ", and rank 0 of %zu", rank,
                    listed->world_size, top->part_count);
    if (listed->step != top->said.facts.step)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " saved step %" PRId64 ", and rank 0 step %" PRId64, rank,
                    listed->step, top->said.facts.step);
    for (size_t i = 0; i < listed->replica_count; i++)
        TRY(add_replica(whole, &listed->replicas[i], rank));
    for (size_t i = 0; i < listed->piece_count; i++)
        TRY(add_piece(whole, &listed->pieces[i], rank));
    for (size_t i = 0; i < listed->pack_count; i++)
        TRY(VEC_PUSH(&whole->packs, listed->packs[i]));
    return part_add_digest(&whole->digest, listed);
}

int assembly_add(struct assembly *whole, uint32_t rank, const struct buffer *object)
{
    struct part listed;
    int rc = part_decode(&listed, object);
    if (rc != CKPT_OK)
        return fail_within(rc, "the manifest part of rank %" PRIu32, rank);
    whole->top.parts[rank] = object_ref_of(object);
    rc = add_part(whole, rank, &listed);
    part_free(&listed);
    return rc;
}

static int compare_tiles(const void *a, const void *b)
{
    const struct tile *x = a, *y = b;
    return x->area.start != y->area.start ? COMPARE(x->area.start, y->area.start)
                                          : COMPARE(x->rank, y->rank);
}

/* A model has few distinct shapes, so each distinct tiling is checked and kept once. */
static int finish_tiles(struct root_entry *out, struct assembly *whole, struct joined_entry *known,
                        struct map *tilings, struct buffer *key)
{
    VEC_SORT(&known->tiles, compare_tiles);
    ckpt_entry unnamed = known->entry;
    unnamed.name = "";
    key->size = 0;
    entry_encode(key, &unnamed);
    VEC_EACH (each, &known->tiles) {
        buffer_put_varint(key, each->rank);
        region_encode(key, &unnamed, &each->area);
    }
    TRY(buffer_status(key));
    *out = (struct root_entry){.entry = known->entry,
                               .tiles = map_get(tilings, key->data, key->size),
                               .tile_count = known->tiles.count};
    if (out->tiles)
        return CKPT_OK;
    TRY(tiling_check(&known->entry, known->tiles.items, known->tiles.count));
    out->tiles =
        arena_copy(&whole->top.memory, known->tiles.items, out->tile_count * sizeof(struct tile));
    return out->tiles ? map_put(tilings, key->data, key->size, out->tiles) : CKPT_ENOMEM;
}

int assembly_finish(struct assembly *whole)
{
    struct root *top = &whole->top;
    struct summary *facts = &top->said.facts;
    top->entries = arena_alloc(&top->memory, whole->entries.count, sizeof *top->entries);
    if (!top->entries)
        return CKPT_ENOMEM;
    struct map tilings = {0};
    struct buffer key = {0};
    int rc = CKPT_OK;
    facts->logical_bytes = facts->new_bytes = 0;
    for (size_t i = 0; rc == CKPT_OK && i < whole->entries.count; i++) {
        rc = finish_tiles(&top->entries[i], whole, whole->entries.items[i], &tilings, &key);
        facts->logical_bytes += whole->entries.items[i]->entry.size;
    }
    map_free(&tilings);
    buffer_free(&key);
    TRY(rc);
    top->entry_count = whole->entries.count;
    sort_items(top->entries, top->entry_count, sizeof *top->entries, entry_compare);

    whole->packs.count = packs_sort_unique(whole->packs.items, whole->packs.count);
    VEC_EACH (pack, &whole->packs)
        if (uid_equal(pack->id.save, top->save))
            facts->new_bytes += pack->size;
    return CKPT_OK;
}

void assembly_free(struct assembly *whole)
{
    VEC_EACH (known, &whole->entries)
        VEC_FREE(&(*known)->tiles);
    VEC_FREE(&whole->entries);
    VEC_FREE(&whole->packs);
    map_free(&whole->by_name);
    map_free(&whole->replicas);
    root_free(&whole->top);
}
