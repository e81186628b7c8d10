/* Encoding a rank's declarations, and merging those of all ranks into shards. */
#include "engine/gather/shard_map.h"

#include "base/map.h"
#include "engine/tensor/tiling.h"

#include <inttypes.h>
#include <string.h>

struct declaration {
    ckpt_entry entry;
    struct region region;
    uint64_t tie;
    uint32_t flags, rank;
    size_t index; /* among its rank's */
};

struct shard_map_builder {
    struct shard_map *out;
    uint32_t rank;
    enum direction direction;
    struct arena scratch;
    VEC(struct declaration) declarations;
    VEC(uint32_t) ranks;
    VEC(struct tile) tiles;
    struct map rank_sets;
    size_t rank_set_count;
};

void shard_map_declare(struct buffer *declarations, const ckpt_entry *entry,
                       const struct region *region, uint32_t flags, uint64_t tie)
{
    entry_encode(declarations, entry);
    region_encode(declarations, entry, region);
    buffer_put_varint(declarations, flags & (CKPT_PIECE_LOWEST_RANK | CKPT_PIECE_FROZEN));
    buffer_put(declarations, &tie, sizeof tie);
}

static int read_declarations(struct shard_map_builder *builder, struct cursor in, uint32_t rank)
{
    for (size_t index = 0; in.left > 0 && in.status == CKPT_OK; index++) {
        struct declaration declaration = {.rank = rank, .index = index};
        entry_decode(&in, &declaration.entry, &builder->scratch);
        region_decode(&in, &declaration.region, &declaration.entry, &builder->scratch);
        declaration.flags = (uint32_t)cursor_varint(&in, UINT32_MAX);
        cursor_get(&in, &declaration.tie, sizeof declaration.tie);
        TRY(VEC_PUSH(&builder->declarations, declaration));
    }
    /* CKPT_ECORRUPT would be taken for damage to the store. */
    if (in.status == CKPT_ECORRUPT)
        return fail(CKPT_EIO, "rank %" PRIu32 " sent a garbled list of pieces", rank);
    return cursor_finish(&in);
}

static int compare_regions(const struct declaration *a, const struct declaration *b)
{
    const struct region *x = &a->region, *y = &b->region;
    if (x->start != y->start || x->size != y->size)
        return x->start != y->start ? COMPARE(x->start, y->start) : COMPARE(x->size, y->size);
    uint32_t x_ndim = x->extent ? a->entry.ndim : 0, y_ndim = y->extent ? b->entry.ndim : 0;
    if (x_ndim != y_ndim || !x->extent || !y->extent)
        return COMPARE(x_ndim, y_ndim);
    return memcmp(x->extent, y->extent, x_ndim * sizeof *x->extent);
}

static int compare_declarations(const void *a, const void *b)
{
    const struct declaration *x = a, *y = b;
    int order = entry_compare(x, y);
    order = order != 0 ? order : compare_regions(x, y);
    order = order != 0 ? order : COMPARE(x->rank, y->rank);
    return order != 0 ? order : COMPARE(x->index, y->index);
}

static int find_rank_set(const struct rank_set **rank_set, struct shard_map_builder *builder,
                         const uint32_t *ranks, size_t count)
{
    size_t size = count * sizeof *ranks;
    if ((*rank_set = map_get(&builder->rank_sets, ranks, size)))
        return CKPT_OK;
    struct rank_set added = {builder->rank_set_count++, count,
                             arena_copy(&builder->out->arena, ranks, size)};
    *rank_set = added.ranks ? arena_copy(&builder->out->arena, &added, sizeof added) : NULL;
    return *rank_set ? map_put(&builder->rank_sets, ranks, size, *rank_set) : CKPT_ENOMEM;
}

