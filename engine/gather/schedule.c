#include "engine/gather/schedule.h"

#include "engine/manifest/manifest.h"

#include <string.h>

enum {
    FRAGMENT_ALIGNMENT = 16 /* NCCL moves aligned buffers several times faster */
};

/* Hubs take a large tensor's chunks in rank order, so that under FSDP a node's hub gets about the
 * rows that the node holds. Small tensors take turns. */
struct region schedule_share(const struct shard_map_entry *of, size_t hub, size_t hub_count)
{
    uint64_t chunks = round_up(of->entry.size, CHUNK_BYTES) / CHUNK_BYTES;
    uint64_t turn = (hub + (chunks < hub_count ? of->tie % hub_count : 0)) % hub_count;
    uint64_t start = min_u64(chunks * turn / hub_count * CHUNK_BYTES, of->entry.size);
    uint64_t end = min_u64(chunks * (turn + 1) / hub_count * CHUNK_BYTES, of->entry.size);
    return (struct region){.start = start, .size = end - start};
}

/* How far a hub has got. */
struct writer_queue {
    size_t next_entry;
    const struct shard_map_entry *of; /* NULL at the end */
    struct region left;
    uint64_t intake; /* in this lap */
    bool full;
};

struct planner {
    struct schedule *out;
    const struct rank_list *hubs;
    uint64_t window_bytes;
    uint32_t world_size;
    struct arena scrap;
    struct writer_queue *queues;
    uint64_t *loads; /* of each rank's window, in this lap */
    VEC(struct fragment) found;
    VEC(struct fragment *) order;
};

static void advance(struct planner *job, size_t hub, uint64_t size)
{
    struct writer_queue *line = &job->queues[hub];
    const struct shard_map *all = &job->out->all;
    line->left.start += size;
    line->left.size -= size;
    while (line->left.size == 0 && line->next_entry < all->entries.count) {
        line->of = &all->entries.items[line->next_entry++];
        line->left = schedule_share(line->of, hub, job->hubs->count);
    }
    line->of = line->left.size > 0 ? line->of : NULL;
}

static int find_fragments(struct planner *job, const struct shard_map_entry *of,
                          const struct region *area, uint32_t hub)
{
    uint64_t end = area->start + area->size;
    job->found.count = 0;
    for (size_t i = 0; i < of->stake_count && of->stakes[i].area.start < end; i++) {
        const struct shard *held = &of->stakes[i];
        if (held->end <= area->start)
            continue;
        struct walker walk;
        walker_init(&walk, &of->entry, &held->area);
        uint64_t local = walker_count_before(&walk, area->start);
        uint32_t size = (uint32_t)(walker_count_before(&walk, end) - local);
        if (size > 0)
            TRY(VEC_PUSH(&job->found, (struct fragment){held, local, 0, size, hub}));
    }
    return CKPT_OK;
}

static uint64_t room_of(const struct fragment *one)
{
    return round_up(one->size, FRAGMENT_ALIGNMENT);
}

/* Adds the parcels that were found to the windows of their hub and movers, or with a `sign` of -1
 * takes them off. Returns whether all those windows hold their load. */
static bool measure_chunk(struct planner *job, int64_t sign)
{
    bool fits = true;
    VEC_EACH (each, &job->found) {
        const struct rank_set *movers = each->held->movers;
        uint64_t change = (uint64_t)sign * room_of(each);
        fits &= (job->loads[each->hub] += change) <= job->window_bytes;
        for (size_t i = 0; i < movers->count; i++)
            if (movers->ranks[i] != each->hub)
                fits &= (job->loads[movers->ranks[i]] += change) <= job->window_bytes;
    }
    return fits;
}

static int keep_own(struct planner *job, const struct shard_map_entry *of,
                    const struct region *area, uint32_t hub)
{
    struct schedule *out = job->out;
    if (hub == out->rank && job->found.count > 0)
        TRY(VEC_PUSH(&out->stops,
                     (struct owned_chunk){of, *area, out->parcels.count, job->found.count}));
    VEC_EACH (each, &job->found)
        if (hub == out->rank || each->held->own_moves)
            TRY(VEC_PUSH(&out->parcels, *each));
    return CKPT_OK;
}

/* Puts a hub's next chunk in the lap if it fits. A hub among others leaves half its window for what
 * it has to send them. */
static int take_chunk(bool *taken, struct planner *job, size_t hub)
{
    struct writer_queue *line = &job->queues[hub];
    struct region area = {.start = line->left.start, .size = min_u64(line->left.size, CHUNK_BYTES)};
    TRY(find_fragments(job, line->of, &area, job->hubs->items[hub]));
    uint64_t before = line->intake;
    VEC_EACH (each, &job->found)
        line->intake += room_of(each);
    bool is_greedy = job->hubs->count > 1 && before > 0 && line->intake > job->window_bytes / 2;
    line->full = !measure_chunk(job, 1) || is_greedy;
    if (line->full) {
        measure_chunk(job, -1);
        return CKPT_OK;
    }
    *taken = true;
    TRY(keep_own(job, line->of, &area, job->hubs->items[hub]));
    advance(job, hub, area.size);
    return CKPT_OK;
}

static int compare_destinations(const struct fragment *a, const struct fragment *b)
{
    return a->hub != b->hub ? COMPARE(a->hub, b->hub)
                            : COMPARE(a->held->movers->number, b->held->movers->number);
}

