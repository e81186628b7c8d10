/* Dividing a shard map into rounds, and laying out each round's fragments in the window. */
#include "engine/gather/schedule.h"

#include "engine/manifest/manifest.h"

#include <string.h>

enum {
    FRAGMENT_ALIGNMENT = 16 /* NCCL moves aligned buffers several times faster */
};

/* Writers take a large tensor's chunks in rank order, so that under FSDP a node's writer gets about
 * the rows that the node holds. Small tensors take turns. */
struct region schedule_share(const struct shard_map_entry *entry, size_t writer,
                             size_t writer_count)
{
    uint64_t chunks = round_up(entry->entry.size, CHUNK_BYTES) / CHUNK_BYTES;
    uint64_t turn =
        (writer + (chunks < writer_count ? entry->tie % writer_count : 0)) % writer_count;
    uint64_t start = min_u64(chunks * turn / writer_count * CHUNK_BYTES, entry->entry.size);
    uint64_t end = min_u64(chunks * (turn + 1) / writer_count * CHUNK_BYTES, entry->entry.size);
    return (struct region){.start = start, .size = end - start};
}

/* How far a writer has got. */
struct writer_queue {
    size_t next_entry;
    const struct shard_map_entry *entry; /* NULL at the end */
    struct region left;
    uint64_t received_bytes; /* in this round */
    bool full;
};

struct planner {
    struct schedule *out;
    const struct rank_list *writers;
    uint64_t window_bytes;
    uint32_t world_size;
    struct arena scratch;
    struct writer_queue *queues;
    uint64_t *loads; /* of each rank's window, in this round */
    VEC(struct fragment) found;
    VEC(struct fragment *) order;
};

static void advance(struct planner *planner, size_t writer, uint64_t size)
{
    struct writer_queue *queue = &planner->queues[writer];
    const struct shard_map *shard_map = &planner->out->shard_map;
    queue->left.start += size;
    queue->left.size -= size;
    while (queue->left.size == 0 && queue->next_entry < shard_map->entries.count) {
        queue->entry = &shard_map->entries.items[queue->next_entry++];
        queue->left = schedule_share(queue->entry, writer, planner->writers->count);
    }
    queue->entry = queue->left.size > 0 ? queue->entry : NULL;
}

static int find_fragments(struct planner *planner, const struct shard_map_entry *entry,
                          const struct region *region, uint32_t writer)
{
    uint64_t end = region->start + region->size;
    planner->found.count = 0;
    for (size_t i = 0; i < entry->shard_count && entry->shards[i].region.start < end; i++) {
        const struct shard *shard = &entry->shards[i];
        if (shard->end <= region->start)
            continue;
        struct walker walker;
        walker_init(&walker, &entry->entry, &shard->region);
        uint64_t local = walker_count_before(&walker, region->start);
        uint32_t size = (uint32_t)(walker_count_before(&walker, end) - local);
        if (size > 0)
            TRY(VEC_PUSH(&planner->found, (struct fragment){shard, local, 0, size, writer}));
    }
    return CKPT_OK;
}

static uint64_t room_of(const struct fragment *fragment)
{
    return round_up(fragment->size, FRAGMENT_ALIGNMENT);
}

/* Adds the fragments that were found to the windows of their writer and transfer ranks, or with a
 * `sign` of -1 takes them off. Returns whether all those windows hold their load. */
static bool measure_chunk(struct planner *planner, int64_t sign)
{
    bool fits = true;
    VEC_EACH (fragment, &planner->found) {
        const struct rank_set *transfer_ranks = fragment->shard->transfer_ranks;
        uint64_t change = (uint64_t)sign * room_of(fragment);
        fits &= (planner->loads[fragment->writer] += change) <= planner->window_bytes;
        for (size_t i = 0; i < transfer_ranks->count; i++)
            if (transfer_ranks->ranks[i] != fragment->writer)
                fits &=
                    (planner->loads[transfer_ranks->ranks[i]] += change) <= planner->window_bytes;
    }
    return fits;
}

