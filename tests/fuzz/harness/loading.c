#include "tests/fuzz/harness/loading.h"

#include "engine/load/internal.h"

uint64_t loading_position(const ckpt_entry *entry, const struct region *region, uint64_t local)
{
    if (!region->extent)
        return region->start + local;
    int64_t shape[CKPT_MAX_DIMS];
    region_byte_shape(shape, entry);
    uint64_t position = 0, stride = 1;
    for (uint32_t d = entry->ndim; d-- > 0; stride *= (uint64_t)shape[d]) {
        position += ((uint64_t)region->offset[d] + local % (uint64_t)region->extent[d]) * stride;
        local /= (uint64_t)region->extent[d];
    }
    return position;
}

static void commit(const struct root *root)
{
    struct buffer object = {0};
    require_ok(root_encode(&object, root));
    objects_put(key_of_root(root->save).text, &object);
    struct record record = {.kind = RECORD_COMMIT,
                            .number = 1,
                            .run = "run",
                            .save = root->save,
                            .description = {.summary = {.base_run = "", .attachment = ""}},
                            .root = object_ref_of(&object)};
    require_ok(record_encode(&object, &record));
    objects_put(key_of_record(1).text, &object);
    buffer_free(&object);
}

/* `expected` is the whole entry, or NULL if its load is to fail. */
static void load_piece(ckpt_checkpoint *checkpoint, const ckpt_entry *entry, ckpt_piece piece,
                       const uint8_t *expected)
{
    piece.struct_size = sizeof piece;
    piece.name = entry->name;
    piece.kind = entry->kind;
    piece.ndim = entry->ndim;
    piece.shape = entry->shape;
    if (entry->rank != CKPT_SHARED) {
        piece.flags |= CKPT_PIECE_PER_RANK;
        piece.rank = (uint32_t)entry->rank;
    }
    struct arena arena = {0};
    struct region region;
    if (region_of_piece(&region, entry, &piece, &arena) != CKPT_OK) /* it splits a byte */
        return;
    uint8_t *bytes = piece.data = arena_alloc(&arena, region.size, 1);
    for (uint64_t i = 0; expected && i < region.size; i++)
        bytes[i] = (uint8_t)~expected[loading_position(entry, &region, i)];

    ckpt_load *load;
    require_ok(ckpt_load_begin(&load, checkpoint));
    require_ok(ckpt_load_add(load, &piece, 1));
    require((load_fill(load, &(struct meter){0}) == CKPT_OK) == (expected != NULL));
    ckpt_load_discard(load);
    for (uint64_t i = 0; expected && i < region.size; i++)
        require(bytes[i] == expected[loading_position(entry, &region, i)]);
    arena_free(&arena);
}

static void load_pieces(ckpt_checkpoint *checkpoint, const ckpt_entry *entry,
                        const uint8_t *expected)
{
    int64_t count = (int64_t)(entry->size * 8 / ckpt_dtype_bits(entry->dtype));
    load_piece(checkpoint, entry,
               (ckpt_piece){.flags = CKPT_PIECE_FLAT, .first = count / 4, .count = count / 2},
               expected);
    int64_t offset[CKPT_MAX_DIMS], extent[CKPT_MAX_DIMS];
    for (uint32_t d = 0; d < entry->ndim; d++) {
        offset[d] = entry->shape[d] / 3;
        extent[d] = entry->shape[d] - offset[d] - entry->shape[d] / 4;
    }
    load_piece(checkpoint, entry, (ckpt_piece){.offset = offset, .extent = extent}, expected);
}

bool loading_check(const struct root *root, loading_oracle oracle, void *arg)
{
    commit(root);
    ckpt_store *store = objects_open_store(CKPT_STORE_READ_ONLY);
    ckpt_checkpoint *checkpoint;
    require_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    bool all_load = true;
    for (size_t i = 0; i < root->entry_count; i++) {
        const ckpt_entry *entry = &root->entries[i].entry;
        uint8_t expected[LARGEST_LOADED];
        if (entry->size > LARGEST_LOADED)
            continue;
        bool loads = oracle(expected, &root->entries[i], arg);
        load_piece(checkpoint, entry, (ckpt_piece){0}, loads ? expected : NULL);
        if (loads)
            load_pieces(checkpoint, entry, expected);
        all_load &= loads;
    }
    ckpt_table *table;
    ckpt_checkpoint_diff(&table, checkpoint, checkpoint);
    ckpt_table_free(table);
    ckpt_checkpoint_close(checkpoint);
    ckpt_store_close(store);
    return all_load;
}
