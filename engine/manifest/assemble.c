/* Joining parts into a root. All ranks must agree on the step, on each entry's type and on the
 * contents of replicas, and their pieces must cover each entry exactly once. */
#include "engine/manifest/assemble.h"

#include "engine/tensor/nan.h"

#include <inttypes.h>
#include <string.h>

struct joined_entry {
    ckpt_entry entry;
    uint32_t first_rank;
    bool has_nan, may_have_nan;
    VEC(struct tile) tiles;
};

struct first_copy {
    struct checksum contents;
    uint32_t rank;
};

int assembly_begin(struct assembly *assembly, struct uid save,
                   const struct description *description, size_t part_count)
{
    *assembly = (struct assembly){
        .root = {.save = save, .description = *description, .part_count = part_count}};
    assembly->root.parts =
        arena_alloc(&assembly->root.arena, part_count, sizeof(struct object_ref));
    return assembly->root.parts ? CKPT_OK : CKPT_ENOMEM;
}

static int find_or_add(struct joined_entry **out, struct assembly *assembly,
                       const ckpt_entry *entry, uint32_t rank)
{
    uint8_t key[1 + sizeof entry->rank + CKPT_MAX_NAME_BYTES];
    size_t size = 1 + sizeof entry->rank + strlen(entry->name);
    key[0] = (uint8_t)entry->kind;
    memcpy(key + 1, &entry->rank, sizeof entry->rank);
    memcpy(key + 1 + sizeof entry->rank, entry->name, strlen(entry->name));
    *out = map_get(&assembly->by_name, key, size);
    if (*out)
        return CKPT_OK;
    if (assembly->entries.count == CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "the checkpoint has more than the limit of %d entries",
                    CKPT_MAX_ENTRIES);
    struct arena *arena = &assembly->root.arena;
    struct joined_entry *added = arena_alloc(arena, 1, sizeof *added);
    if (!added)
        return CKPT_ENOMEM;
    *added = (struct joined_entry){.entry = *entry, .first_rank = rank};
    TRY(entry_keep(&added->entry, arena));
    *out = added;
    TRY(VEC_PUSH(&assembly->entries, added));
    return map_put(&assembly->by_name, key, size, added);
}

static int add_tile(struct joined_entry **out, struct assembly *assembly, uint32_t rank,
                    const ckpt_entry *entry, const struct region *region)
{
    TRY(find_or_add(out, assembly, entry, rank));
    struct joined_entry *joined_entry = *out;
    TRY(entry_require_same_type(&joined_entry->entry, joined_entry->first_rank, entry, rank));
    struct tile added = {rank, *region};
    if (added.region.size == 0)
        return CKPT_OK;
    TRY(region_keep(&added.region, entry, &assembly->root.arena));
    return VEC_PUSH(&joined_entry->tiles, added);
}

int assembly_add_region(struct assembly *assembly, uint32_t rank, const ckpt_entry *entry,
                        const struct region *region)
{
    return add_tile(&(struct joined_entry *){NULL}, assembly, rank, entry, region);
}

static int add_piece(struct assembly *assembly, uint32_t rank, const struct stored_piece *piece)
{
    struct joined_entry *entry;
    TRY(add_tile(&entry, assembly, rank, &piece->entry, &piece->region));
    for (size_t i = 0; dtype_has_nan(piece->entry.dtype) && i < piece->chunk_count; i++) {
        entry->has_nan |= piece->chunks[i].nan == NAN_PRESENT;
        entry->may_have_nan |= piece->chunks[i].nan == NAN_UNKNOWN;
    }
    return CKPT_OK;
}

int assembly_add_share(struct assembly *assembly, const struct root *share)
{
    if (share->part_count != assembly->root.part_count)
        return fail(CKPT_ECORRUPT, "its shares disagree on the number of parts");
    for (const struct root_entry *entry = share->entries;
         entry < share->entries + share->entry_count; entry++) {
        struct joined_entry *joined;
        TRY(add_tile(&joined, assembly, 0, &entry->entry, &(struct region){0}));
        joined->has_nan |= entry->has_nan;
        for (const struct tile *tile = entry->tiles; tile < entry->tiles + entry->tile_count;
             tile++)
            TRY(assembly_add_region(assembly, tile->rank, &entry->entry, &tile->region));
    }
    for (size_t rank = 0; rank < share->part_count; rank++)
        if (root_has_part(share, rank))
            assembly->root.parts[rank] = share->parts[rank];
    return CKPT_OK;
}

int assembly_add_replica(struct assembly *assembly, uint32_t rank, const struct replica *replica)
{
    const struct first_copy *first =
        map_get(&assembly->replicas, &replica->key, sizeof replica->key);
    if (!first) {
        first = arena_copy(&assembly->root.arena, &(struct first_copy){replica->contents, rank},
                           sizeof *first);
        return first ? map_put(&assembly->replicas, &replica->key, sizeof replica->key, first)
                     : CKPT_ENOMEM;
    }
    return checksum_equal(first->contents, replica->contents)
               ? CKPT_OK
               : entry_fail_differing(replica->name, first->rank, rank);
}

static void extend_reach(struct summary *summary, const struct stored_piece *piece)
{
    for (const struct chunk *chunk = piece->chunks;
         chunk && chunk < piece->chunks + piece->chunk_count; chunk++)
        if (chunk->chain)
            summary->reach =
                max_u64(summary->reach,
                        (uint64_t)summary->step + 1 -
                            min_u64((uint64_t)summary->step, (uint64_t)chunk->chain->since_step));
}

