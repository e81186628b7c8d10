/* A manifest's root, of either version. One that decodes gets the parts and packs that its tiles
 * call for, and must then load, whatever its geometry. */
#include "tests/fuzz/harness/loading.h"
#include "tests/fuzz/harness/sample.h"

enum {
    MOST_PARTS = 16,
    MOST_ENTRIES = 16,
    CHUNKS_IN_TILE = 3
};

static void seed(struct buffer_list *seeds)
{
    VEC_EACH (object, sample_store())
        if (sample_is(object, OBJECT_ROOT))
            seed_put_versioned(seeds_add(seeds), &object->bytes);
    VEC_EACH (object, sample_first_store())
        if (sample_is(object, OBJECT_ROOT))
            seed_put_versioned(seeds_add(seeds), &object->bytes);
}

static uint8_t byte_at(uint64_t position)
{
    return (uint8_t)(position % 251);
}

static bool fill_entry(uint8_t *bytes, const struct root_entry *stored, void *arg)
{
    (void)arg;
    for (uint64_t i = 0; i < stored->entry.size; i++)
        bytes[i] = byte_at(i);
    return true;
}

static struct stored_piece pack_tile(struct buffer *pack, struct arena *arena, struct pack_id id,
                                     const ckpt_entry *entry, const struct region *region)
{
    struct stored_piece piece = {
        *entry, *region, arena_alloc(arena, CHUNKS_IN_TILE, sizeof(struct chunk)), 0, false};
    for (uint64_t local = 0; local < region->size;) {
        uint32_t size = (uint32_t)min_u64(region->size / CHUNKS_IN_TILE + 1, region->size - local);
        uint32_t offset = (uint32_t)pack->size;
        uint8_t *bytes = buffer_extend(pack, size);
        for (uint32_t i = 0; i < size; i++)
            bytes[i] = byte_at(loading_position(entry, region, local++));
        piece.chunks[piece.chunk_count++] = (struct chunk){.check = checksum_of(bytes, size),
                                                           .raw_size = size,
                                                           .offset = offset,
                                                           .stored_size = size,
                                                           .pack = {.id = id, .size = UINT32_MAX}};
    }
    return piece;
}

static struct object_ref put_part(const struct root *root, uint32_t rank)
{
    struct pack_id id = {root->save, rank, 0};
    VEC(struct stored_piece) pieces = {0};
    struct arena arena = {0};
    struct buffer object = {0};
    for (size_t i = 0; i < root->entry_count; i++) {
        const struct root_entry *entry = &root->entries[i];
        for (size_t j = 0; j < entry->tile_count && entry->entry.size <= LARGEST_LOADED; j++)
            if (entry->tiles[j].rank == rank)
                require_ok(VEC_PUSH(&pieces, pack_tile(&object, &arena, id, &entry->entry,
                                                       &entry->tiles[j].region)));
    }
    objects_put(key_of_pack(id).text, &object);
    require_ok(
        part_encode(&object, &(struct part){.pieces = pieces.items, .piece_count = pieces.count}));
    objects_put(key_of_part(root->save, rank).text, &object);
    struct object_ref ref = object_ref_of(&object);
    buffer_free(&object);
    arena_free(&arena);
    VEC_FREE(&pieces);
    return ref;
}

static void check_rewriting(const struct root *root)
{
    struct buffer once = {0}, twice = {0};
    struct root again;
    require_ok(root_encode(&once, root));
    require_ok(root_decode(&again, &once));
    require_ok(root_encode(&twice, &again));
    require(fuzz_same(&once, &twice));
    root_free(&again);
    buffer_free(&once);
    buffer_free(&twice);
}

static bool run(ckpt_bytes input)
{
    struct buffer object = {0};
    struct root root;
    fuzz_seal_versioned(&object, OBJECT_ROOT, input);
    int rc = root_decode(&root, &object);
    buffer_free(&object);
    if (rc != CKPT_OK)
        return false;
    check_rewriting(&root);
    if (root.part_count <= MOST_PARTS && root.entry_count <= MOST_ENTRIES) {
        objects_clear();
        for (uint32_t rank = 0; rank < root.part_count; rank++)
            root.parts[rank] = put_part(&root, rank);
        require(loading_check(&root, fill_entry, NULL));
    }
    root_free(&root);
    return true;
}

const struct fuzz_target fuzz_root = {"root", seed, run};
