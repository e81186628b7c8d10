#include "engine/run/predecessors.h"

#include "engine/pipeline/manifest_reader.h"

#include <inttypes.h>
#include <string.h>

/* A checkpoint of the log, as far as is needed to read its manifest. Zero is none. */
struct predecessor {
    struct summary facts; /* without its strings and metrics */
    struct uid save;
    struct object_ref root;
};

struct predecessor_query {
    const char *run;
    struct uid same_step_id;
    struct predecessor latest, fuller, same_step;
};

static struct predecessor predecessor_of(const struct checkpoint_state *saved)
{
    if (!saved || !checkpoint_exists(saved))
        return (struct predecessor){0};
    return (struct predecessor){saved->facts, saved->held.save, saved->root};
}

static int look_at_predecessors(void *arg, struct state *now)
{
    struct predecessor_query *found = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, found->run));
    if (!run)
        return CKPT_OK;
    const struct checkpoint_state *whole = run_last(run, true);
    found->latest = predecessor_of(whole ? whole : run_last(run, false));
    if (uid_is_set(found->latest.facts.fuller))
        found->fuller = predecessor_of(run_find(run, found->latest.facts.fuller));
    if (uid_is_set(found->same_step_id))
        found->same_step = predecessor_of(run_find(run, found->same_step_id));
    return CKPT_OK;
}

static void swap_outlines(struct known_outline *a, struct known_outline *b)
{
    struct known_outline kept = *a;
    *a = *b;
    *b = kept;
}

