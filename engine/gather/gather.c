#include "engine/gather/gather.h"

#include "base/pool.h"
#include "engine/gather/setup.h"

static const struct schedule *schedule_of(const struct gather *haul, enum piece_class kind)
{
    return kind == OF_TENSORS ? &haul->state->tensor_route : &haul->rest;
}

/* `layout` gets the digest of the tensors among them. */
static int take_pieces(struct checksum *layout, struct gather *haul, struct plan *work)
{
    TRY(plan_name_sources(work));
    *layout = class_digest(work, OF_TENSORS);
    VEC_EACH (each, &work->sources)
        TRY(VEC_PUSH(&haul->pieces[class_of(each)], &each->memory));
    haul->offered = work->sources.items;
    haul->offered_count = work->sources.count;
    work->sources = (__typeof__(work->sources)){0};
    return CKPT_OK;
}

/* Treats `status` as gather_plan_schedule does. */
static int plan_schedule(struct schedule *out, const struct gather *haul, enum piece_class kind,
                         int *status)
{
    struct buffer claims = {0};
    for (size_t i = 0; i < haul->offered_count; i++) {
        const struct source *each = &haul->offered[i];
        if (class_of(each) == kind)
            shard_map_declare(&claims, &each->entry, &each->area, each->flags, each->tie);
    }
    if (*status == CKPT_OK)
        *status = buffer_status(&claims);
    int rc = gather_plan_schedule(out, haul->state, haul->ranks, &haul->state->staff, &claims,
                                  TO_WRITERS, status);
    buffer_free(&claims);
    return rc;
}

struct fingerprint_list {
    VEC_MEMBERS(struct fingerprint);
};

static int list_replicas(struct fingerprint_list *prints, const struct schedule *path,
                         const struct view_list *pieces)
{
    VEC_EACH (each, &path->all.entries)
        for (size_t i = 0; i < each->stake_count; i++) {
            const struct shard *held = &each->stakes[i];
            if (held->compared && held->own != NOT_OURS)
                TRY(VEC_PUSH(prints, (struct fingerprint){.memory = pieces->items[held->own],
                                                          .size = held->area.size}));
        }
    return CKPT_OK;
}

/* Only one copy of a replica travels, so each holder vouches for its own. */
static int checksum_replicas(struct buffer *sums, struct gather *haul)
{
    struct fingerprint_list prints = {0};
    int rc = CKPT_OK;
    for (enum piece_class kind = 0; kind < PIECE_CLASSES && rc == CKPT_OK; kind++)
        rc = list_replicas(&prints, schedule_of(haul, kind), &haul->pieces[kind]);
    if (rc == CKPT_OK)
        rc = window_fingerprint(&haul->state->gate, prints.items, prints.count);
    VEC_EACH (each, &prints)
        buffer_put(sums, &each->sum, sizeof each->sum);
    VEC_FREE(&prints);
    return rc == CKPT_OK ? buffer_status(sums) : rc;
}

/* `sums` has each rank's, in the order of the rosters. */
static int compare_replicas(const struct schedule *path, struct cursor *sums)
{
    VEC_EACH (each, &path->all.entries)
        for (size_t i = 0; i < each->stake_count; i++) {
            const struct rank_set *holders = each->stakes[i].holders;
            struct checksum first, other;
            for (size_t j = 0; j < holders->count && each->stakes[i].compared; j++) {
                cursor_get(&sums[holders->ranks[j]], j == 0 ? &first : &other, sizeof first);
                if (j > 0 && !checksum_equal(first, other))
                    return entry_fail_differing(each->entry.name, holders->ranks[0],
                                                holders->ranks[j]);
            }
        }
    return CKPT_OK;
}

static int check_replicas(struct gather *haul, int status)
{
    struct buffer own = {0};
    struct rank_bytes all;
    status = status == CKPT_OK ? checksum_replicas(&own, haul) : status;
    status = group_collect(&all, haul->ranks, status, (ckpt_bytes){own.data, own.size});
    for (enum piece_class kind = 0; kind < PIECE_CLASSES && status == CKPT_OK; kind++)
        status = compare_replicas(schedule_of(haul, kind), all.by_rank);
    rank_bytes_free(&all);
    buffer_free(&own);
    return status;
}

