/* Applying never refuses a record. Writers check before they append, and after damage to the log a
 * record may refer to something that was lost; then that part of it does nothing. */
#include "engine/state/run_state.h"

#include <string.h>

/* Hands the pack references to the list that cleanup works from. */
static int retire(struct run_state *run, struct pack_references *references, uint64_t number)
{
    references->until = number;
    TRY(VEC_PUSH(&run->retiring, *references));
    references->packs = NULL;
    references->pack_count = 0;
    return CKPT_OK;
}

static void drop_tags(struct run_tags *tags, const char *name, struct uid id)
{
    size_t kept = 0;
    VEC_EACH (tag, tags)
        if (name ? strcmp(tag->name, name) != 0 : !uid_equal(tag->id, id))
            tags->items[kept++] = *tag;
    tags->count = kept;
}

static int delete_tag(struct run_state *run, const char *name, struct uid id, int64_t time_ms)
{
    drop_tags(&run->tags, name, id);
    drop_tags(&run->deleted_tags, name, id);
    name = arena_strdup(&run->arena, name);
    return name ? VEC_PUSH(&run->deleted_tags, (struct run_tag){name, id, time_ms}) : CKPT_ENOMEM;
}

static int set_tags(struct run_state *run, struct label_list names, struct uid id, int64_t time_ms)
{
    for (size_t i = 0; i < names.count; i++) {
        drop_tags(&run->deleted_tags, names.items[i], id);
        struct run_tag *tag = (struct run_tag *)run_find_tag(run, names.items[i]);
        if (tag) {
            tag->at_ms = uid_equal(tag->id, id) ? tag->at_ms : time_ms;
            tag->id = id;
            continue;
        }
        const char *name = arena_strdup(&run->arena, names.items[i]);
        TRY(name ? VEC_RESERVE(&run->tags, 1) : CKPT_ENOMEM);
        size_t at = run_tag_index(run, name);
        memmove(run->tags.items + at + 1, run->tags.items + at,
                (run->tags.count++ - at) * sizeof(struct run_tag));
        run->tags.items[at] = (struct run_tag){name, id, time_ms};
    }
    return CKPT_OK;
}

static int insert(struct checkpoint_state **out, struct run_state *run,
                  const struct summary *summary)
{
    struct checkpoint_state added = {0};
    TRY(summary_copy(&added.summary, summary, &run->arena));
    if (*summary->attachment) {
        TRY(VEC_PUSH(&run->attachments, added));
        *out = &run->attachments.items[run->attachments.count - 1];
        return CKPT_OK;
    }
    TRY(VEC_PUSH(&run->checkpoints, added));
    struct checkpoint_state *checkpoint = &run->checkpoints.items[run->checkpoints.count - 1];
    for (;
         checkpoint > run->checkpoints.items && summary_is_after(&checkpoint[-1].summary, summary);
         checkpoint--)
        checkpoint[0] = checkpoint[-1];
    *checkpoint = added;
    *out = checkpoint;
    return CKPT_OK;
}

static int apply_hold(struct run_state *run, const struct record *record)
{
    struct checkpoint_state added = {.added_at = record->number,
                                     .changed_at = record->number,
                                     .root = record->root,
                                     .references.save = record->save};
    TRY(summary_copy(&added.summary, &record->description.summary, &run->arena));
    TRY(VEC_PUSH(&run->held_saves, added));
    return pack_references_copy(&run->held_saves.items[run->held_saves.count - 1].references,
                                record->packs, record->pack_count);
}

/* Takes a save off the list of those that are held, if it is there, and gives its pack
 * references. */
static struct pack_references take_held(struct run_state *run, struct uid save)
{
    struct checkpoint_state *checkpoint = run_find_held(run, save);
    if (!checkpoint)
        return (struct pack_references){.save = save};
    struct pack_references references = checkpoint->references;
    size_t later = --run->held_saves.count - (size_t)(checkpoint - run->held_saves.items);
    memmove(checkpoint, checkpoint + 1, later * sizeof *checkpoint);
    return references;
}

static int apply_abort(struct run_state *run, struct uid save, uint64_t number)
{
    struct pack_references ended = take_held(run, save);
    int rc = retire(run, &ended, number);
    mem_free(ended.packs);
    return rc;
}