static int compare_fragments(const void *a, const void *b)
{
    const struct fragment *x = *(struct fragment *const *)a, *y = *(struct fragment *const *)b;
    int order = compare_destinations(x, y);
    return order != 0 ? order : COMPARE(x, y);
}

static int add_messages(struct schedule *out, const struct fragment *one, uint64_t at,
                        uint64_t size)
{
    if (one->hub != out->rank)
        return VEC_PUSH(&out->legs, (struct peer_message){one->hub, false, at, size});
    const struct rank_set *movers = one->held->movers;
    for (size_t i = 0; i < movers->count; i++)
        if (movers->ranks[i] != out->rank)
            TRY(VEC_PUSH(&out->legs, (struct peer_message){movers->ranks[i], true, at, size}));
    return CKPT_OK;
}

/* Parcels with the same hub and movers lie together, and make one message for each mover. */
static int lay_out(struct planner *job, struct index_range parcels)
{
    job->order.count = 0;
    for (size_t i = parcels.first; i < parcels.end; i++)
        TRY(VEC_PUSH(&job->order, &job->out->parcels.items[i]));
    VEC_SORT(&job->order, compare_fragments);
    uint64_t start = 0, at = 0;
    for (size_t i = 0; i < job->order.count; i++) {
        struct fragment *each = job->order.items[i];
        each->at = at;
        at += room_of(each);
        if (i + 1 < job->order.count && compare_destinations(each, job->order.items[i + 1]) == 0)
            continue;
        TRY(add_messages(job->out, each, start, at - start));
        start = at;
    }
    return CKPT_OK;
}

/* Hubs take one chunk each in turn, so that none finds the movers' windows filled by the others. */
static int fill_round(struct planner *job, const struct shard_map_entry *waiting)
{
    memset(job->loads, 0, job->world_size * sizeof *job->loads);
    for (size_t hub = 0; hub < job->hubs->count; hub++) {
        job->queues[hub].intake = 0;
        job->queues[hub].full = false;
    }
    size_t turns = 0;
    for (bool taken = true; taken; turns += taken) {
        taken = false;
        for (size_t hub = 0; hub < job->hubs->count; hub++)
            if (job->queues[hub].of && !job->queues[hub].full)
                TRY(take_chunk(&taken, job, hub));
    }
    if (turns > 0)
        return CKPT_OK;
    return fail(CKPT_ELIMIT,
                "%s: so many different pieces want one chunk that they need a larger window_bytes",
                entry_label(&waiting->entry).text);
}

static int plan_round(struct planner *job, const struct shard_map_entry *waiting)
{
    struct schedule *out = job->out;
    struct round added = {{out->parcels.count, 0}, {out->stops.count, 0}, {out->legs.count, 0}};
    TRY(fill_round(job, waiting));
    added.parcels.end = out->parcels.count;
    added.stops.end = out->stops.count;
    TRY(lay_out(job, added.parcels));
    added.legs.end = out->legs.count;
    out->most_legs = max_u64(out->most_legs, added.legs.end - added.legs.first);
    return added.parcels.end > added.parcels.first ? VEC_PUSH(&out->laps, added) : CKPT_OK;
}

static int plan_rounds(struct planner *job)
{
    job->queues = arena_alloc(&job->scrap, job->hubs->count, sizeof *job->queues);
    job->loads = arena_alloc(&job->scrap, job->world_size, sizeof *job->loads);
    if (!job->queues || !job->loads)
        return CKPT_ENOMEM;
    for (size_t hub = 0; hub < job->hubs->count; hub++)
        advance(job, hub, 0);
    for (size_t hub = 0; hub < job->hubs->count; hub++)
        while (job->queues[hub].of)
            TRY(plan_round(job, job->queues[hub].of));
    return CKPT_OK;
}

int schedule_plan(struct schedule *out, const struct cursor *claims, uint32_t world_size,
                  uint32_t rank, enum direction way, const struct rank_list *hubs,
                  uint64_t window_bytes)
{
    out->rank = rank;
    TRY(shard_map_build(&out->all, claims, world_size, rank, way));
    struct planner job = {
        .out = out, .hubs = hubs, .window_bytes = window_bytes, .world_size = world_size};
    int rc = plan_rounds(&job);
    VEC_FREE(&job.order);
    VEC_FREE(&job.found);
    arena_free(&job.scrap);
    return rc;
}

void schedule_free(struct schedule *path)
{
    shard_map_free(&path->all);
    VEC_FREE(&path->parcels);
    VEC_FREE(&path->stops);
    VEC_FREE(&path->legs);
    VEC_FREE(&path->laps);
    *path = (struct schedule){0};
}

void schedule_shuffle(const struct schedule *path, const struct owned_chunk *place, uint8_t *window,
                      uint64_t offset, uint8_t *bytes, size_t size, enum direction way)
{
    struct walker whole, held;
    walker_init(&whole, &place->of->entry, &place->area);
    for (size_t i = 0; i < place->count; i++) {
        const struct fragment *each = &path->parcels.items[place->first + i];
        walker_init(&held, &place->of->entry, &each->held->area);
        for (struct overlap shared = overlap_begin(&whole, offset, size, &held);
             overlap_next(&shared);) {
            uint8_t *packed = window + each->at + (shared.to_local - each->local);
            uint8_t *placed = bytes + (shared.from_local - offset);
            memcpy(way == TO_WRITERS ? placed : packed, way == TO_WRITERS ? packed : placed,
                   shared.size);
        }
    }
}
