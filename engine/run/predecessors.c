/* Comparing a new checkpoint's outline and contents with those of its run's earlier checkpoints. */
#include "engine/run/predecessors.h"

#include "engine/pipeline/manifest_reader.h"

#include <inttypes.h>
#include <string.h>

/* A checkpoint of the log, as far as is needed to read its manifest. Zero is none. */
struct predecessor {
    struct summary summary; /* without its strings and metrics */
    struct uid save;
    struct object_ref root;
};

struct predecessor_query {
    const char *run;
    struct uid same_step_id;
    struct predecessor latest, fuller, same_step;
};

static struct predecessor predecessor_of(const struct checkpoint_state *checkpoint,
                                         bool is_share_wanted)
{
    if (!checkpoint || !checkpoint_exists(checkpoint) ||
        (summary_is_share(&checkpoint->summary) && !is_share_wanted))
        return (struct predecessor){0};
    return (struct predecessor){checkpoint->summary, checkpoint->references.save, checkpoint->root};
}

static int look_at_predecessors(void *arg, struct state *state)
{
    struct predecessor_query *query = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->run));
    if (!run)
        return CKPT_OK;
    const struct checkpoint_state *whole = run_last(run, true);
    query->latest = predecessor_of(whole ? whole : run_last(run, false), false);
    if (uid_is_set(query->latest.summary.fuller))
        query->fuller = predecessor_of(run_find(run, query->latest.summary.fuller), false);
    if (uid_is_set(query->same_step_id))
        query->same_step = predecessor_of(run_find(run, query->same_step_id), true);
    return CKPT_OK;
}

static void swap_outlines(struct known_outline *a, struct known_outline *b)
{
    struct known_outline kept = *a;
    *a = *b;
    *b = kept;
}

