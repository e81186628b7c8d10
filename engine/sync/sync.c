#include "engine/sync/sync.h"

#include "base/table.h"
#include "engine/store/change.h"
#include "engine/store/lookup.h"
#include "engine/sync/missing_objects.h"
#include "engine/sync/run_identity.h"

#include <math.h>
#include <string.h>

/* One run on both sides, as it was when its turn came. */
struct run_pair {
    struct syncer *job;
    const char *run, *as;
    ckpt_list *here, *there;
    struct map known; /* from an id to the destination's item */
    struct object_inventory stock;
};

/* A checkpoint of the source, with its run's name in the destination. */
struct placed_item {
    const struct list_item *one;
    const char *run;
};

static void add_row(const struct syncer *job, const char *action, const struct list_item *one,
                    uint64_t sent)
{
    if (!job->report)
        return;
    table_add_text(job->report, action);
    list_item_add_cells(job->report, one);
    table_add_text(job->report, *one->said.facts.attachment ? one->said.facts.attachment : NULL);
    table_add_integer(job->report, (int64_t)sent);
}

static bool same_value(double a, double b)
{
    return a == b || (isnan(a) && isnan(b));
}

static bool lacks_notes(const struct list_item *there, const struct list_item *here)
{
    if (there->said.facts.best_only && !here->said.facts.best_only)
        return true;
    struct metric_set metrics = here->said.facts.metrics;
    for (size_t i = 0; i < metrics.count; i++) {
        const ckpt_metric *other = metrics_find(there->said.facts.metrics, metrics.items[i].name);
        if (!other || !same_value(other->value, metrics.items[i].value))
            return true;
    }
    for (size_t i = 0; there->info.state != CKPT_STATE_REMOVED && i < here->said.tags.count; i++)
        if (!labels_contain(there->said.tags, here->said.tags.items[i]))
            return true;
    return false;
}

static int compose_notes(void *arg, struct state *now, struct record *change)
{
    const struct placed_item *item = arg;
    const struct list_item *one = item->one;
    struct run_state *run;
    TRY(state_find_run(&run, now, item->run));
    const struct checkpoint_state *saved = run ? run_find(run, one->said.facts.id) : NULL;
    if (!saved)
        return CKPT_OK;
    change->kind = RECORD_UPDATE;
    change->run = item->run;
    change->metrics = one->said.facts.metrics;
    change->promotes = !one->said.facts.best_only;
    change->tags = checkpoint_exists(saved) ? one->said.tags : (struct label_list){0};
    return record_add_id(change, saved->facts.id);
}

static int update_notes(struct run_pair *pair, struct list_item *one)
{
    const struct list_item *there = map_get(&pair->known, &one->said.facts.id, sizeof(struct uid));
    if (!there || !lacks_notes(there, one))
        return CKPT_OK;
    TRY(store_change(pair->job->tool.to, compose_notes, &(struct placed_item){one, pair->as},
                     &pair->job->progress->cancel));
    add_row(pair->job, "updated", one, 0);
    return CKPT_OK;
}

static const struct list_item *find_id(const ckpt_list *list, struct uid id)
{
    VEC_EACH (one, &list->checkpoints)
        if (uid_equal(one->said.facts.id, id))
            return one;
    return NULL;
}

/* Whether the tag has moved on, there, to a later checkpoint that the source has never seen. */
static bool has_moved_on(const struct run_pair *pair, const struct list_item *one, const char *tag)
{
    VEC_EACH (other, &pair->there->checkpoints)
        if (labels_contain(other->said.tags, tag))
            return summary_is_after(&other->said.facts, &one->said.facts) &&
                   !find_id(pair->here, other->said.facts.id);
    return false;
}