static int add_part(struct assembly *assembly, uint32_t rank, const struct part *part)
{
    const struct root *root = &assembly->root;
    if (part->status != CKPT_OK)
        return fail(part->status, "rank %" PRIu32 ": %s", assembly_writer(assembly, rank),
                    part->message);
    if (!uid_equal(part->save, root->save) || part->rank != rank ||
        part->world_size != root->part_count)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " has a world size of %" PRIu32 ", and rank 0 of %zu", rank,
                    part->world_size, root->part_count);
    if (part->step != root->description.summary.step)
        return fail(CKPT_EINVAL,
                    "rank %" PRIu32 " saved step %" PRId64 ", and rank 0 step %" PRId64, rank,
                    part->step, root->description.summary.step);
    for (size_t i = 0; i < part->replica_count; i++)
        TRY(assembly_add_replica(assembly, rank, &part->replicas[i]));
    assembly->balance += part->balance;
    for (size_t i = 0; i < part->piece_count; i++) {
        TRY(add_piece(assembly, rank, &part->pieces[i]));
        extend_reach(&assembly->root.description.summary, &part->pieces[i]);
    }
    for (size_t i = 0; i < part->pack_count; i++)
        TRY(VEC_PUSH(&assembly->packs, part->packs[i]));
    return part_add_digest(&assembly->digest, part);
}

int assembly_add(struct assembly *assembly, uint32_t rank, const struct buffer *object)
{
    struct part part;
    int rc = part_decode(&part, object);
    if (rc != CKPT_OK)
        return fail_within(rc, "the manifest part of rank %" PRIu32, rank);
    assembly->root.parts[rank] = object_ref_of(object);
    rc = add_part(assembly, rank, &part);
    part_free(&part);
    return rc;
}

static int compare_tiles(const void *a, const void *b)
{
    const struct tile *x = a, *y = b;
    return x->region.start != y->region.start ? COMPARE(x->region.start, y->region.start)
                                              : COMPARE(x->rank, y->rank);
}

/* A model has few distinct shapes, so each distinct tiling is checked and kept once. */
static int finish_tiles(struct root_entry *out, struct assembly *assembly,
                        struct joined_entry *entry, struct map *tilings, struct buffer *key)
{
    VEC_SORT(&entry->tiles, compare_tiles);
    ckpt_entry unnamed = entry->entry;
    unnamed.name = "";
    key->size = 0;
    entry_encode(key, &unnamed);
    VEC_EACH (tile, &entry->tiles) {
        buffer_put_varint(key, tile->rank);
        region_encode(key, &unnamed, &tile->region);
    }
    TRY(buffer_status(key));
    *out = (struct root_entry){.entry = entry->entry,
                               .tiles = map_get(tilings, key->data, key->size),
                               .tile_count = entry->tiles.count,
                               .has_nan = entry->has_nan};
    if (out->tiles)
        return CKPT_OK;
    if (!summary_is_share(&assembly->root.description.summary))
        TRY(tiling_check(&entry->entry, entry->tiles.items, entry->tiles.count));
    out->tiles = arena_copy(&assembly->root.arena, entry->tiles.items,
                            out->tile_count * sizeof(struct tile));
    return out->tiles ? map_put(tilings, key->data, key->size, out->tiles) : CKPT_ENOMEM;
}

static int note_nans(struct assembly *assembly)
{
    struct nan_note *note = &assembly->root.description.summary.nans;
    *note = (struct nan_note){.is_known = true};
    VEC_EACH (entry, &assembly->entries) {
        note->is_known &= !(*entry)->may_have_nan;
        if ((*entry)->has_nan)
            TRY(nan_note_add(note, (*entry)->entry.name, &assembly->root.arena));
    }
    return CKPT_OK;
}

int assembly_finish(struct assembly *assembly)
{
    struct root *root = &assembly->root;
    struct summary *summary = &root->description.summary;
    root->entries = arena_alloc(&root->arena, assembly->entries.count, sizeof *root->entries);
    if (!root->entries)
        return CKPT_ENOMEM;
    struct map tilings = {0};
    struct buffer key = {0};
    int rc = CKPT_OK;
    uint64_t logical_bytes = 0;
    for (size_t i = 0; rc == CKPT_OK && i < assembly->entries.count; i++) {
        rc = finish_tiles(&root->entries[i], assembly, assembly->entries.items[i], &tilings, &key);
        logical_bytes += assembly->entries.items[i]->entry.size;
    }
    map_free(&tilings);
    buffer_free(&key);
    TRY(rc);
    TRY(note_nans(assembly));
    if (summary_is_share(summary))
        summary->share.balance = assembly->balance;
    else
        summary->logical_bytes = logical_bytes;
    summary->new_bytes = 0;
    root->entry_count = assembly->entries.count;
    sort_items(root->entries, root->entry_count, sizeof *root->entries, entry_compare);

    assembly->packs.count = packs_sort_unique(assembly->packs.items, assembly->packs.count);
    VEC_EACH (pack, &assembly->packs)
        if (uid_equal(pack->id.save, root->save))
            summary->new_bytes += pack->size;
    return CKPT_OK;
}

void assembly_free(struct assembly *assembly)
{
    VEC_EACH (entry, &assembly->entries)
        VEC_FREE(&(*entry)->tiles);
    VEC_FREE(&assembly->entries);
    VEC_FREE(&assembly->packs);
    map_free(&assembly->by_name);
    map_free(&assembly->replicas);
    root_free(&assembly->root);
}