static void forget_erased(struct run_state *run, struct uid lineage)
{
    struct erased_history *erased = run_find_erased(run, lineage);
    if (erased)
        *erased = run->erased.items[--run->erased.count];
}

static int apply_commit(struct run_state *run, const struct record *record)
{
    const struct summary *summary = &record->description.summary;
    mem_free(take_held(run, record->save).packs);
    for (size_t i = 0; i < record->superseded_count; i++)
        TRY(apply_abort(run, record->superseded[i], record->number));
    struct label_list tags =
        *summary->attachment ? (struct label_list){0} : record->description.tags;
    struct checkpoint_state *checkpoint = run_find(run, summary->id);
    if (checkpoint && !record->replaces)
        return CKPT_OK; /* an id must name one checkpoint, or a removal could strike another */
    if (!checkpoint) {
        TRY(insert(&checkpoint, run, summary));
        checkpoint->added_at = record->number;
        TRY(set_tags(run, tags, summary->id, record->time_ms));
    } else if (checkpoint_exists(checkpoint)) {
        TRY(retire(run, &checkpoint->references, record->number));
    }
    if (record->merges) {
        checkpoint->summary.best_only &= summary->best_only;
        TRY(metrics_merge(&checkpoint->summary.metrics, summary->metrics, &run->arena));
        TRY(set_tags(run, tags, summary->id, record->time_ms));
    }
    checkpoint->state = CKPT_STATE_LIVE;
    checkpoint->awaits_mirror |= record->awaits_mirror;
    checkpoint->is_discarded = false;
    checkpoint->removed_ms = 0;
    checkpoint->summary.has_metadata_object = summary->has_metadata_object;
    checkpoint->metadata_at =
        summary->has_metadata_object || *record->description.metadata ? record->number : 0;
    forget_erased(run, summary->lineage);
    checkpoint->changed_at = record->number;
    checkpoint->root = record->root;
    checkpoint->references =
        (struct pack_references){.save = record->save, .since = record->number};
    run->generation = max_u64(run->generation, summary->generation);
    return pack_references_copy(&checkpoint->references, record->packs, record->pack_count);
}

static int apply_to_checkpoint(struct run_state *run, struct checkpoint_state *checkpoint,
                               const struct record *record)
{
    checkpoint->changed_at = record->number;
    if (record->kind == RECORD_UPDATE) {
        for (size_t i = 0; i < record->untags.count; i++)
            TRY(delete_tag(run, record->untags.items[i], checkpoint->summary.id, record->time_ms));
        checkpoint->summary.best_only &= !record->promotes;
        TRY(metrics_merge(&checkpoint->summary.metrics, record->metrics, &run->arena));
        return set_tags(run, record->tags, checkpoint->summary.id, record->time_ms);
    }
    checkpoint->is_discarded |= record->discards;
    if (!checkpoint_exists(checkpoint))
        return CKPT_OK;
    if (record->kind == RECORD_MIRROR) {
        checkpoint->has_diverged = true;
        return CKPT_OK;
    }
    if (record->kind == RECORD_RELEASE) {
        checkpoint->awaits_mirror = false;
        return CKPT_OK;
    }
    if (record->kind == RECORD_DAMAGE || record->kind == RECORD_CLEAR) {
        checkpoint->state = record->kind == RECORD_DAMAGE ? CKPT_STATE_DAMAGED : CKPT_STATE_LIVE;
        return CKPT_OK;
    }
    checkpoint->state = CKPT_STATE_REMOVED;
    checkpoint->removed_ms = record->time_ms;
    mem_free(checkpoint->metadata);
    checkpoint->metadata = NULL;
    drop_tags(&run->tags, NULL, checkpoint->summary.id);

    return retire(run, &checkpoint->references, record->number);
}

static int apply_policies(struct run_state *run, const struct record *record)
{
    if (record->sets_policy) {
        run->has_policy = true;
        run->policy_source = record->policy_source;
        run->policy_at = record->number;
        run->policy_ms = record->time_ms;
        TRY(policy_copy(&run->policy, record->policy.rules, record->policy.count, &run->arena));
    }
    if (!record->notes_job_policy)
        return CKPT_OK;
    run->job_policy_state = JOB_POLICY_KNOWN;
    return policy_copy(&run->job_policy, record->job_policy.rules, record->job_policy.count,
                       &run->arena);
}

