#include "engine/gather/shard_map.h"

#include "base/map.h"
#include "engine/tensor/tiling.h"

#include <inttypes.h>
#include <string.h>

struct claim {
    ckpt_entry entry;
    struct region area;
    uint64_t tie;
    uint32_t flags, rank;
    size_t index; /* among its rank's */
};

struct building {
    struct roster *out;
    uint32_t rank;
    enum direction way;
    struct arena scrap;
    VEC(struct claim) claims;
    VEC(uint32_t) ranks;
    VEC(struct tile) tiles;
    struct map teams;
    size_t team_count;
};

void roster_claim(struct buffer *claims, const ckpt_entry *entry, const struct region *area,
                  uint32_t flags, uint64_t tie)
{
    entry_encode(claims, entry);
    region_encode(claims, entry, area);
    buffer_put_varint(claims, flags & (CKPT_PIECE_LOWEST_RANK | CKPT_PIECE_FROZEN));
    buffer_put(claims, &tie, sizeof tie);
}

static int read_claims(struct building *job, struct cursor in, uint32_t rank)
{
    for (size_t index = 0; in.left > 0 && in.status == CKPT_OK; index++) {
        struct claim one = {.rank = rank, .index = index};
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

static int compare_regions(const struct claim *a, const struct claim *b)
{
    const struct region *x = &a->area, *y = &b->area;
    if (x->start != y->start || x->size != y->size)
        return x->start != y->start ? COMPARE(x->start, y->start) : COMPARE(x->size, y->size);
    uint32_t x_ndim = x->extent ? a->entry.ndim : 0, y_ndim = y->extent ? b->entry.ndim : 0;
    if (x_ndim != y_ndim || !x->extent || !y->extent)
        return COMPARE(x_ndim, y_ndim);
    return memcmp(x->extent, y->extent, x_ndim * sizeof *x->extent);
}

static int compare_claims(const void *a, const void *b)
{
    const struct claim *x = a, *y = b;
    int order = entry_compare(x, y);
    order = order != 0 ? order : compare_regions(x, y);
    order = order != 0 ? order : COMPARE(x->rank, y->rank);
    return order != 0 ? order : COMPARE(x->index, y->index);
}

static int find_team(const struct team **found, struct building *job, const uint32_t *ranks,
                     size_t count)
{
    size_t size = count * sizeof *ranks;
    if ((*found = map_get(&job->teams, ranks, size)))
        return CKPT_OK;
    struct team added = {job->team_count++, count, arena_copy(&job->out->memory, ranks, size)};
    *found = added.ranks ? arena_copy(&job->out->memory, &added, sizeof added) : NULL;
    return *found ? map_put(&job->teams, ranks, size, *found) : CKPT_ENOMEM;
}

/* The claims are to one region, each from another rank. */
static int hold(struct stake *out, struct building *job, const struct claim *first,
                const struct claim *end)
{
    const ckpt_entry *entry = &first->entry;
    *out = (struct stake){
        .area = first->area, .end = region_end(entry, &first->area), .own = NOT_OURS};
    TRY(region_keep(&out->area, entry, &job->out->memory));
    bool may_differ = true;
    job->ranks.count = 0;
    for (const struct claim *each = first; each < end; each++) {
        TRY(VEC_PUSH(&job->ranks, each->rank));
        out->own = each->rank == job->rank ? each->index : out->own;
        may_differ &= (each->flags & CKPT_PIECE_LOWEST_RANK) != 0;
    }
    TRY(find_team(&out->holders, job, job->ranks.items, job->ranks.count));
    out->movers = out->holders;
    out->own_moves = out->own != NOT_OURS;
    if (job->way == FROM_HUBS)
        return CKPT_OK;
    const struct claim *sender = may_differ ? first : first + first->tie % (uint64_t)(end - first);
    out->own_moves = sender->rank == job->rank;
    out->compared = end - first > 1 && !may_differ;
    TRY(VEC_PUSH(&job->tiles, (struct tile){sender->rank, out->area}));
    return find_team(&out->movers, job, &sender->rank, 1);
}

/* A rank's second claim to a region starts another stake: a load may fill two places with it, and
 * in a save it shows as an overlap. */
static const struct claim *end_of_stake(const struct claim *first, const struct claim *end)
{
    const struct claim *next = first + 1;
    while (next < end && compare_regions(first, next) == 0 && next->rank != next[-1].rank)
        next++;
    return next;
}

/* The claims are all of those to one entry. */
static int add_entry(struct building *job, const struct claim *first, const struct claim *end)
{
    struct arena *memory = &job->out->memory;
    size_t most = 0;
    for (const struct claim *each = first; each < end; each++)
        TRY(entry_require_same_type(&first->entry, first->rank, &each->entry, each->rank));
    for (const struct claim *each = first; each < end; each = end_of_stake(each, end))
        most++;
    struct stake *stakes = arena_alloc(memory, most, sizeof *stakes);
    struct roster_entry added = {first->entry, first->flags, first->tie, stakes, 0};
    if (!stakes)
        return CKPT_ENOMEM;
    TRY(entry_keep(&added.entry, memory));
    job->tiles.count = 0;
    for (const struct claim *each = first, *next; each < end; each = next) {
        next = end_of_stake(each, end);
        if (each->area.size > 0)
            TRY(hold(&stakes[added.stake_count++], job, each, next));
    }
    if (job->way == TO_HUBS)
        TRY(tiling_check(&added.entry, job->tiles.items, job->tiles.count));
    return VEC_PUSH(&job->out->entries, added);
}

static int build(struct building *job, const struct cursor *claims, uint32_t world_size)
{
    for (uint32_t rank = 0; rank < world_size; rank++)
        TRY(read_claims(job, claims[rank], rank));
    VEC_SORT(&job->claims, compare_claims);
    const struct claim *all = job->claims.items;
    for (size_t first = 0, end = 0; first < job->claims.count; first = end) {
        while (end < job->claims.count && entry_compare(&all[first], &all[end]) == 0)
            end++;
        TRY(add_entry(job, &all[first], &all[end]));
    }
    return CKPT_OK;
}

int roster_build(struct roster *out, const struct cursor *claims, uint32_t world_size,
                 uint32_t rank, enum direction way)
{
    struct building job = {.out = out, .rank = rank, .way = way};
    int rc = build(&job, claims, world_size);
    map_free(&job.teams);
    VEC_FREE(&job.tiles);
    VEC_FREE(&job.ranks);
    VEC_FREE(&job.claims);
    arena_free(&job.scrap);
    return rc;
}

void roster_free(struct roster *all)
{
    VEC_FREE(&all->entries);
    arena_free(&all->memory);
}
