/* Planning a gather, checking that replicas are equal, and moving the data into the writers'
 * stages. */
#include "engine/gather/gather.h"

#include "base/pool.h"
#include "engine/gather/setup.h"

static const struct schedule *schedule_of(const struct gather *gather, enum piece_class piece_class)
{
    return piece_class == PIECE_CLASS_TENSORS ? &gather->state->tensor_schedule : &gather->rest;
}

/* `layout` gets the digest of the tensors among them. */
static int take_pieces(struct checksum *layout, struct gather *gather, struct plan *plan)
{
    TRY(plan_name_sources(plan));
    *layout = class_digest(plan, PIECE_CLASS_TENSORS);
    VEC_EACH (source, &plan->sources)
        TRY(VEC_PUSH(&gather->pieces[class_of(source)], &source->view));
    gather->offered = plan->sources.items;
    gather->offered_count = plan->sources.count;
    plan->sources = (__typeof__(plan->sources)){0};
    return CKPT_OK;
}

/* Treats `status` as gather_plan_schedule does. */
static int plan_schedule(struct schedule *out, const struct gather *gather,
                         enum piece_class piece_class, int *status)
{
    struct buffer declarations = {0};
    for (size_t i = 0; i < gather->offered_count; i++) {
        const struct source *source = &gather->offered[i];
        if (class_of(source) == piece_class)
            shard_map_declare(&declarations, &source->entry, &source->region, source->flags,
                              source->tie);
    }
    if (*status == CKPT_OK)
        *status = buffer_status(&declarations);
    int rc = gather_plan_schedule(out, gather->state, gather->group, &gather->state->writer_set,
                                  &declarations, TO_WRITERS, status);
    buffer_free(&declarations);
    return rc;
}

struct fingerprint_list {
    VEC_MEMBERS(struct fingerprint);
};

static int list_replicas(struct fingerprint_list *fingerprints, const struct schedule *schedule,
                         const struct view_list *pieces)
{
    VEC_EACH (entry, &schedule->shard_map.entries)
        for (size_t i = 0; i < entry->shard_count; i++) {
            const struct shard *shard = &entry->shards[i];
            if (shard->compared && shard->own != NOT_OURS)
                TRY(VEC_PUSH(fingerprints, (struct fingerprint){.view = pieces->items[shard->own],
                                                                .size = shard->region.size}));
        }
    return CKPT_OK;
}

/* Only one copy of a replica travels, so each holder takes the checksum of its own. */
static int checksum_replicas(struct buffer *sums, struct gather *gather)
{
    struct fingerprint_list fingerprints = {0};
    int rc = CKPT_OK;
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES && rc == CKPT_OK;
         piece_class++)
        rc = list_replicas(&fingerprints, schedule_of(gather, piece_class),
                           &gather->pieces[piece_class]);
    if (rc == CKPT_OK)
        rc = window_fingerprint(&gather->state->window, fingerprints.items, fingerprints.count);
    VEC_EACH (fingerprint, &fingerprints)
        buffer_put(sums, &fingerprint->sum, sizeof fingerprint->sum);
    VEC_FREE(&fingerprints);
    return rc == CKPT_OK ? buffer_status(sums) : rc;
}

/* `sums` has each rank's, in the order of the shard maps. */
static int compare_replicas(const struct schedule *schedule, struct cursor *sums)
{
    VEC_EACH (entry, &schedule->shard_map.entries)
        for (size_t i = 0; i < entry->shard_count; i++) {
            const struct rank_set *holders = entry->shards[i].holders;
            struct checksum first, other;
            for (size_t j = 0; j < holders->count && entry->shards[i].compared; j++) {
                cursor_get(&sums[holders->ranks[j]], j == 0 ? &first : &other, sizeof first);
                if (j > 0 && !checksum_equal(first, other))
                    return entry_fail_differing(entry->entry.name, holders->ranks[0],
                                                holders->ranks[j]);
            }
        }
    return CKPT_OK;
}

static int check_replicas(struct gather *gather, int status)
{
    struct buffer own = {0};
    struct rank_bytes rank_bytes;
    status = status == CKPT_OK ? checksum_replicas(&own, gather) : status;
    status = group_collect(&rank_bytes, gather->group, status, (ckpt_bytes){own.data, own.size});
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES && status == CKPT_OK;
         piece_class++)
        status = compare_replicas(schedule_of(gather, piece_class), rank_bytes.by_rank);
    rank_bytes_free(&rank_bytes);
    buffer_free(&own);
    return status;
}

