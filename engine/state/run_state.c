/* Questions about a run's state, and the records that would bring it up to another's. */
#include "engine/state/run_state.h"

#include <string.h>

const char *checkpoint_state_name(const struct checkpoint_state *checkpoint)
{
    static const char *const names[] = {"live", "damaged", "removed"};
    return names[checkpoint->state];
}

struct checkpoint_state *run_find(const struct run_state *run, struct uid id)
{
    for (size_t i = run->checkpoints.count; i-- > 0;)
        if (uid_equal(run->checkpoints.items[i].summary.id, id))
            return &run->checkpoints.items[i];
    VEC_EACH (attached, &run->attachments)
        if (uid_equal(attached->summary.id, id))
            return attached;
    return NULL;
}

struct checkpoint_state *run_find_attachment(const struct run_state *run, struct uid owner,
                                             const char *name)
{
    VEC_EACH (attached, &run->attachments)
        if (checkpoint_exists(attached) && uid_equal(attached->summary.parent, owner) &&
            strcmp(attached->summary.attachment, name) == 0)
            return attached;
    return NULL;
}

struct checkpoint_state *run_find_held(const struct run_state *run, struct uid save)
{
    VEC_EACH (checkpoint, &run->held_saves)
        if (uid_equal(checkpoint->references.save, save))
            return checkpoint;
    return NULL;
}

struct checkpoint_state *run_find_stored(const struct run_state *run, struct uid id)
{
    struct checkpoint_state *found = run_find(run, id);
    if (found)
        return checkpoint_exists(found) ? found : NULL;
    found = run_find_held(run, id);
    return found && summary_is_share(&found->summary) ? found : NULL;
}

struct erased_history *run_find_erased(const struct run_state *run, struct uid lineage)
{
    VEC_EACH (erased, &run->erased)
        if (uid_equal(erased->lineage, lineage))
            return erased;
    return NULL;
}

uint64_t run_granted_generation(const struct run_state *run, struct uid claim)
{
    for (size_t i = run->claims.count; i-- > 0;)
        if (uid_equal(run->claims.items[i].claim, claim))
            return run->claims.items[i].generation;
    return 0;
}