/* The declarations are of one region, each from another rank. */
static int make_shard(struct shard *out, struct shard_map_builder *builder,
                      const struct declaration *first, const struct declaration *end)
{
    const ckpt_entry *entry = &first->entry;
    *out = (struct shard){
        .region = first->region, .end = region_end(entry, &first->region), .own = NOT_OURS};
    TRY(region_keep(&out->region, entry, &builder->out->arena));
    bool may_differ = true;
    builder->ranks.count = 0;
    for (const struct declaration *declaration = first; declaration < end; declaration++) {
        TRY(VEC_PUSH(&builder->ranks, declaration->rank));
        out->own = declaration->rank == builder->rank ? declaration->index : out->own;
        may_differ &= (declaration->flags & CKPT_PIECE_LOWEST_RANK) != 0;
    }
    TRY(find_rank_set(&out->holders, builder, builder->ranks.items, builder->ranks.count));
    out->transfer_ranks = out->holders;
    out->transfers_own = out->own != NOT_OURS;
    if (builder->direction == FROM_WRITERS)
        return CKPT_OK;
    const struct declaration *sender =
        may_differ ? first : first + first->tie % (uint64_t)(end - first);
    out->transfers_own = sender->rank == builder->rank;
    out->compared = end - first > 1 && !may_differ;
    TRY(VEC_PUSH(&builder->tiles, (struct tile){sender->rank, out->region}));
    return find_rank_set(&out->transfer_ranks, builder, &sender->rank, 1);
}

/* A rank's second declaration of a region starts another shard: a load may fill two places with it,
 * and in a save it shows as an overlap. */
static const struct declaration *end_of_shard(const struct declaration *first,
                                              const struct declaration *end)
{
    const struct declaration *next = first + 1;
    while (next < end && compare_regions(first, next) == 0 && next->rank != next[-1].rank)
        next++;
    return next;
}

/* The declarations are all of those of one entry. */
static int add_entry(struct shard_map_builder *builder, const struct declaration *first,
                     const struct declaration *end)
{
    struct arena *arena = &builder->out->arena;
    size_t most = 0;
    for (const struct declaration *declaration = first; declaration < end; declaration++)
        TRY(entry_require_same_type(&first->entry, first->rank, &declaration->entry,
                                    declaration->rank));
    for (const struct declaration *declaration = first; declaration < end;
         declaration = end_of_shard(declaration, end))
        most++;
    struct shard *shards = arena_alloc(arena, most, sizeof *shards);
    struct shard_map_entry added = {first->entry, first->flags, first->tie, shards, 0};
    if (!shards)
        return CKPT_ENOMEM;
    TRY(entry_keep(&added.entry, arena));
    builder->tiles.count = 0;
    for (const struct declaration *declaration = first, *next; declaration < end;
         declaration = next) {
        next = end_of_shard(declaration, end);
        if (declaration->region.size > 0)
            TRY(make_shard(&shards[added.shard_count++], builder, declaration, next));
    }
    if (builder->direction == TO_WRITERS)
        TRY(tiling_check(&added.entry, builder->tiles.items, builder->tiles.count));
    return VEC_PUSH(&builder->out->entries, added);
}

static int build(struct shard_map_builder *builder, const struct cursor *declarations,
                 uint32_t world_size)
{
    for (uint32_t rank = 0; rank < world_size; rank++)
        TRY(read_declarations(builder, declarations[rank], rank));
    VEC_SORT(&builder->declarations, compare_declarations);
    const struct declaration *all = builder->declarations.items;
    for (size_t first = 0, end = 0; first < builder->declarations.count; first = end) {
        while (end < builder->declarations.count && entry_compare(&all[first], &all[end]) == 0)
            end++;
        TRY(add_entry(builder, &all[first], &all[end]));
    }
    return CKPT_OK;
}

int shard_map_build(struct shard_map *out, const struct cursor *declarations, uint32_t world_size,
                    uint32_t rank, enum direction direction)
{
    struct shard_map_builder builder = {.out = out, .rank = rank, .direction = direction};
    int rc = build(&builder, declarations, world_size);
    map_free(&builder.rank_sets);
    VEC_FREE(&builder.tiles);
    VEC_FREE(&builder.ranks);
    VEC_FREE(&builder.declarations);
    arena_free(&builder.scratch);
    return rc;
}

void shard_map_free(struct shard_map *shard_map)
{
    VEC_FREE(&shard_map->entries);
    arena_free(&shard_map->arena);
}