/* Moving such a tag back would leave the later checkpoint to retention. */
static int drop_stale_tags(struct run_pair *pair, struct list_item *one)
{
    struct label_list all = one->said.tags;
    if (all.count == 0)
        return CKPT_OK;
    const char **kept = arena_alloc(&pair->here->memory, all.count, sizeof *kept);
    if (!kept)
        return CKPT_ENOMEM;
    one->said.tags = (struct label_list){kept, 0};
    for (size_t i = 0; i < all.count; i++)
        if (!has_moved_on(pair, one, all.items[i]))
            kept[one->said.tags.count++] = all.items[i];
    return CKPT_OK;
}

/* A checkpoint that is committed and removed in one record, for its attachments to belong to. */
static int compose_tombstone(void *arg, struct state *now, struct record *change)
{
    const struct placed_item *item = arg;
    const struct list_item *one = item->one;
    struct run_state *run;
    TRY(state_find_run(&run, now, item->run));
    if (run && run_find(run, one->said.facts.id))
        return CKPT_OK;
    change->kind = RECORD_COMMIT;
    change->save = change->nonce;
    change->said = one->said;
    change->run = change->said.run = item->run;
    change->said.facts.new_bytes = 0;
    return record_add_id(change, one->said.facts.id);
}

static int add_tombstone(const struct run_pair *pair, struct list_item *one)
{
    const struct copier *tool = &pair->job->tool;
    TRY(metadata_read(&one->said.metadata, tool->from->io, one->metadata_at, one->said.facts.id,
                      one->save, &pair->here->memory));
    return store_change(tool->to, compose_tombstone, &(struct placed_item){one, pair->as},
                        &pair->job->progress->cancel);
}

/* Gives CKPT_ENOTFOUND only if the source has removed it. If a repair has rewritten it under the
 * copy, then the new form is copied. */
static int copy_current(bool *copied, struct syncer *job, const struct list_item *one,
                        const struct copy_options *terms)
{
    struct failure cause = {0};
    int rc = failure_keep(&cause, copy_checkpoint(copied, &job->tool, one, terms, job->progress));
    if (rc != CKPT_ENOTFOUND)
        return rc;
    ckpt_list *now;
    TRY(list_run(&now, job->tool.from, one->said.run, LIST_ATTACHMENTS, &job->progress->cancel));
    const struct list_item *found = find_id(now, one->said.facts.id);
    if (found) {
        struct list_item mended = *one;
        mended.save = found->save;
        mended.root = found->root;
        rc = uid_equal(found->save, one->save)
                 ? CKPT_ENOTFOUND
                 : copy_checkpoint(copied, &job->tool, &mended, terms, job->progress);
        rc = rc == CKPT_ENOTFOUND ? fail(CKPT_EIO, "%s", cause.message) : rc;
    }
    ckpt_list_free(now);
    return rc;
}

static void note_damaged(struct syncer *job, const struct list_item *one, int status)
{
    job->damaged++;
    failure_keep(&job->first_damage, status);
    add_row(job, "damaged", one, 0);
}

/* Damage and removal at the source concern one checkpoint, so the sync goes on. */
static int copy_one(struct syncer *job, const struct list_item *one, struct copy_options terms)
{
    uint64_t before = job->progress->written_bytes;
    bool copied;
    TRY(run_identity_lineage(&terms.lineage, job->tool.from, one->said.run));
    int rc = copy_current(&copied, job, one, &terms);
    if (rc == CKPT_ECORRUPT) {
        note_damaged(job, one, rc);
    } else if (rc == CKPT_ENOTFOUND) {
        add_row(job, "skipped", one, 0);
    } else if (rc != CKPT_OK) {
        return fail_within(rc, "copying %s to %s", list_item_label(one).text,
                           store_address(job->tool.to));
    } else if (copied) {
        add_row(job, uid_is_set(terms.replaced_save) ? "restored" : "copied", one,
                job->progress->written_bytes - before);
    }
    return CKPT_OK;
}