static int keep_own(struct planner *planner, const struct shard_map_entry *entry,
                    const struct region *region, uint32_t writer)
{
    struct schedule *out = planner->out;
    if (writer == out->rank && planner->found.count > 0)
        TRY(VEC_PUSH(&out->owned_chunks, (struct owned_chunk){entry, *region, out->fragments.count,
                                                              planner->found.count}));
    VEC_EACH (fragment, &planner->found)
        if (writer == out->rank || fragment->shard->transfers_own)
            TRY(VEC_PUSH(&out->fragments, *fragment));
    return CKPT_OK;
}

/* Puts a writer's next chunk in the round if it fits. A writer among others leaves half its window
 * for what it has to send them. */
static int take_chunk(bool *taken, struct planner *planner, size_t writer)
{
    struct writer_queue *queue = &planner->queues[writer];
    struct region region = {.start = queue->left.start,
                            .size = min_u64(queue->left.size, CHUNK_BYTES)};
    TRY(find_fragments(planner, queue->entry, &region, planner->writers->items[writer]));
    uint64_t before = queue->received_bytes;
    VEC_EACH (fragment, &planner->found)
        queue->received_bytes += room_of(fragment);
    bool exceeds_half = planner->writers->count > 1 && before > 0 &&
                        queue->received_bytes > planner->window_bytes / 2;
    queue->full = !measure_chunk(planner, 1) || exceeds_half;
    if (queue->full) {
        measure_chunk(planner, -1);
        return CKPT_OK;
    }
    *taken = true;
    TRY(keep_own(planner, queue->entry, &region, planner->writers->items[writer]));
    advance(planner, writer, region.size);
    return CKPT_OK;
}

static int compare_destinations(const struct fragment *a, const struct fragment *b)
{
    return a->writer != b->writer
               ? COMPARE(a->writer, b->writer)
               : COMPARE(a->shard->transfer_ranks->number, b->shard->transfer_ranks->number);
}

static int compare_fragments(const void *a, const void *b)
{
    const struct fragment *x = *(struct fragment *const *)a, *y = *(struct fragment *const *)b;
    int order = compare_destinations(x, y);
    return order != 0 ? order : COMPARE(x, y);
}

static int add_messages(struct schedule *out, const struct fragment *fragment, uint64_t at,
                        uint64_t size)
{
    if (fragment->writer != out->rank)
        return VEC_PUSH(&out->messages, (struct peer_message){fragment->writer, false, at, size});
    const struct rank_set *transfer_ranks = fragment->shard->transfer_ranks;
    for (size_t i = 0; i < transfer_ranks->count; i++)
        if (transfer_ranks->ranks[i] != out->rank)
            TRY(VEC_PUSH(&out->messages,
                         (struct peer_message){transfer_ranks->ranks[i], true, at, size}));
    return CKPT_OK;
}

/* Fragments with the same writer and transfer ranks lie together, and make one message for each
 * transfer rank. */
static int lay_out(struct planner *planner, struct index_range fragments)
{
    planner->order.count = 0;
    for (size_t i = fragments.first; i < fragments.end; i++)
        TRY(VEC_PUSH(&planner->order, &planner->out->fragments.items[i]));
    VEC_SORT(&planner->order, compare_fragments);
    uint64_t start = 0, at = 0;
    for (size_t i = 0; i < planner->order.count; i++) {
        struct fragment *fragment = planner->order.items[i];
        fragment->at = at;
        at += room_of(fragment);
        if (i + 1 < planner->order.count &&
            compare_destinations(fragment, planner->order.items[i + 1]) == 0)
            continue;
        TRY(add_messages(planner->out, fragment, start, at - start));
        start = at;
    }
    return CKPT_OK;
}

/* Writers take one chunk each in turn, so that none finds the transfer ranks' windows filled by the
 * others. */