/* A checkpoint without a good root has nothing to lose, so its outline is empty. */
static int read_outline(struct known_outline *out, ckpt_store *store, const struct predecessor *one,
                        const cancel_flag *cancel)
{
    if (uid_equal(out->id, one->facts.id))
        return CKPT_OK;
    outline_free(&out->shape);
    *out = (struct known_outline){.step = one->facts.step};
    if (!uid_is_set(one->facts.id))
        return CKPT_OK;
    struct manifest_reader stored;
    int rc = manifest_reader_open(&stored, store->io, one->save, &one->root, cancel);
    if (rc == CKPT_OK && (rc = outline_of_root(&out->shape, &stored.top)) == CKPT_OK)
        out->id = one->facts.id;
    else
        outline_free(&out->shape);
    manifest_reader_close(&stored);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

int predecessors_read_mirror(struct predecessors *known, ckpt_store *local, ckpt_store *remote,
                             const char *run)
{
    struct predecessor_query here = {.run = run}, there = {.run = run};
    TRY(log_look_from(&local->log, 0, look_at_predecessors, &here, NULL));
    if (uid_is_set(here.latest.save))
        return CKPT_OK;
    TRY(log_look_from(&remote->log, 0, look_at_predecessors, &there, NULL));
    return read_outline(&known->mirrored, remote, &there.latest, NULL);
}

bool predecessors_may_take_over(const struct save_request *wish)
{
    return wish->purpose == SAVE_FOR_JOB && !wish->overwrite && !wish->job.has_resumed &&
           !wish->job.has_saved;
}

static const struct known_outline *latest_anywhere(const struct predecessors *known)
{
    return uid_is_set(known->latest.id) ? &known->latest : &known->mirrored;
}

static int check_same_model(const struct predecessors *known, const struct save_request *wish)
{
    const struct known_outline *latest = latest_anywhere(known);
    const struct name_set *old = &latest->shape.tensors, *own = &known->own.shape.tensors;
    if (!predecessors_may_take_over(wish) || names_include(old, own) || names_include(own, old))
        return CKPT_OK;
    return fail(CKPT_EEXISTS,
                "run \"%s\" has other tensors at step %" PRId64 ", so step %" PRId64
                " was not saved: %s",
                wish->said.run, latest->step, wish->said.facts.step, job_advice(&wish->job));
}

int predecessors_check_takeover(struct predecessors *known, ckpt_store *store,
                                struct save_request *wish, bool is_whole, const cancel_flag *cancel)
{
    struct predecessor_query found = {.run = wish->said.run};
    TRY(log_look(&store->log, look_at_predecessors, &found, cancel));
    TRY(read_outline(&known->latest, store, &found.latest, cancel));
    if (is_whole)
        return check_same_model(known, wish);
    wish->said.facts.claims =
        wish->job.generation == 0 &&
        !names_include(&known->own.shape.tensors, &latest_anywhere(known)->shape.tensors);
    return CKPT_OK;
}

static int compare_contents(bool *same, struct assembly *whole, const struct manifest_reader *first,
                            struct arena *memory)
{
    struct description *said = &whole->top.said;
    const struct description *before = &first->top.said;
    struct checksum digest = {0};
    for (size_t rank = 0; rank < first->top.part_count; rank++)
        TRY(part_add_digest(&digest, first->parts[rank]));
    *same =
        checksum_equal(digest, whole->digest) && uid_equal(said->facts.base, before->facts.base) &&
        (!*said->metadata || !*before->metadata || strcmp(said->metadata, before->metadata) == 0);
    if (*same && !*said->metadata && !(said->metadata = arena_strdup(memory, before->metadata)))
        return CKPT_ENOMEM;
    return CKPT_OK;
}

static int repeats(bool *same, ckpt_store *store, struct save_request *wish, struct assembly *whole,
                   const struct predecessor *first, const cancel_flag *cancel)
{
    struct manifest_reader stored;
    int rc = manifest_reader_open_whole(&stored, store->io, first->save, &first->root, cancel);
    if (rc == CKPT_OK)
        rc = compare_contents(same, whole, &stored, wish->memory);
    manifest_reader_close(&stored);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

/* A fallback stays for as long as the run's saves lack any of its parts. If they shrink again, the
 * one before the larger drop is kept, since that is likelier to be the optimizer's state. */
static struct uid find_fuller(const struct predecessors *known,
                              const struct predecessor_query *found, uint64_t bytes)
{
    const struct name_set *own = &known->own.shape.parts;
    bool lacks_older = !names_include(own, &known->fuller.shape.parts);
    if (names_include(own, &known->latest.shape.parts))
        return lacks_older ? known->fuller.id : (struct uid){0};
    bool drops_more =
        2 * found->latest.facts.logical_bytes > found->fuller.facts.logical_bytes + bytes;
    return lacks_older && !drops_more ? known->fuller.id : known->latest.id;
}

static int read_predecessors(struct predecessors *known, ckpt_store *store,
                             struct predecessor_query *found, const cancel_flag *cancel)
{
    TRY(log_look_from(&store->log, 0, look_at_predecessors, found, cancel));
    if (uid_is_set(known->latest.id) && uid_equal(known->latest.id, found->fuller.facts.id))
        swap_outlines(&known->latest, &known->fuller);
    if (uid_is_set(known->own.id) && uid_equal(known->own.id, found->latest.facts.id))
        swap_outlines(&known->own, &known->latest);
    known->own.id = (struct uid){0};
    TRY(read_outline(&known->latest, store, &found->latest, cancel));
    return read_outline(&known->fuller, store, &found->fuller, cancel);
}

int predecessors_place(struct predecessors *known, ckpt_store *store, struct save_request *wish,
                       struct assembly *whole, const cancel_flag *cancel)
{
    struct summary *facts = &whole->top.said.facts;
    struct predecessor_query found = {.run = wish->said.run, .same_step_id = wish->same_step};
    TRY(read_predecessors(known, store, &found, cancel));
    TRY(outline_of_root(&known->own.shape, &whole->top));
    TRY(check_same_model(known, wish));
    if (summary_is_after(facts, &found.latest.facts))
        facts->fuller = find_fuller(known, &found, facts->logical_bytes);
    bool same = false;
    if (uid_is_set(found.same_step.save))
        TRY(repeats(&same, store, wish, whole, &found.same_step, cancel));
    if (same) {
        const struct summary *first = &found.same_step.facts;
        facts->id = first->id;
        facts->parent = first->parent;
        facts->fuller = first->fuller;
        facts->revision = first->revision;
        facts->created_ms = first->created_ms;
    }
    wish->said = whole->top.said;
    known->own.id = facts->id;
    known->own.step = facts->step;
    return CKPT_OK;
}

void predecessors_free(struct predecessors *known)
{
    outline_free(&known->latest.shape);
    outline_free(&known->fuller.shape);
    outline_free(&known->own.shape);
    outline_free(&known->mirrored.shape);
}