/* The destination's own copy of a checkpoint, which may be NULL, gives way to this one. */
static struct copy_options copy_options_for(const char *run, const struct list_item *there,
                                            bool prunes)
{
    struct copy_options terms = {.run = run, .base_run = "", .prunes = prunes};
    if (there)
        terms.replaced_save = there->save;
    return terms;
}

static int copy_with_bases(const struct run_pair *pair, const struct list_item *one,
                           struct copy_options terms);

/* `here` and `there` are the base on each side, or NULL. */
static int bring_base(const struct run_pair *pair, const struct list_item *here,
                      const struct list_item *there, const struct list_item *user,
                      const char *base_run)
{
    struct syncer *job = pair->job;
    if (there && there->info.state != CKPT_STATE_REMOVED)
        return CKPT_OK;
    if (!here || here->info.state == CKPT_STATE_REMOVED) {
        if (there)
            store_warn(job->tool.to, "%s has removed %s, the base of %s",
                       store_address(job->tool.to), list_item_label(there).text,
                       list_item_label(user).text);
        return CKPT_OK;
    }
    if (!there && !job->is_mirror)
        TRY(run_identity_check(job->tool.from, here->said.run, job->tool.to, base_run, false,
                               &job->progress->cancel));
    return copy_with_bases(pair, here, copy_options_for(base_run, there, false));
}

/* A base goes before what needs it, and a base's base before that. */
static int copy_with_bases(const struct run_pair *pair, const struct list_item *one,
                           struct copy_options terms)
{
    struct syncer *job = pair->job;
    const struct summary *facts = &one->said.facts;
    if (!uid_is_set(facts->base))
        return copy_one(job, one, terms);
    ckpt_list *here = NULL, *there = NULL;
    int rc = run_identity_find(&here, job->tool.from, facts->base, &job->progress->cancel);
    if (rc == CKPT_OK)
        rc = run_identity_find(&there, job->tool.to, facts->base, &job->progress->cancel);
    if (rc == CKPT_OK) {
        const struct list_item *known = there->checkpoints.items;
        terms.base_run = known                                     ? known->said.run
                         : strcmp(facts->base_run, pair->run) == 0 ? pair->as
                                                                   : facts->base_run;
        rc = bring_base(pair, here->checkpoints.items, known, one, terms.base_run);
    }
    if (rc == CKPT_OK)
        rc = copy_one(job, one, terms);
    ckpt_list_free(here);
    ckpt_list_free(there);
    return rc;
}

/* Whoever asked for a sync may be about to delete the source, so the log's word is not enough. */
static int needs_sending(bool *needs, struct run_pair *pair, const struct list_item *there)
{
    const struct syncer *job = pair->job;
    *needs = !there || there->info.state == CKPT_STATE_DAMAGED;
    if (*needs || job->is_mirror)
        return CKPT_OK;
    bool present = !job->only;
    if (there->info.state == CKPT_STATE_LIVE)
        TRY(missing_objects_check(&present, &pair->stock, job->tool.to, there,
                                  &job->progress->cancel));
    *needs = !present;
    return CKPT_OK;
}

/* No policy removes a run's latest, so a person did, and may be trying to get it back. */
static void note_removed_there(const struct run_pair *pair, const struct list_item *one)
{
    const struct syncer *job = pair->job;
    add_row(job, "skipped", one, 0);
    VEC_EACH (other, &pair->there->checkpoints)
        if (other->info.state != CKPT_STATE_REMOVED && !*other->said.facts.attachment &&
            summary_is_after(&other->said.facts, &one->said.facts))
            return;
    if (!job->is_mirror)
        store_warn(job->tool.to, "%s has removed %s: name it to bring it back",
                   store_address(job->tool.to), list_item_label(one).text);
}

