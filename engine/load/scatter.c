/* A scatter, the inverse of a gather: the writers read whole-tensor chunks, and send each rank its
 * parts of them. In a run that does not gather, the same call loads by a relay where that helps. */
#include "engine/gather/setup.h"
#include "engine/load/relayed.h"

struct scatter {
    ckpt_checkpoint *checkpoint;
    ckpt_run *run;
    ckpt_load *load; /* checks and holds the caller's pieces */
    struct view_list pieces;
    struct schedule schedule;
};

/* Where a writer's load leaves one chunk. */
struct chunk_splitter {
    const struct scatter *scatter;
    const struct owned_chunk *owned_chunk;
};

static int split_into_fragments(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct chunk_splitter *splitter = arg;
    schedule_copy_fragments(&splitter->scatter->schedule, splitter->owned_chunk,
                            splitter->scatter->run->gather.window.host.data, offset, bytes, size,
                            FROM_WRITERS);
    return CKPT_OK;
}

/* A chunk that is one fragment is loaded straight into the window. */
static int want_owned_chunk(ckpt_load *load, const struct scatter *scatter,
                            const struct owned_chunk *owned_chunk)
{
    const ckpt_entry *entry = &owned_chunk->entry->entry;
    const struct fragment *first = &scatter->schedule.fragments.items[owned_chunk->first];
    struct target added = {
        root_find(&scatter->checkpoint->manifest.root, entry->kind, entry->name, entry->rank),
        owned_chunk->region,
        {.data = scatter->run->gather.window.host.data + first->at}};
    if (!added.stored || !entry_same_type(&added.stored->entry, entry))
        return fail(CKPT_EINVAL, "the ranks are loading different checkpoints");
    if (owned_chunk->count > 1 || first->size < owned_chunk->region.size) {
        added.view = (struct view){.stream = split_into_fragments, .stream_label = entry->name};
        added.view.stream_arg =
            arena_copy(&load->arena, &(struct chunk_splitter){scatter, owned_chunk},
                       sizeof(struct chunk_splitter));
        if (!added.view.stream_arg)
            return CKPT_ENOMEM;
    }
    return VEC_PUSH(&load->targets, added);
}

static int read_owned_chunks(const struct scatter *scatter, struct index_range owned_chunks)
{
    ckpt_load *load;
    TRY(ckpt_load_begin(&load, scatter->checkpoint));
    struct meter meter = {0};
    struct failure result = {0};
    for (size_t i = owned_chunks.first; i < owned_chunks.end && result.status == CKPT_OK; i++)
        failure_keep(&result,
                     want_owned_chunk(load, scatter, &scatter->schedule.owned_chunks.items[i]));
    if (result.status == CKPT_OK)
        failure_keep(&result, load_fill(load, &meter));
    ckpt_load_discard(load);
    return failure_raise(&result);
}

static int make_declarations(struct buffer *declarations, struct scatter *scatter,
                             const ckpt_piece *pieces, size_t count)
{
    TRY(ckpt_load_begin(&scatter->load, scatter->checkpoint));
    TRY(ckpt_load_add(scatter->load, pieces, count));
    VEC_EACH (target, &scatter->load->targets) {
        /* Its place among the entries spreads small tensors over the writers. */
        uint64_t place = (uint64_t)(target->stored - scatter->checkpoint->manifest.root.entries);
        shard_map_declare(declarations, &target->stored->entry, &target->region, 0, place);
        TRY(VEC_PUSH(&scatter->pieces, &target->view));
    }
    return buffer_status(declarations);
}

static int plan_scatter(struct scatter *scatter, const ckpt_piece *pieces, size_t count)
{
    ckpt_run *run = scatter->run;
    struct buffer declarations = {0};
    int status = make_declarations(&declarations, scatter, pieces, count);
    int rc =
        gather_plan_schedule(&scatter->schedule, &run->gather, &run->group,
                             &scatter->checkpoint->readers, &declarations, FROM_WRITERS, &status);
    buffer_free(&declarations);
    TRY(rc);
    if (status == CKPT_OK)
        status = window_prepare(&run->gather.window, scatter->schedule.most_messages,
                                &scatter->load->device_context);
    return group_agree(&run->group, status);
}

static int move(struct scatter *scatter)
{
    struct failure own = {0};
    VEC_EACH (round, &scatter->schedule.rounds) {
        if (own.status == CKPT_OK && round->owned_chunks.end > round->owned_chunks.first)
            failure_keep(&own, read_owned_chunks(scatter, round->owned_chunks));
        TRY(window_move(&scatter->run->gather.window, &scatter->schedule, round, &scatter->pieces,
                        FROM_WRITERS, &own));
    }
    return group_agree(&scatter->run->group, failure_raise(&own));
}

int ckpt_checkpoint_scatter(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count)
{
    TRY(checkpoint_check(checkpoint));
    struct scatter scatter = {.checkpoint = checkpoint, .run = checkpoint->run};
    if (!scatter.run)
        return fail(CKPT_EINVAL, "a scatter needs a checkpoint that was opened by a run");
    TRY(run_check(scatter.run));
    if (checkpoint_is_relayed(checkpoint))
        return load_relayed(checkpoint, pieces, count);
    if (!run_gathers(scatter.run))
        return group_agree(&scatter.run->group, ckpt_checkpoint_load(checkpoint, pieces, count));
    struct failure result = {0};
    if (failure_keep(&result, plan_scatter(&scatter, pieces, count)) == CKPT_OK)
        failure_keep(&result, move(&scatter));
    schedule_free(&scatter.schedule);
    VEC_FREE(&scatter.pieces);
    ckpt_load_discard(scatter.load);
    return failure_raise(&result);
}