static int fill_round(struct planner *planner, const struct shard_map_entry *waiting)
{
    memset(planner->loads, 0, planner->world_size * sizeof *planner->loads);
    for (size_t writer = 0; writer < planner->writers->count; writer++) {
        planner->queues[writer].received_bytes = 0;
        planner->queues[writer].full = false;
    }
    size_t turns = 0;
    for (bool taken = true; taken; turns += taken) {
        taken = false;
        for (size_t writer = 0; writer < planner->writers->count; writer++)
            if (planner->queues[writer].entry && !planner->queues[writer].full)
                TRY(take_chunk(&taken, planner, writer));
    }
    if (turns > 0)
        return CKPT_OK;
    return fail(CKPT_ELIMIT,
                "%s: so many different pieces want one chunk that they need a larger window_bytes",
                entry_label(&waiting->entry).text);
}

static int plan_round(struct planner *planner, const struct shard_map_entry *waiting)
{
    struct schedule *out = planner->out;
    struct round added = {
        {out->fragments.count, 0}, {out->owned_chunks.count, 0}, {out->messages.count, 0}};
    TRY(fill_round(planner, waiting));
    added.fragments.end = out->fragments.count;
    added.owned_chunks.end = out->owned_chunks.count;
    TRY(lay_out(planner, added.fragments));
    added.messages.end = out->messages.count;
    out->most_messages = max_u64(out->most_messages, added.messages.end - added.messages.first);
    return added.fragments.end > added.fragments.first ? VEC_PUSH(&out->rounds, added) : CKPT_OK;
}

static int plan_rounds(struct planner *planner)
{
    planner->queues =
        arena_alloc(&planner->scratch, planner->writers->count, sizeof *planner->queues);
    planner->loads = arena_alloc(&planner->scratch, planner->world_size, sizeof *planner->loads);
    if (!planner->queues || !planner->loads)
        return CKPT_ENOMEM;
    for (size_t writer = 0; writer < planner->writers->count; writer++)
        advance(planner, writer, 0);
    for (size_t writer = 0; writer < planner->writers->count; writer++)
        while (planner->queues[writer].entry)
            TRY(plan_round(planner, planner->queues[writer].entry));
    return CKPT_OK;
}

int schedule_plan(struct schedule *out, const struct cursor *declarations, uint32_t world_size,
                  uint32_t rank, enum direction direction, const struct rank_list *writers,
                  uint64_t window_bytes)
{
    out->rank = rank;
    TRY(shard_map_build(&out->shard_map, declarations, world_size, rank, direction));
    struct planner planner = {
        .out = out, .writers = writers, .window_bytes = window_bytes, .world_size = world_size};
    int rc = plan_rounds(&planner);
    VEC_FREE(&planner.order);
    VEC_FREE(&planner.found);
    arena_free(&planner.scratch);
    return rc;
}

void schedule_free(struct schedule *schedule)
{
    shard_map_free(&schedule->shard_map);
    VEC_FREE(&schedule->fragments);
    VEC_FREE(&schedule->owned_chunks);
    VEC_FREE(&schedule->messages);
    VEC_FREE(&schedule->rounds);
    *schedule = (struct schedule){0};
}

void schedule_copy_fragments(const struct schedule *schedule, const struct owned_chunk *owned_chunk,
                             uint8_t *window, uint64_t offset, uint8_t *bytes, size_t size,
                             enum direction direction)
{
    struct walker whole, held;
    walker_init(&whole, &owned_chunk->entry->entry, &owned_chunk->region);
    for (size_t i = 0; i < owned_chunk->count; i++) {
        const struct fragment *fragment = &schedule->fragments.items[owned_chunk->first + i];
        walker_init(&held, &owned_chunk->entry->entry, &fragment->shard->region);
        for (struct overlap overlap = overlap_begin(&whole, offset, size, &held);
             overlap_next(&overlap);) {
            uint8_t *packed = window + fragment->at + (overlap.to_local - fragment->local);
            uint8_t *placed = bytes + (overlap.from_local - offset);
            memcpy(direction == TO_WRITERS ? placed : packed,
                   direction == TO_WRITERS ? packed : placed, overlap.size);
        }
    }
}