static int sync_weights(struct run_pair *pair, struct list_item *one)
{
    struct syncer *job = pair->job;
    const struct list_item *there = map_get(&pair->known, &one->said.facts.id, sizeof(struct uid));
    if (one->info.state == CKPT_STATE_REMOVED)
        return there || one->attachments.count == 0 ? CKPT_OK : add_tombstone(pair, one);
    bool needs;
    TRY(needs_sending(&needs, pair, there));
    if (!needs && there->info.state == CKPT_STATE_REMOVED)
        note_removed_there(pair, one);
    if (!needs || (job->wants && !job->wants(job->arg, one)))
        return CKPT_OK;
    TRY(copy_with_bases(pair, one, copy_options_for(pair->as, there, job->is_mirror)));
    return job->tried ? job->tried(job->arg) : CKPT_OK;
}

/* An attachment replaces one of its name, which must not be the later of the two. */
static bool is_outdated(const struct run_pair *pair, const struct summary *facts)
{
    VEC_EACH (other, &pair->there->checkpoints) {
        const struct summary *theirs = &other->said.facts;
        if (uid_equal(theirs->parent, facts->parent) &&
            strcmp(theirs->attachment, facts->attachment) == 0)
            return theirs->created_ms > facts->created_ms;
    }
    return false;
}

static int sync_attachment(struct run_pair *pair, const struct list_item *one)
{
    const struct list_item *there = map_get(&pair->known, &one->said.facts.id, sizeof(struct uid));
    bool needs;
    TRY(needs_sending(&needs, pair, there));
    if (needs && !there && is_outdated(pair, &one->said.facts))
        add_row(pair->job, "skipped", one, 0);
    else if (needs)
        return copy_one(pair->job, one, copy_options_for(pair->as, there, false));
    return CKPT_OK;
}

static int sync_attachments(struct run_pair *pair, struct list_item *owner)
{
    if (owner->attachments.count == 0)
        return CKPT_OK;
    VEC_EACH (one, &pair->here->checkpoints) {
        const struct summary *facts = &one->said.facts;
        if (*facts->attachment && uid_equal(facts->parent, owner->said.facts.id) &&
            strcmp(facts->attachment, UNFINISHED_COPY) != 0)
            TRY(sync_attachment(pair, one));
    }
    return CKPT_OK;
}

static int each_checkpoint(struct run_pair *pair,
                           int (*visit)(struct run_pair *pair, struct list_item *one))
{
    const struct syncer *job = pair->job;
    size_t count = pair->here->checkpoints.count;
    for (size_t i = 0; i < count; i++) {
        struct list_item *one = &pair->here->checkpoints.items[job->is_mirror ? count - 1 - i : i];
        if (!*one->said.facts.attachment &&
            (!job->only || uid_equal(*job->only, one->said.facts.id)))
            TRY(visit(pair, one));
    }
    return CKPT_OK;
}

static int sync_pair(struct run_pair *pair)
{
    struct syncer *job = pair->job;
    unsigned flags = CKPT_LIST_REMOVED | LIST_ATTACHMENTS;
    TRY(list_run(&pair->here, job->tool.from, pair->run, flags, &job->progress->cancel));
    TRY(list_run(&pair->there, job->tool.to, pair->as, flags, &job->progress->cancel));
    VEC_EACH (one, &pair->there->checkpoints)
        TRY(map_put(&pair->known, &one->said.facts.id, sizeof(struct uid), one));
    TRY(each_checkpoint(pair, drop_stale_tags));
    /* Metrics and tags go first, because a mirror applies retention by them. */
    TRY(each_checkpoint(pair, update_notes));
    TRY(each_checkpoint(pair, sync_weights));
    TRY(each_checkpoint(pair, sync_attachments));
    /* What was found there already may be the last record of a copy that was killed. */
    return log_look_synced(&job->tool.to->log, NULL, NULL, &job->progress->cancel);
}

int sync_run(struct syncer *job, const char *run)
{
    struct run_pair pair = {.job = job, .run = run, .as = job->as ? job->as : run};
    int rc = sync_pair(&pair);
    object_inventory_free(&pair.stock);
    map_free(&pair.known);
    ckpt_list_free(pair.here);
    ckpt_list_free(pair.there);
    return rc;
}
