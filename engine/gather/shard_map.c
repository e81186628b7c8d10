#include "engine/gather/shard_map.h"

#include "base/map.h"
#include "engine/tensor/tiling.h"

#include <inttypes.h>
#include <string.h>

struct declaration {
    ckpt_entry entry;
    struct region area;
    uint64_t tie;
    uint32_t flags, rank;
    size_t index; /* among its rank's */
};

struct shard_map_builder {
    struct shard_map *out;
    uint32_t rank;
    enum direction way;
    struct arena scrap;
    VEC(struct declaration) claims;
    VEC(uint32_t) ranks;
    VEC(struct tile) tiles;
    struct map teams;
    size_t team_count;
};

void shard_map_declare(struct buffer *claims, const ckpt_entry *entry, const struct region *area,
                       uint32_t flags, uint64_t tie)
{
    entry_encode(claims, entry);
    region_encode(claims, entry, area);
    buffer_put_varint(claims, flags & (CKPT_PIECE_LOWEST_RANK | CKPT_PIECE_FROZEN));
    buffer_put(claims, &tie, sizeof tie);
}

static int read_declarations(struct shard_map_builder *job, struct cursor in, uint32_t rank)
{
    for (size_t index = 0; in.left > 0 && in.status == CKPT_OK; index++) {
        struct declaration one = {.rank = rank, .index = index};
        entry_decode(&in, &one.entry, &job->scrap);
        region_decode(&in, &one.area, &one.entry, &job->scrap);
        one.flags = (uint32_t)cursor_varint(&in, UINT32_MAX);
        cursor_get(&in, &one.tie, sizeof one.tie);
        TRY(VEC_PUSH(&job->claims, one));
    }
    /* CKPT_ECORRUPT would be taken for damage to the store. */
    if (in.status == CKPT_ECORRUPT)
        return fail(CKPT_EIO, "rank %" PRIu32 " sent a garbled list of pieces", rank);
    return cursor_finish(&in);
}

static int compare_regions(const struct declaration *a, const struct declaration *b)
{
    const struct region *x = &a->area, *y = &b->area;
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

static int find_rank_set(const struct rank_set **found, struct shard_map_builder *job,
                         const uint32_t *ranks, size_t count)
{
    size_t size = count * sizeof *ranks;
    if ((*found = map_get(&job->teams, ranks, size)))
        return CKPT_OK;
    struct rank_set added = {job->team_count++, count, arena_copy(&job->out->memory, ranks, size)};
    *found = added.ranks ? arena_copy(&job->out->memory, &added, sizeof added) : NULL;
    return *found ? map_put(&job->teams, ranks, size, *found) : CKPT_ENOMEM;
}

/* The claims are to one region, each from another rank. */
static int hold(struct shard *out, struct shard_map_builder *job, const struct declaration *first,
                const struct declaration *end)
{
    const ckpt_entry *entry = &first->entry;
    *out = (struct shard){
        .area = first->area, .end = region_end(entry, &first->area), .own = NOT_OURS};
    TRY(region_keep(&out->area, entry, &job->out->memory));
    bool may_differ = true;
    job->ranks.count = 0;
    for (const struct declaration *each = first; each < end; each++) {
        TRY(VEC_PUSH(&job->ranks, each->rank));
        out->own = each->rank == job->rank ? each->index : out->own;
        may_differ &= (each->flags & CKPT_PIECE_LOWEST_RANK) != 0;
    }
    TRY(find_rank_set(&out->holders, job, job->ranks.items, job->ranks.count));
    out->movers = out->holders;
    out->own_moves = out->own != NOT_OURS;
    if (job->way == FROM_WRITERS)
        return CKPT_OK;
    const struct declaration *sender =
        may_differ ? first : first + first->tie % (uint64_t)(end - first);
    out->own_moves = sender->rank == job->rank;
    out->compared = end - first > 1 && !may_differ;
    TRY(VEC_PUSH(&job->tiles, (struct tile){sender->rank, out->area}));
    return find_rank_set(&out->movers, job, &sender->rank, 1);
}

/* A rank's second claim to a region starts another stake: a load may fill two places with it, and
 * in a save it shows as an overlap. */
static const struct declaration *end_of_shard(const struct declaration *first,
                                              const struct declaration *end)
{
    const struct declaration *next = first + 1;
    while (next < end && compare_regions(first, next) == 0 && next->rank != next[-1].rank)
        next++;
    return next;
}

/* The claims are all of those to one entry. */
static int add_entry(struct shard_map_builder *job, const struct declaration *first,
                     const struct declaration *end)
{
    struct arena *memory = &job->out->memory;
    size_t most = 0;
    for (const struct declaration *each = first; each < end; each++)
        TRY(entry_require_same_type(&first->entry, first->rank, &each->entry, each->rank));
    for (const struct declaration *each = first; each < end; each = end_of_shard(each, end))
        most++;
    struct shard *stakes = arena_alloc(memory, most, sizeof *stakes);
    struct shard_map_entry added = {first->entry, first->flags, first->tie, stakes, 0};
    if (!stakes)
        return CKPT_ENOMEM;
    TRY(entry_keep(&added.entry, memory));
    job->tiles.count = 0;
    for (const struct declaration *each = first, *next; each < end; each = next) {
        next = end_of_shard(each, end);
        if (each->area.size > 0)
            TRY(hold(&stakes[added.stake_count++], job, each, next));
    }
    if (job->way == TO_WRITERS)
        TRY(tiling_check(&added.entry, job->tiles.items, job->tiles.count));
    return VEC_PUSH(&job->out->entries, added);
}

static int build(struct shard_map_builder *job, const struct cursor *claims, uint32_t world_size)
{
    for (uint32_t rank = 0; rank < world_size; rank++)
        TRY(read_declarations(job, claims[rank], rank));
    VEC_SORT(&job->claims, compare_declarations);
    const struct declaration *all = job->claims.items;
    for (size_t first = 0, end = 0; first < job->claims.count; first = end) {
        while (end < job->claims.count && entry_compare(&all[first], &all[end]) == 0)
            end++;
        TRY(add_entry(job, &all[first], &all[end]));
    }
    return CKPT_OK;
}

int shard_map_build(struct shard_map *out, const struct cursor *claims, uint32_t world_size,
                    uint32_t rank, enum direction way)
{
    struct shard_map_builder job = {.out = out, .rank = rank, .way = way};
    int rc = build(&job, claims, world_size);
    map_free(&job.teams);
    VEC_FREE(&job.tiles);
    VEC_FREE(&job.ranks);
    VEC_FREE(&job.claims);
    arena_free(&job.scrap);
    return rc;
}

void shard_map_free(struct shard_map *all)
{
    VEC_FREE(&all->entries);
    arena_free(&all->memory);
}