/* A checkpoint without a good root has nothing to lose, so its outline is empty. */
static int read_outline(struct known_outline *out, ckpt_store *store,
                        const struct predecessor *predecessor, const cancel_flag *cancel)
{
    if (uid_equal(out->id, predecessor->summary.id))
        return CKPT_OK;
    outline_free(&out->outline);
    *out = (struct known_outline){.step = predecessor->summary.step};
    if (!uid_is_set(predecessor->summary.id) || store->disk)
        return CKPT_OK;
    struct manifest_reader manifest;
    int rc = manifest_reader_open(&manifest, store->storage, predecessor->save, &predecessor->root,
                                  cancel);
    if (rc == CKPT_OK && (rc = outline_of_root(&out->outline, &manifest.root)) == CKPT_OK)
        out->id = predecessor->summary.id;
    else
        outline_free(&out->outline);
    manifest_reader_close(&manifest);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

int predecessors_read_mirror(struct predecessors *predecessors, ckpt_store *local,
                             ckpt_store *remote, const char *run)
{
    struct predecessor_query here = {.run = run}, there = {.run = run};
    TRY(log_look_from(&local->log, 0, look_at_predecessors, &here, NULL));
    if (uid_is_set(here.latest.save))
        return CKPT_OK;
    TRY(log_look_from(&remote->log, 0, look_at_predecessors, &there, NULL));
    return read_outline(&predecessors->mirrored, remote, &there.latest, NULL);
}

bool predecessors_may_take_over(const struct save_request *request)
{
    return request->purpose == SAVE_FOR_JOB && !request->overwrite && !request->job.has_resumed &&
           !request->job.has_saved;
}

static const struct known_outline *latest_anywhere(const struct predecessors *predecessors)
{
    return uid_is_set(predecessors->latest.id) ? &predecessors->latest : &predecessors->mirrored;
}

static int check_same_model(const struct predecessors *predecessors,
                            const struct save_request *request)
{
    const struct known_outline *latest = latest_anywhere(predecessors);
    const struct name_set *old = &latest->outline.tensors,
                          *own = &predecessors->own.outline.tensors;
    if (!predecessors_may_take_over(request) || names_include(old, own) || names_include(own, old))
        return CKPT_OK;
    return fail(CKPT_EEXISTS,
                "run \"%s\" has other tensors at step %" PRId64 ", so step %" PRId64
                " was not saved: %s",
                request->description.run, latest->step, request->description.summary.step,
                job_advice(&request->job));
}

int predecessors_check_takeover(struct predecessors *predecessors, ckpt_store *store,
                                struct save_request *request, bool is_whole,
                                const cancel_flag *cancel)
{
    struct predecessor_query query = {.run = request->description.run};
    TRY(log_look(&store->log, look_at_predecessors, &query, cancel));
    TRY(read_outline(&predecessors->latest, store, &query.latest, cancel));
    if (is_whole)
        return check_same_model(predecessors, request);
    request->description.summary.claims_at_commit =
        request->job.generation == 0 &&
        !names_include(&predecessors->own.outline.tensors,
                       &latest_anywhere(predecessors)->outline.tensors);
    return CKPT_OK;
}

static int compare_contents(bool *same, struct assembly *assembly,
                            const struct manifest_reader *first, struct arena *arena)
{
    struct description *description = &assembly->root.description;
    const struct description *before = &first->root.description;
    struct checksum digest = {0};
    for (size_t rank = 0; rank < first->root.part_count; rank++)
        TRY(first->parts[rank] ? part_add_digest(&digest, first->parts[rank]) : CKPT_OK);
    *same = checksum_equal(digest, assembly->digest) &&
            uid_equal(description->summary.base, before->summary.base) &&
            (!*description->metadata || !*before->metadata ||
             strcmp(description->metadata, before->metadata) == 0);
    if (*same && !*description->metadata &&
        !(description->metadata = arena_strdup(arena, before->metadata)))
        return CKPT_ENOMEM;
    return CKPT_OK;
}

static int compare_with(bool *same, ckpt_store *store, struct save_request *request,
                        struct assembly *assembly, const struct predecessor *first,
                        const cancel_flag *cancel)
{
    struct manifest_reader manifest;
    int rc =
        manifest_reader_open_whole(&manifest, store->storage, first->save, &first->root, cancel);
    if (rc == CKPT_OK)
        rc = compare_contents(same, assembly, &manifest, request->arena);
    manifest_reader_close(&manifest);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

/* A fallback stays for as long as the run's saves lack any of its parts. If they shrink again, the
 * one before the larger drop is kept, since that is likelier to be the optimizer's state. */
static struct uid find_fuller(const struct predecessors *predecessors,
                              const struct predecessor_query *query, uint64_t bytes)
{
    const struct name_set *own = &predecessors->own.outline.parts;
    bool lacks_older = !names_include(own, &predecessors->fuller.outline.parts);
    if (names_include(own, &predecessors->latest.outline.parts))
        return lacks_older ? predecessors->fuller.id : (struct uid){0};
    bool drops_more =
        2 * query->latest.summary.logical_bytes > query->fuller.summary.logical_bytes + bytes;
    return lacks_older && !drops_more ? predecessors->fuller.id : predecessors->latest.id;
}

static int read_predecessors(struct predecessors *predecessors, ckpt_store *store,
                             struct predecessor_query *query, const cancel_flag *cancel)
{
    TRY(log_look_from(&store->log, 0, look_at_predecessors, query, cancel));
    if (uid_is_set(predecessors->latest.id) &&
        uid_equal(predecessors->latest.id, query->fuller.summary.id))
        swap_outlines(&predecessors->latest, &predecessors->fuller);
    if (uid_is_set(predecessors->own.id) &&
        uid_equal(predecessors->own.id, query->latest.summary.id))
        swap_outlines(&predecessors->own, &predecessors->latest);
    predecessors->own.id = (struct uid){0};
    TRY(read_outline(&predecessors->latest, store, &query->latest, cancel));
    return read_outline(&predecessors->fuller, store, &query->fuller, cancel);
}

int predecessors_list_unknown(struct uid ids[2], const struct predecessors *predecessors,
                              ckpt_store *history, const char *run)
{
    struct predecessor_query query = {.run = run};
    TRY(log_look(&history->log, look_at_predecessors, &query, NULL));
    ids[0] = query.latest.summary.id;
    ids[1] = query.fuller.summary.id;
    for (size_t i = 0; i < 2; i++)
        if (uid_equal(ids[i], (i == 0 ? predecessors->latest : predecessors->fuller).id))
            ids[i] = (struct uid){0};
    return CKPT_OK;
}

int predecessors_learn(struct predecessors *predecessors, size_t index, const struct root *root)
{
    struct known_outline *known = index == 0 ? &predecessors->latest : &predecessors->fuller;
    known->id = (struct uid){0};
    TRY(outline_of_root(&known->outline, root));
    known->id = root->description.summary.id;
    known->step = root->description.summary.step;
    return CKPT_OK;
}

static int judge(struct predecessors *predecessors, const struct predecessor_query *query,
                 const struct save_request *request, struct summary *summary)
{
    TRY(check_same_model(predecessors, request));
    if (summary_is_after(summary, &query->latest.summary))
        summary->fuller = find_fuller(predecessors, query, summary->logical_bytes);
    return CKPT_OK;
}

int predecessors_judge(struct predecessors *predecessors, ckpt_store *history,
                       struct save_request *request, const struct coverage *coverage)
{
    struct summary *summary = &request->description.summary;
    struct predecessor_query query = {.run = request->description.run};
    TRY(read_predecessors(predecessors, history, &query, NULL));
    TRY(coverage_describe(&predecessors->own.outline, &summary->logical_bytes, coverage));
    TRY(judge(predecessors, &query, request, summary));
    predecessors->own.id = summary->id;
    predecessors->own.step = summary->step;
    return CKPT_OK;
}

int predecessors_compare(bool *repeats, ckpt_store *store, struct save_request *request,
                         struct assembly *assembly, const cancel_flag *cancel)
{
    struct predecessor_query query = {.run = request->description.run,
                                      .same_step_id = request->same_step};
    TRY(log_look_from(&store->log, 0, look_at_predecessors, &query, cancel));
    return uid_is_set(query.same_step.save)
               ? compare_with(repeats, store, request, assembly, &query.same_step, cancel)
               : CKPT_OK;
}

int predecessors_place(struct predecessors *predecessors, ckpt_store *store,
                       struct save_request *request, struct assembly *assembly,
                       const cancel_flag *cancel)
{
    struct summary *summary = &assembly->root.description.summary;
    struct predecessor_query query = {.run = request->description.run,
                                      .same_step_id = request->same_step};
    TRY(read_predecessors(predecessors, store, &query, cancel));
    TRY(outline_of_root(&predecessors->own.outline, &assembly->root));
    TRY(judge(predecessors, &query, request, summary));
    bool same = false;
    if (uid_is_set(query.same_step.save))
        TRY(compare_with(&same, store, request, assembly, &query.same_step, cancel));
    if (same) {
        const struct summary *first = &query.same_step.summary;
        summary->id = first->id;
        summary->parent = first->parent;
        summary->fuller = first->fuller;
        summary->revision = first->revision;
        summary->created_ms = first->created_ms;
    }
    request->description = assembly->root.description;
    predecessors->own.id = summary->id;
    predecessors->own.step = summary->step;
    return CKPT_OK;
}

void predecessors_free(struct predecessors *predecessors)
{
    outline_free(&predecessors->latest.outline);
    outline_free(&predecessors->fuller.outline);
    outline_free(&predecessors->own.outline);
    outline_free(&predecessors->mirrored.outline);
}