static int apply_begin(struct run_state *run, const struct record *record)
{
    run->generation = max_u64(run->generation, record->generation);
    if (uid_is_set(record->claim) && run_granted_generation(run, record->claim) == 0)
        TRY(VEC_PUSH(&run->claims, (struct granted_claim){record->claim, record->generation}));
    for (size_t i = 0; i < record->id_count; i++)
        TRY(retire(run, &(struct pack_references){.save = record->ids[i]}, record->number));
    return CKPT_OK;
}

/* A share is held until its job has heard from the other nodes, and may be scored meanwhile. */
static int apply_to_id(struct run_state *run, struct uid id, const struct record *record)
{
    struct checkpoint_state *checkpoint = run_find(run, id);
    if (checkpoint)
        return apply_to_checkpoint(run, checkpoint, record);
    checkpoint = record->kind == RECORD_UPDATE ? run_find_stored(run, id) : NULL;
    if (!checkpoint)
        return CKPT_OK;
    checkpoint->changed_at = record->number;
    return metrics_merge(&checkpoint->summary.metrics, record->metrics, &run->arena);
}

static int retire_all(struct run_state *run, struct checkpoint_state *items, size_t *count,
                      uint64_t number)
{
    for (; *count > 0; --*count) {
        struct checkpoint_state *checkpoint = &items[*count - 1];
        TRY(checkpoint_exists(checkpoint) ? retire(run, &checkpoint->references, number) : CKPT_OK);
        mem_free(checkpoint->references.packs);
        mem_free(checkpoint->metadata);
    }
    return CKPT_OK;
}

/* The new generation fences the run's jobs. Retiring the nonce has cleanup come by for the metadata
 * of a run that has no checkpoint left. */
static int apply_erase(struct run_state *run, const struct record *record)
{
    for (size_t i = 0; i < record->superseded_count; i++)
        TRY(apply_abort(run, record->superseded[i], record->number));
    TRY(apply_abort(run, record->nonce, record->number));
    TRY(retire_all(run, run->checkpoints.items, &run->checkpoints.count, record->number));
    TRY(retire_all(run, run->attachments.items, &run->attachments.count, record->number));
    run->tags.count = run->deleted_tags.count = 0;
    run->has_policy = false;
    run->policy = run->job_policy = (struct policy){0};
    run->policy_source = POLICY_UNSAID;
    run->job_policy_state = JOB_POLICY_NONE;
    run->mirror = NULL;
    run->erased_at = record->number;
    run->erased_generation = ++run->generation;
    for (size_t i = 0; i < record->lineage_count; i++) {
        forget_erased(run, record->lineages[i]);
        TRY(VEC_PUSH(&run->erased, (struct erased_history){record->lineages[i], run->generation,
                                                           record->discards}));
    }
    return CKPT_OK;
}

int run_apply(struct run_state *run, const struct record *record)
{
    if (record->kind == RECORD_ERASE)
        return apply_erase(run, record);
    TRY(apply_policies(run, record));
    if (record->kind == RECORD_ABORT)
        return apply_abort(run, record->save, record->number);
    if (record->kind == RECORD_HOLD)
        return apply_hold(run, record);
    if (record->kind == RECORD_BEGIN)
        return apply_begin(run, record);
    if (record->kind == RECORD_COMMIT)
        TRY(apply_commit(run, record));
    if (record->mirror && *record->mirror &&
        !(run->mirror = arena_strdup(&run->arena, record->mirror)))
        return CKPT_ENOMEM;
    for (size_t i = 0; i < record->id_count; i++)
        TRY(apply_to_id(run, record->ids[i], record));
    return CKPT_OK;
}

int run_forget_swept(struct run_state *run, uint64_t swept)
{
    TRY(VEC_RESERVE(&run->swept, run->retiring.count));
    size_t kept = 0;
    VEC_EACH (references, &run->retiring) {
        if (references->until > swept) {
            run->retiring.items[kept++] = *references;
        } else {
            run->swept.items[run->swept.count++] = references->save;
            mem_free(references->packs);
        }
    }
    run->retiring.count = kept;
    return CKPT_OK;
}
