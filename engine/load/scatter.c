/* Scatters: the hubs read whole-tensor chunks, and send each rank its parts of them. */
#include "engine/gather/setup.h"
#include "engine/load/internal.h"

struct scatter {
    ckpt_checkpoint *checkpoint;
    ckpt_run *run;
    ckpt_load *asked; /* checks and holds the caller's pieces */
    struct view_list pieces;
    struct schedule path;
};

/* Where a hub's load leaves one chunk. */
struct chunk_splitter {
    const struct scatter *job;
    const struct owned_chunk *place;
};

static int split_into_fragments(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct chunk_splitter *to = arg;
    schedule_shuffle(&to->job->path, to->place, to->job->run->gather.gate.host.data, offset, bytes,
                     size, FROM_WRITERS);
    return CKPT_OK;
}

/* A chunk that is one parcel is loaded straight into the window. */
static int want_owned_chunk(ckpt_load *load, const struct scatter *job,
                            const struct owned_chunk *place)
{
    const ckpt_entry *entry = &place->of->entry;
    const struct fragment *first = &job->path.parcels.items[place->first];
    struct target added = {
        root_find(&job->checkpoint->stored.top, entry->kind, entry->name, entry->rank),
        place->area,
        {.data = job->run->gather.gate.host.data + first->at}};
    if (!added.stored || !entry_same_type(&added.stored->entry, entry))
        return fail(CKPT_EINVAL, "the ranks are loading different checkpoints");
    if (place->count > 1 || first->size < place->area.size) {
        added.memory = (struct view){.stream = split_into_fragments, .stream_label = entry->name};
        added.memory.stream_arg = arena_copy(&load->memory, &(struct chunk_splitter){job, place},
                                             sizeof(struct chunk_splitter));
        if (!added.memory.stream_arg)
            return CKPT_ENOMEM;
    }
    return VEC_PUSH(&load->targets, added);
}

static int read_owned_chunks(const struct scatter *job, struct index_range stops)
{
    ckpt_load *load;
    TRY(ckpt_load_begin(&load, job->checkpoint));
    struct meter progress = {0};
    struct failure result = {0};
    for (size_t i = stops.first; i < stops.end && result.status == CKPT_OK; i++)
        failure_keep(&result, want_owned_chunk(load, job, &job->path.stops.items[i]));
    if (result.status == CKPT_OK)
        failure_keep(&result, load_fill(load, &progress));
    ckpt_load_discard(load);
    return failure_raise(&result);
}

static int make_declarations(struct buffer *claims, struct scatter *job, const ckpt_piece *pieces,
                             size_t count)
{
    TRY(ckpt_load_begin(&job->asked, job->checkpoint));
    TRY(ckpt_load_add(job->asked, pieces, count));
    VEC_EACH (to, &job->asked->targets) {
        /* Its place among the entries spreads small tensors over the hubs. */
        uint64_t place = (uint64_t)(to->stored - job->checkpoint->stored.top.entries);
        shard_map_declare(claims, &to->stored->entry, &to->area, 0, place);
        TRY(VEC_PUSH(&job->pieces, &to->memory));
    }
    return buffer_status(claims);
}

static int plan_scatter(struct scatter *job, const ckpt_piece *pieces, size_t count)
{
    ckpt_run *run = job->run;
    struct buffer claims = {0};
    int status = make_declarations(&claims, job, pieces, count);
    int rc = gather_plan_schedule(&job->path, &run->gather, &run->ranks, &job->checkpoint->readers,
                                  &claims, FROM_WRITERS, &status);
    buffer_free(&claims);
    TRY(rc);
    if (status == CKPT_OK)
        status = window_prepare(&run->gather.gate, job->path.most_legs, &job->asked->origin);
    return group_agree(&run->ranks, status);
}

static int move(struct scatter *job)
{
    struct failure own = {0};
    VEC_EACH (turn, &job->path.laps) {
        if (own.status == CKPT_OK && turn->stops.end > turn->stops.first)
            failure_keep(&own, read_owned_chunks(job, turn->stops));
        TRY(window_move(&job->run->gather.gate, &job->path, turn, &job->pieces, FROM_WRITERS,
                        &own));
    }
    return group_agree(&job->run->ranks, failure_raise(&own));
}

int ckpt_checkpoint_scatter(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count)
{
    TRY(checkpoint_check(checkpoint));
    struct scatter job = {.checkpoint = checkpoint, .run = checkpoint->run};
    if (!job.run || !run_gathers(job.run))
        return fail(CKPT_EINVAL,
                    "a scatter needs a checkpoint that was opened by a run that gathers");
    TRY(run_check(job.run));
    struct failure result = {0};
    if (failure_keep(&result, plan_scatter(&job, pieces, count)) == CKPT_OK)
        failure_keep(&result, move(&job));
    schedule_free(&job.path);
    VEC_FREE(&job.pieces);
    ckpt_load_discard(job.asked);
    return failure_raise(&result);
}