size_t run_tag_index(const struct run_state *run, const char *name)
{
    size_t low = 0, high = run->tags.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(run->tags.items[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct run_tag *run_find_tag(const struct run_state *run, const char *name)
{
    size_t at = run_tag_index(run, name);
    bool found = at < run->tags.count && strcmp(run->tags.items[at].name, name) == 0;
    return found ? &run->tags.items[at] : NULL;
}

bool run_stays_tagged(const struct run_state *run, struct uid id, struct label_list moving)
{
    VEC_EACH (tag, &run->tags)
        if (uid_equal(tag->id, id) && !labels_contain(moving, tag->name))
            return true;
    return false;
}

int run_tags_of(struct label_list *out, const struct run_state *run, struct uid id,
                struct arena *arena)
{
    size_t count = 0;
    VEC_EACH (tag, &run->tags)
        count += uid_equal(tag->id, id);
    *out = (struct label_list){arena_alloc(arena, count, sizeof(const char *)), 0};
    TRY(out->items ? CKPT_OK : CKPT_ENOMEM);
    VEC_EACH (tag, &run->tags)
        if (uid_equal(tag->id, id) && !(out->items[out->count++] = arena_strdup(arena, tag->name)))
            return CKPT_ENOMEM;
    return CKPT_OK;
}

int run_tags_copy(struct run_tags *out, const struct run_tags *tags, struct arena *arena)
{
    VEC_EACH (tag, tags) {
        struct run_tag copy = {arena_strdup(arena, tag->name), tag->id, tag->at_ms};
        TRY(copy.name ? VEC_PUSH(out, copy) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

bool run_tag_is_deleted(const struct run_tag *tag, const struct run_tags *deleted)
{
    VEC_EACH (deletion, deleted)
        if (uid_equal(deletion->id, tag->id) && deletion->at_ms >= tag->at_ms &&
            strcmp(deletion->name, tag->name) == 0)
            return true;
    return false;
}

int run_compose_untag(struct record *record, const struct run_state *run,
                      const struct run_tags *deleted)
{
    VEC_EACH (tag, &run->tags) {
        if (!run_tag_is_deleted(tag, deleted))
            continue;
        record->kind = RECORD_UPDATE;
        record->run = run->name;
        TRY(tags_copy(&record->untags, &tag->name, 1, &record->arena));
        return record_add_id(record, tag->id);
    }
    return CKPT_OK;
}

bool run_compose_labels(struct record *record, const struct run_state *run,
                        const struct checkpoint_state *checkpoint,
                        const struct description *description)
{
    struct label_list tags =
        checkpoint_exists(checkpoint) ? description->tags : (struct label_list){0};
    bool lacks = (checkpoint->summary.best_only && !description->summary.best_only) ||
                 !metrics_include(checkpoint->summary.metrics, description->summary.metrics);
    for (size_t i = 0; i < tags.count; i++) {
        const struct run_tag *tag = run_find_tag(run, tags.items[i]);
        lacks |= !tag || !uid_equal(tag->id, checkpoint->summary.id);
    }
    if (!lacks)
        return false;
    record->kind = RECORD_UPDATE;
    record->run = run->name;
    record->metrics = description->summary.metrics;
    record->promotes = !description->summary.best_only;
    record->tags = tags;
    return true;
}

bool run_compose_policy(struct record *record, const struct run_state *run,
                        const struct policy *policy, const struct policy *job_policy)
{
    if (!policy || (run->has_policy && policy_equal(run->policy, *policy) &&
                    (!job_policy || (run->job_policy_state == JOB_POLICY_KNOWN &&
                                     policy_equal(run->job_policy, *job_policy)))))
        return false;
    record->kind = RECORD_POLICY;
    record->sets_policy = true;
    record->policy = *policy;
    record->notes_job_policy = job_policy != NULL;
    record->job_policy = job_policy ? *job_policy : (struct policy){0};
    return true;
}

const struct checkpoint_state *run_last(const struct run_state *run, bool whole)
{
    for (size_t i = run->checkpoints.count; i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        if (whole ? checkpoint->state == CKPT_STATE_LIVE : checkpoint_exists(checkpoint))
            return checkpoint;
    }
    return NULL;
}

bool run_has_metric(const struct run_state *run, const char *metric)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (metrics_find(checkpoint->summary.metrics, metric))
            return true;
    return false;
}

bool summary_is_after(const struct summary *a, const struct summary *b)
{
    if (a->generation != b->generation)
        return a->generation > b->generation;
    return a->step != b->step ? a->step > b->step : a->revision > b->revision;
}

int summary_compare(const void *a, const void *b)
{
    const struct summary *x = a, *y = b;
    int order = summary_is_after(x, y) - summary_is_after(y, x);
    return order != 0 ? order : COMPARE(x->created_ms, y->created_ms);
}

bool summary_supersedes(const struct summary *later, const struct summary *held)
{
    return uid_equal(later->id, held->id) ||
           (!*later->attachment && later->generation >= held->generation &&
            later->step > held->step);
}

struct uid run_lineage(const struct run_state *run)
{
    if (run->checkpoints.count == 0)
        return (struct uid){0};
    const struct summary *last = &run->checkpoints.items[run->checkpoints.count - 1].summary;
    return uid_is_set(last->lineage) ? last->lineage : run->checkpoints.items[0].summary.id;
}

bool run_has_committed(const struct run_state *run, struct uid save)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (uid_equal(checkpoint->references.save, save) || uid_equal(checkpoint->summary.id, save))
            return true;
    VEC_EACH (attached, &run->attachments)
        if (uid_equal(attached->references.save, save) || uid_equal(attached->summary.id, save))
            return true;
    VEC_EACH (references, &run->retiring)
        if (references->since != 0 && uid_equal(references->save, save))
            return true;
    return false;
}

int run_each_ended_save(const struct run_state *run, int (*visit)(void *arg, struct uid save),
                        void *arg)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        TRY(visit(arg, checkpoint->references.save));
    VEC_EACH (attached, &run->attachments)
        TRY(visit(arg, attached->references.save));
    VEC_EACH (references, &run->retiring)
        TRY(visit(arg, references->save));
    VEC_EACH (save, &run->swept)
        TRY(visit(arg, *save));
    return CKPT_OK;
}

static int stop_if_same(void *wanted, struct uid save)
{
    return uid_equal(*(struct uid *)wanted, save) ? CKPT_EEXISTS : CKPT_OK;
}

bool run_has_ended(const struct run_state *run, struct uid save)
{
    return run_each_ended_save(run, stop_if_same, &save) != CKPT_OK;
}

static const struct pack_ref *held_at(const struct pack_references *references, struct pack_id pack,
                                      uint64_t number)
{
    bool live =
        references->since < number && (references->until == 0 || references->until > number);
    return live ? packs_find(references->packs, references->pack_count, pack) : NULL;
}

const struct pack_ref *run_pack_held_at(const struct run_state *run, struct pack_id pack,
                                        uint64_t number)
{
    const struct pack_ref *pack_ref = NULL;
    for (size_t i = run->checkpoints.count; !pack_ref && i-- > 0;)
        pack_ref = held_at(&run->checkpoints.items[i].references, pack, number);
    for (size_t i = 0; !pack_ref && i < run->attachments.count; i++)
        pack_ref = held_at(&run->attachments.items[i].references, pack, number);
    for (size_t i = 0; !pack_ref && i < run->retiring.count; i++)
        pack_ref = held_at(&run->retiring.items[i], pack, number);
    return pack_ref;
}

int pack_references_copy(struct pack_references *references, const struct pack_ref *packs,
                         size_t count)
{
    if (count == 0)
        return CKPT_OK;
    references->packs = mem_alloc(count, sizeof *packs);
    if (!references->packs)
        return CKPT_ENOMEM;
    memcpy(references->packs, packs, count * sizeof *packs);
    references->pack_count = count;
    return CKPT_OK;
}

void run_free(struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints) {
        mem_free(checkpoint->references.packs);
        mem_free(checkpoint->metadata);
    }
    VEC_EACH (attached, &run->attachments)
        mem_free(attached->references.packs);
    VEC_EACH (references, &run->retiring)
        mem_free(references->packs);
    VEC_EACH (checkpoint, &run->held_saves)
        mem_free(checkpoint->references.packs);
    VEC_FREE(&run->held_saves);
    VEC_FREE(&run->checkpoints);
    VEC_FREE(&run->attachments);
    VEC_FREE(&run->tags);
    VEC_FREE(&run->deleted_tags);
    VEC_FREE(&run->claims);
    VEC_FREE(&run->retiring);
    VEC_FREE(&run->swept);
    VEC_FREE(&run->erased);
    arena_free(&run->arena);
    *run = (struct run_state){.name = run->name};
}