int gather_plan(struct gather *haul, struct gather_state *gathers, struct group *ranks,
                struct plan *work, int64_t step, int status)
{
    haul->state = gathers;
    haul->ranks = ranks;
    struct checksum layout = {0};
    if (status == CKPT_OK)
        status = take_pieces(&layout, haul, work);
    uint32_t changed = !checksum_equal(layout, gathers->tensor_layout);
    TRY(group_compare(ranks, status, step, &changed));
    gathers->tensor_layout = (struct checksum){0};
    if (changed) {
        schedule_free(&gathers->tensor_route);
        TRY(plan_schedule(&gathers->tensor_route, haul, OF_TENSORS, &status));
    }
    TRY(plan_schedule(&haul->rest, haul, OF_THE_REST, &status));
    size_t most_legs = max_u64(gathers->tensor_route.most_legs, haul->rest.most_legs);
    if (status == CKPT_OK)
        status = window_prepare(&gathers->gate, most_legs, &work->origin);
    TRY(check_replicas(haul, status));
    gathers->tensor_layout = layout;
    return CKPT_OK;
}

int gather_assign(const struct gather *haul, struct plan *work)
{
    const struct rank_list *hubs = &haul->state->staff.hubs;
    size_t hub = rank_list_find(hubs, haul->ranks->comm.rank);
    for (enum piece_class kind = 0; kind < PIECE_CLASSES && hub < hubs->count; kind++)
        VEC_EACH (each, &schedule_of(haul, kind)->all.entries) {
            struct source added = {.entry = each->entry,
                                   .area = schedule_share(each, hub, hubs->count),
                                   .flags = each->flags & CKPT_PIECE_FROZEN,
                                   .holders.count = 1};
            if (added.area.size > 0 || (hub == 0 && each->entry.size == 0))
                TRY(VEC_PUSH(&work->sources, added));
        }
    return CKPT_OK;
}

/* A hub's stops, over both routes, are its plan's cuts. */
struct unload_context {
    struct stage *ring;
    const struct schedule *path;
    uint8_t *window;
    size_t first_cut;        /* of this route */
    struct index_range cuts; /* of this lap */
    size_t first_batch;
};

static int unload_batch(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct unload_context *job = arg;
    index += job->first_batch;
    if (!stage_await_room(job->ring, index))
        return CKPT_OK;
    const struct batch *load = &job->ring->work->batches.items[index];
    for (size_t i = load->first; i < load->first + load->count; i++) {
        struct planned_chunk *each = &job->ring->work->cuts.items[i];
        if (i == job->cuts.end)
            return CKPT_OK; /* the next lap brings the rest */
        if (i >= job->cuts.first)
            schedule_shuffle(job->path, &job->path->stops.items[i - job->first_cut], job->window, 0,
                             stage_place(job->ring, index, each), each->row->raw_size, TO_WRITERS);
    }
    stage_fill(job->ring, index);
    return CKPT_OK;
}

static void unload(struct unload_context *job, const struct round *turn)
{
    const struct plan *work = job->ring->work;
    const struct batch *batches = work->batches.items;
    job->cuts =
        (struct index_range){job->first_cut + turn->stops.first, job->first_cut + turn->stops.end};
    while (batches[job->first_batch].first + batches[job->first_batch].count <= job->cuts.first)
        job->first_batch++;
    size_t end = job->first_batch;
    while (end < work->batches.count && batches[end].first < job->cuts.end)
        end++;
    parallel_for(end - job->first_batch, job->ring->space->threads, unload_batch, job);
}

int gather_move(const struct gather *haul, struct stage *ring, int status)
{
    struct unload_context job = {.ring = ring, .window = haul->state->gate.host.data};
    struct failure own = {0};
    failure_keep(&own, status);
    for (enum piece_class kind = 0; kind < PIECE_CLASSES; kind++) {
        job.path = schedule_of(haul, kind);
        VEC_EACH (turn, &job.path->laps) {
            TRY(window_move(&haul->state->gate, job.path, turn, &haul->pieces[kind], TO_WRITERS,
                            &own));
            if (own.status == CKPT_OK && turn->stops.end > turn->stops.first)
                unload(&job, turn);
        }
        job.first_cut += job.path->stops.count;
    }
    return group_agree(haul->ranks, failure_raise(&own));
}

void gather_free(struct gather *haul)
{
    mem_free(haul->offered);
    for (enum piece_class kind = 0; kind < PIECE_CLASSES; kind++)
        VEC_FREE(&haul->pieces[kind]);
    schedule_free(&haul->rest);
}