int gather_plan(struct gather *gather, struct gather_state *gather_state, struct group *group,
                struct plan *plan, int64_t step, int status)
{
    gather->state = gather_state;
    gather->group = group;
    struct checksum layout = {0};
    if (status == CKPT_OK)
        status = take_pieces(&layout, gather, plan);
    uint32_t changed = !checksum_equal(layout, gather_state->tensor_layout);
    TRY(group_compare(group, status, step, &changed));
    gather_state->tensor_layout = (struct checksum){0};
    if (changed) {
        schedule_free(&gather_state->tensor_schedule);
        TRY(plan_schedule(&gather_state->tensor_schedule, gather, PIECE_CLASS_TENSORS, &status));
    }
    TRY(plan_schedule(&gather->rest, gather, PIECE_CLASS_OTHERS, &status));
    size_t most_messages =
        max_u64(gather_state->tensor_schedule.most_messages, gather->rest.most_messages);
    if (status == CKPT_OK)
        status = window_prepare(&gather_state->window, most_messages, &plan->device_context);
    TRY(check_replicas(gather, status));
    gather_state->tensor_layout = layout;
    return CKPT_OK;
}

int gather_assign(const struct gather *gather, struct plan *plan)
{
    const struct rank_list *writers = &gather->state->writer_set.writers;
    size_t writer = rank_list_find(writers, gather->group->comm.rank);
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES && writer < writers->count;
         piece_class++)
        VEC_EACH (entry, &schedule_of(gather, piece_class)->shard_map.entries) {
            struct source added = {.entry = entry->entry,
                                   .region = schedule_share(entry, writer, writers->count),
                                   .flags = entry->flags & CKPT_PIECE_FROZEN,
                                   .holders.count = 1};
            if (added.region.size > 0 || (writer == 0 && entry->entry.size == 0))
                TRY(VEC_PUSH(&plan->sources, added));
        }
    return CKPT_OK;
}

/* A writer's owned chunks, over both schedules, are its plan's chunks in the same order. */
struct unload_context {
    struct stage *stage;
    const struct schedule *schedule;
    uint8_t *window;
    size_t first_chunk;        /* of this schedule */
    struct index_range chunks; /* of this round */
    size_t first_batch;
};

static int unload_batch(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct unload_context *context = arg;
    index += context->first_batch;
    if (!stage_await_room(context->stage, index))
        return CKPT_OK;
    const struct batch *batch = &context->stage->plan->batches.items[index];
    for (size_t i = batch->first; i < batch->first + batch->count; i++) {
        struct planned_chunk *planned = &context->stage->plan->chunks.items[i];
        if (i == context->chunks.end)
            return CKPT_OK; /* the next round brings the rest */
        if (i >= context->chunks.first)
            schedule_copy_fragments(
                context->schedule, &context->schedule->owned_chunks.items[i - context->first_chunk],
                context->window, 0, stage_place(context->stage, index, planned),
                planned->chunk->raw_size, TO_WRITERS);
    }
    stage_fill(context->stage, index);
    return CKPT_OK;
}

static void unload(struct unload_context *context, const struct round *round)
{
    const struct plan *plan = context->stage->plan;
    const struct batch *batches = plan->batches.items;
    context->chunks = (struct index_range){context->first_chunk + round->owned_chunks.first,
                                           context->first_chunk + round->owned_chunks.end};
    while (batches[context->first_batch].first + batches[context->first_batch].count <=
           context->chunks.first)
        context->first_batch++;
    size_t end = context->first_batch;
    while (end < plan->batches.count && batches[end].first < context->chunks.end)
        end++;
    parallel_for(end - context->first_batch, context->stage->workspace->threads, unload_batch,
                 context);
}

int gather_move(const struct gather *gather, struct stage *stage, int status)
{
    struct unload_context context = {.stage = stage, .window = gather->state->window.host.data};
    struct failure own = {0};
    failure_keep(&own, status);
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++) {
        context.schedule = schedule_of(gather, piece_class);
        VEC_EACH (round, &context.schedule->rounds) {
            TRY(window_move(&gather->state->window, context.schedule, round,
                            &gather->pieces[piece_class], TO_WRITERS, &own));
            if (own.status == CKPT_OK && round->owned_chunks.end > round->owned_chunks.first)
                unload(&context, round);
        }
        context.first_chunk += context.schedule->owned_chunks.count;
    }
    return group_agree(gather->group, failure_raise(&own));
}

void gather_free(struct gather *gather)
{
    mem_free(gather->offered);
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++)
        VEC_FREE(&gather->pieces[piece_class]);
    schedule_free(&gather->rest);
}
