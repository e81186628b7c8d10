#include "engine/gather/schedule.h"

#include "engine/manifest/manifest.h"

#include <string.h>

enum {
    PARCEL_ALIGNMENT = 16 /* NCCL moves aligned buffers several times faster */
};

/* Hubs take a large tensor's chunks in rank order, so that under FSDP a node's hub gets about the
 * rows that the node holds. Small tensors take turns. */
struct region route_share(const struct roster_entry *of, size_t hub, size_t hub_count)
{
    uint64_t chunks = round_up(of->entry.size, CHUNK_BYTES) / CHUNK_BYTES;
    uint64_t turn = (hub + (chunks < hub_count ? of->tie % hub_count : 0)) % hub_count;
    uint64_t start = min_u64(chunks * turn / hub_count * CHUNK_BYTES, of->entry.size);
    uint64_t end = min_u64(chunks * (turn + 1) / hub_count * CHUNK_BYTES, of->entry.size);
    return (struct region){.start = start, .size = end - start};
}

/* How far a hub has got. */
struct queue {
    size_t next_entry;
    const struct roster_entry *of; /* NULL at the end */
    struct region left;
    uint64_t intake; /* in this lap */
    bool full;
};

struct planning {
    struct route *out;
    const struct rank_list *hubs;
    uint64_t window_bytes;
    uint32_t world_size;
    struct arena scrap;
    struct queue *queues;
    uint64_t *loads; /* of each rank's window, in this lap */
    VEC(struct parcel) found;
    VEC(struct parcel *) order;
};

static void advance(struct planning *job, size_t hub, uint64_t size)
{
    struct queue *line = &job->queues[hub];
    const struct roster *all = &job->out->all;
    line->left.start += size;
    line->left.size -= size;
    while (line->left.size == 0 && line->next_entry < all->entries.count) {
        line->of = &all->entries.items[line->next_entry++];
        line->left = route_share(line->of, hub, job->hubs->count);
    }
    line->of = line->left.size > 0 ? line->of : NULL;
}

static int find_parcels(struct planning *job, const struct roster_entry *of,
                        const struct region *area, uint32_t hub)
{
    uint64_t end = area->start + area->size;
    job->found.count = 0;
    for (size_t i = 0; i < of->stake_count && of->stakes[i].area.start < end; i++) {
        const struct stake *held = &of->stakes[i];
        if (held->end <= area->start)
            continue;
        struct walker walk;
        walker_init(&walk, &of->entry, &held->area);
        uint64_t local = walker_count_before(&walk, area->start);
        uint32_t size = (uint32_t)(walker_count_before(&walk, end) - local);
        if (size > 0)
            TRY(VEC_PUSH(&job->found, (struct parcel){held, local, 0, size, hub}));
    }
    return CKPT_OK;
}

static uint64_t room_of(const struct parcel *one)
{
    return round_up(one->size, PARCEL_ALIGNMENT);
}

/* Adds the parcels that were found to the windows of their hub and movers, or with a `sign` of -1
 * takes them off. Returns whether all those windows hold their load. */
static bool weigh(struct planning *job, int64_t sign)
{
    bool fits = true;
    VEC_EACH (each, &job->found) {
        const struct team *movers = each->held->movers;
        uint64_t change = (uint64_t)sign * room_of(each);
        fits &= (job->loads[each->hub] += change) <= job->window_bytes;
        for (size_t i = 0; i < movers->count; i++)
            if (movers->ranks[i] != each->hub)
                fits &= (job->loads[movers->ranks[i]] += change) <= job->window_bytes;
    }
    return fits;
}

static int keep_own(struct planning *job, const struct roster_entry *of, const struct region *area,
                    uint32_t hub)
{
    struct route *out = job->out;
    if (hub == out->rank && job->found.count > 0)
        TRY(VEC_PUSH(&out->stops, (struct stop){of, *area, out->parcels.count, job->found.count}));
    VEC_EACH (each, &job->found)
        if (hub == out->rank || each->held->own_moves)
            TRY(VEC_PUSH(&out->parcels, *each));
    return CKPT_OK;
}

/* Puts a hub's next chunk in the lap if it fits. A hub among others leaves half its window for what
 * it has to send them. */
static int take_chunk(bool *taken, struct planning *job, size_t hub)
{
    struct queue *line = &job->queues[hub];
    struct region area = {.start = line->left.start, .size = min_u64(line->left.size, CHUNK_BYTES)};
    TRY(find_parcels(job, line->of, &area, job->hubs->items[hub]));
    uint64_t before = line->intake;
    VEC_EACH (each, &job->found)
        line->intake += room_of(each);
    bool is_greedy = job->hubs->count > 1 && before > 0 && line->intake > job->window_bytes / 2;
    line->full = !weigh(job, 1) || is_greedy;
    if (line->full) {
        weigh(job, -1);
        return CKPT_OK;
    }
    *taken = true;
    TRY(keep_own(job, line->of, &area, job->hubs->items[hub]));
    advance(job, hub, area.size);
    return CKPT_OK;
}

static int compare_destinations(const struct parcel *a, const struct parcel *b)
{
    return a->hub != b->hub ? COMPARE(a->hub, b->hub)
                            : COMPARE(a->held->movers->number, b->held->movers->number);
}

static int compare_parcels(const void *a, const void *b)
{
    const struct parcel *x = *(struct parcel *const *)a, *y = *(struct parcel *const *)b;
    int order = compare_destinations(x, y);
    return order != 0 ? order : COMPARE(x, y);
}

static int add_legs(struct route *out, const struct parcel *one, uint64_t at, uint64_t size)
{
    if (one->hub != out->rank)
        return VEC_PUSH(&out->legs, (struct leg){one->hub, false, at, size});
    const struct team *movers = one->held->movers;
    for (size_t i = 0; i < movers->count; i++)
        if (movers->ranks[i] != out->rank)
            TRY(VEC_PUSH(&out->legs, (struct leg){movers->ranks[i], true, at, size}));
    return CKPT_OK;
}

/* Parcels with the same hub and movers lie together, and make one message for each mover. */
static int lay_out(struct planning *job, struct stretch parcels)
{
    job->order.count = 0;
    for (size_t i = parcels.first; i < parcels.end; i++)
        TRY(VEC_PUSH(&job->order, &job->out->parcels.items[i]));
    VEC_SORT(&job->order, compare_parcels);
    uint64_t start = 0, at = 0;
    for (size_t i = 0; i < job->order.count; i++) {
        struct parcel *each = job->order.items[i];
        each->at = at;
        at += room_of(each);
        if (i + 1 < job->order.count && compare_destinations(each, job->order.items[i + 1]) == 0)
            continue;
        TRY(add_legs(job->out, each, start, at - start));
        start = at;
    }
    return CKPT_OK;
}

/* Hubs take one chunk each in turn, so that none finds the movers' windows filled by the others. */
static int fill_lap(struct planning *job, const struct roster_entry *waiting)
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

static int plan_lap(struct planning *job, const struct roster_entry *waiting)
{
    struct route *out = job->out;
    struct lap added = {{out->parcels.count, 0}, {out->stops.count, 0}, {out->legs.count, 0}};
    TRY(fill_lap(job, waiting));
    added.parcels.end = out->parcels.count;
    added.stops.end = out->stops.count;
    TRY(lay_out(job, added.parcels));
    added.legs.end = out->legs.count;
    out->most_legs = max_u64(out->most_legs, added.legs.end - added.legs.first);
    return added.parcels.end > added.parcels.first ? VEC_PUSH(&out->laps, added) : CKPT_OK;
}

static int plan_laps(struct planning *job)
{
    job->queues = arena_alloc(&job->scrap, job->hubs->count, sizeof *job->queues);
    job->loads = arena_alloc(&job->scrap, job->world_size, sizeof *job->loads);
    if (!job->queues || !job->loads)
        return CKPT_ENOMEM;
    for (size_t hub = 0; hub < job->hubs->count; hub++)
        advance(job, hub, 0);
    for (size_t hub = 0; hub < job->hubs->count; hub++)
        while (job->queues[hub].of)
            TRY(plan_lap(job, job->queues[hub].of));
    return CKPT_OK;
}

int route_plan(struct route *out, const struct cursor *claims, uint32_t world_size, uint32_t rank,
               enum direction way, const struct rank_list *hubs, uint64_t window_bytes)
{
    out->rank = rank;
    TRY(roster_build(&out->all, claims, world_size, rank, way));
    struct planning job = {
        .out = out, .hubs = hubs, .window_bytes = window_bytes, .world_size = world_size};
    int rc = plan_laps(&job);
    VEC_FREE(&job.order);
    VEC_FREE(&job.found);
    arena_free(&job.scrap);
    return rc;
}

void route_free(struct route *path)
{
    roster_free(&path->all);
    VEC_FREE(&path->parcels);
    VEC_FREE(&path->stops);
    VEC_FREE(&path->legs);
    VEC_FREE(&path->laps);
    *path = (struct route){0};
}

void route_shuffle(const struct route *path, const struct stop *place, uint8_t *window,
                   uint64_t offset, uint8_t *bytes, size_t size, enum direction way)
{
    struct walker whole, held;
    walker_init(&whole, &place->of->entry, &place->area);
    for (size_t i = 0; i < place->count; i++) {
        const struct parcel *each = &path->parcels.items[place->first + i];
        walker_init(&held, &place->of->entry, &each->held->area);
        for (struct overlap shared = overlap_begin(&whole, offset, size, &held);
             overlap_next(&shared);) {
            uint8_t *packed = window + each->at + (shared.to_local - each->local);
            uint8_t *placed = bytes + (shared.from_local - offset);
            memcpy(way == TO_HUBS ? placed : packed, way == TO_HUBS ? packed : placed, shared.size);
        }
    }
}
