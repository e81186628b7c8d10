/* Syncing one run: first metrics and tags, then checkpoints with their bases, then attachments. */
#include "engine/sync/sync.h"

#include "base/table.h"
#include "engine/admin/mirror_link.h"
#include "engine/store/change.h"
#include "engine/store/lookup.h"
#include "engine/sync/missing_objects.h"
#include "engine/sync/run_identity.h"

#include <string.h>

/* One run on both sides, as it was when its turn came. */
struct run_pair {
    struct syncer *syncer;
    const char *run, *as;
    ckpt_list *here, *there;
    struct map known; /* from an id to the destination's item */
    struct object_inventory inventory;
};

/* A checkpoint of the source, with its run's name in the destination. */
struct placed_item {
    const struct list_item *item;
    const char *run;
};

static ckpt_store *history_of(const struct syncer *syncer)
{
    return syncer->history ? syncer->history : syncer->copier.from;
}

int sync_new_report(ckpt_table **report, ckpt_op *op)
{
    static const char *const columns[] = {"action", "run",        "step",
                                          "id",     "attachment", "sent_bytes"};
    return op_new_report(report, op, columns, COUNT_OF(columns));
}

void sync_report(const struct syncer *syncer, const char *action, const struct list_item *item,
                 uint64_t sent)
{
    if (!syncer->report)
        return;
    table_add_text(syncer->report, action);
    list_item_add_cells(syncer->report, item);
    table_add_text(syncer->report, *item->description.summary.attachment
                                       ? item->description.summary.attachment
                                       : NULL);
    table_add_integer(syncer->report, (int64_t)sent);
}

static bool lacks_labels(const struct list_item *there, const struct list_item *here)
{
    if (there->description.summary.best_only && !here->description.summary.best_only)
        return true;
    if (!metrics_include(there->description.summary.metrics, here->description.summary.metrics))
        return true;
    for (size_t i = 0; there->info.state != CKPT_STATE_REMOVED && i < here->description.tags.count;
         i++)
        if (!labels_contain(there->description.tags, here->description.tags.items[i]))
            return true;
    return false;
}

static int compose_labels(void *arg, struct state *state, struct record *record)
{
    const struct placed_item *item = arg;
    const struct list_item *list_item = item->item;
    struct run_state *run;
    TRY(state_find_run(&run, state, item->run));
    const struct checkpoint_state *checkpoint =
        run ? run_find(run, list_item->description.summary.id) : NULL;
    if (!checkpoint || !run_compose_labels(record, run, checkpoint, &list_item->description))
        return CKPT_OK;
    return record_add_id(record, checkpoint->summary.id);
}

static int update_labels(struct run_pair *pair, struct list_item *item)
{
    const struct list_item *there =
        map_get(&pair->known, &item->description.summary.id, sizeof(struct uid));
    if (!there || !lacks_labels(there, item))
        return CKPT_OK;
    TRY(store_change(pair->syncer->copier.to, compose_labels, &(struct placed_item){item, pair->as},
                     &pair->syncer->meter->cancel));
    sync_report(pair->syncer, "updated", item, 0);
    return CKPT_OK;
}

static const struct list_item *find_id(const ckpt_list *list, struct uid id)
{
    VEC_EACH (item, &list->checkpoints)
        if (uid_equal(item->description.summary.id, id))
            return item;
    return NULL;
}

/* Whether the tag has moved on, there, to a later checkpoint that the source has never seen. */
static bool has_moved_on(const struct run_pair *pair, const struct list_item *item, const char *tag)
{
    VEC_EACH (other, &pair->there->checkpoints)
        if (labels_contain(other->description.tags, tag))
            return summary_is_after(&other->description.summary, &item->description.summary) &&
                   !find_id(pair->here, other->description.summary.id);
    return false;
}

/* Moving such a tag back would leave the later checkpoint to retention. */
static int drop_stale_tags(struct run_pair *pair, struct list_item *item)
{
    struct label_list all = item->description.tags;
    if (all.count == 0)
        return CKPT_OK;
    const char **kept = arena_alloc(&pair->here->arena, all.count, sizeof *kept);
    if (!kept)
        return CKPT_ENOMEM;
    item->description.tags = (struct label_list){kept, 0};
    for (size_t i = 0; i < all.count; i++)
        if (!has_moved_on(pair, item, all.items[i]))
            kept[item->description.tags.count++] = all.items[i];
    return CKPT_OK;
}

/* For the attachments of a removed checkpoint to belong to. */
static int add_tombstone(const struct run_pair *pair, struct list_item *item)
{
    const struct copier *copier = &pair->syncer->copier;
    TRY(list_item_read_metadata(item, copier->from, &pair->here->arena));
    struct description description = item->description;
    description.run = pair->as;
    return tombstone_add(copier->to, &description, &pair->syncer->meter->cancel);
}

static int copy_item(bool *copied, struct syncer *syncer, const struct list_item *item,
                     const struct copy_options *options)
{
    *copied = false;
    if (syncer->copy && !*item->description.summary.attachment)
        return syncer->copy(syncer->arg, copied, item, *options);
    struct list_item plain = *item;
    plain.description.summary.is_late = false;
    if (syncer->is_mirror)
        plain.description.summary.generation = 0; /* an attachment must fence nobody */
    return copy_checkpoint(copied, &syncer->copier, &plain, options, syncer->meter);
}

/* Gives CKPT_ENOTFOUND only if the source has removed it. If a repair has rewritten it under the
 * copy, then the new form is copied. */
static int copy_current(bool *copied, struct syncer *syncer, const struct list_item *item,
                        const struct copy_options *options)
{
    struct failure cause = {0};
    int rc = failure_keep(&cause, copy_item(copied, syncer, item, options));
    if (rc != CKPT_ENOTFOUND)
        return rc;
    ckpt_list *list;
    TRY(list_run(&list, history_of(syncer), item->description.run, LIST_ATTACHMENTS,
                 &syncer->meter->cancel));
    const struct list_item *found = find_id(list, item->description.summary.id);
    if (found) {
        struct list_item repaired = *item;
        repaired.save = found->save;
        repaired.root = found->root;
        rc = uid_equal(found->save, item->save) ? CKPT_ENOTFOUND
                                                : copy_item(copied, syncer, &repaired, options);
        rc = rc == CKPT_ENOTFOUND ? fail(CKPT_EIO, "%s", cause.message) : rc;
    }
    ckpt_list_free(list);
    return rc;
}

static void note_damaged(struct syncer *syncer, const struct list_item *item, int status)
{
    syncer->damaged++;
    failure_keep(&syncer->first_damage, status);
    sync_report(syncer, status == CKPT_ECORRUPT ? "damaged" : "skipped", item, 0);
}

/* Damage and removal at the source concern one checkpoint, so the sync goes on. */
static int copy_one(struct syncer *syncer, const struct list_item *item,
                    struct copy_options options)
{
    uint64_t before = syncer->meter->written_bytes;
    bool copied;
    if (!syncer->is_mirror && summary_is_share(&item->description.summary)) {
        note_damaged(syncer, item, list_item_fail_share(item));
        return CKPT_OK;
    }
    TRY(run_identity_lineage(&options.lineage, history_of(syncer), item->description.run));
    int rc = copy_current(&copied, syncer, item, &options);
    if (rc == CKPT_ECORRUPT) {
        note_damaged(syncer, item, rc);
    } else if (rc == CKPT_ENOTFOUND) {
        sync_report(syncer, "skipped", item, 0);
    } else if (rc != CKPT_OK) {
        return fail_within(rc, "copying %s to %s", list_item_label(item).text,
                           store_address(syncer->copier.to));
    } else if (copied) {
        sync_report(syncer, uid_is_set(options.replaced_save) ? "restored" : "copied", item,
                    syncer->meter->written_bytes - before);
    }
    return CKPT_OK;
}

/* The destination's own copy of a checkpoint, which may be NULL, gives way to this one. */
static struct copy_options copy_options_for(const char *run, const struct list_item *there,
                                            bool prunes)
{
    struct copy_options options = {.run = run, .base_run = "", .prunes = prunes};
    if (there) {
        options.replaced_save = there->save;
        options.restores = there->info.state == CKPT_STATE_REMOVED;
    }
    return options;
}

static int copy_with_bases(const struct run_pair *pair, const struct list_item *item,
                           struct copy_options options);

/* `here` and `there` are the base on each side, or NULL. */
static int bring_base(const struct run_pair *pair, const struct list_item *here,
                      const struct list_item *there, const struct list_item *user,
                      const char *base_run)
{
    struct syncer *syncer = pair->syncer;
    if (there && there->info.state != CKPT_STATE_REMOVED)
        return CKPT_OK;
    if (!here || here->info.state == CKPT_STATE_REMOVED) {
        if (there)
            store_warn(syncer->copier.to, "%s has removed %s, the base of %s",
                       store_address(syncer->copier.to), list_item_label(there).text,
                       list_item_label(user).text);
        return CKPT_OK;
    }
    if (!there && !syncer->is_mirror)
        TRY(run_identity_check(syncer->copier.from, here->description.run, syncer->copier.to,
                               base_run, false, &syncer->meter->cancel));
    return copy_with_bases(pair, here, copy_options_for(base_run, there, false));
}

/* A base goes before what needs it, and a base's base before that. */
static int copy_with_bases(const struct run_pair *pair, const struct list_item *item,
                           struct copy_options options)
{
    struct syncer *syncer = pair->syncer;
    const struct summary *summary = &item->description.summary;
    if (!uid_is_set(summary->base))
        return copy_one(syncer, item, options);
    ckpt_list *here = NULL, *there = NULL;
    ckpt_store *holder =
        strcmp(summary->base_run, pair->run) == 0 ? history_of(syncer) : syncer->copier.from;
    int rc = run_identity_find(&here, holder, summary->base, &syncer->meter->cancel);
    if (rc == CKPT_OK)
        rc = run_identity_find(&there, syncer->copier.to, summary->base, &syncer->meter->cancel);
    if (rc == CKPT_OK) {
        const struct list_item *known = there->checkpoints.items;
        options.base_run = known                                       ? known->description.run
                           : strcmp(summary->base_run, pair->run) == 0 ? pair->as
                                                                       : summary->base_run;
        rc = bring_base(pair, here->checkpoints.items, known, item, options.base_run);
    }
    if (rc == CKPT_OK)
        rc = copy_one(syncer, item, options);
    ckpt_list_free(here);
    ckpt_list_free(there);
    return rc;
}

/* Whoever asked for a sync may be about to delete the source, so the log's word is not enough. */
static int needs_sending(bool *needs, struct run_pair *pair, const struct list_item *there)
{
    const struct syncer *syncer = pair->syncer;
    *needs = !there || there->info.state == CKPT_STATE_DAMAGED ||
             (syncer->is_mirror && there->info.state == CKPT_STATE_REMOVED &&
              syncer->wants(syncer->arg, there));
    if (*needs || syncer->is_mirror)
        return CKPT_OK;
    bool present = !syncer->only;
    if (there->info.state == CKPT_STATE_LIVE)
        TRY(missing_objects_check(&present, &pair->inventory, syncer->copier.to, there,
                                  &syncer->meter->cancel));
    *needs = !present;
    return CKPT_OK;
}

/* No policy removes a run's latest, so a person did, and may be trying to get it back. */
static void note_removed_there(const struct run_pair *pair, const struct list_item *item)
{
    const struct syncer *syncer = pair->syncer;
    sync_report(syncer, "skipped", item, 0);
    VEC_EACH (other, &pair->there->checkpoints)
        if (other->info.state != CKPT_STATE_REMOVED && !*other->description.summary.attachment &&
            summary_is_after(&other->description.summary, &item->description.summary))
            return;
    if (!syncer->is_mirror)
        store_warn(syncer->copier.to, "%s has removed %s: name it to bring it back",
                   store_address(syncer->copier.to), list_item_label(item).text);
}

static int sync_weights(struct run_pair *pair, struct list_item *item)
{
    struct syncer *syncer = pair->syncer;
    const struct list_item *there =
        map_get(&pair->known, &item->description.summary.id, sizeof(struct uid));
    if (item->info.state == CKPT_STATE_REMOVED)
        return there || item->attachments.count == 0 ? CKPT_OK : add_tombstone(pair, item);
    bool needs;
    TRY(needs_sending(&needs, pair, there));
    if (!needs && there->info.state == CKPT_STATE_REMOVED)
        note_removed_there(pair, item);
    if (!needs || syncer->attachments_only || (syncer->wants && !syncer->wants(syncer->arg, item)))
        return CKPT_OK;
    if (item->has_diverged && !syncer->only && !syncer->is_mirror) { /* it might become "latest" */
        sync_report(syncer, "skipped", item, 0);
        store_warn(syncer->copier.to, "%s has diverged from its run's history: name it to copy it",
                   list_item_label(item).text);
        return CKPT_OK;
    }
    TRY(copy_with_bases(pair, item, copy_options_for(pair->as, there, syncer->is_mirror)));
    return syncer->tried ? syncer->tried(syncer->arg) : CKPT_OK;
}

/* An attachment replaces one of its name, which must not be the later of the two. */
static bool is_outdated(const struct run_pair *pair, const struct summary *summary)
{
    VEC_EACH (other, &pair->there->checkpoints) {
        const struct summary *theirs = &other->description.summary;
        if (uid_equal(theirs->parent, summary->parent) &&
            strcmp(theirs->attachment, summary->attachment) == 0)
            return theirs->created_ms > summary->created_ms;
    }
    return false;
}

static int sync_attachment(struct run_pair *pair, const struct list_item *item)
{
    const struct list_item *there =
        map_get(&pair->known, &item->description.summary.id, sizeof(struct uid));
    bool needs;
    TRY(needs_sending(&needs, pair, there));
    if (needs && !there && is_outdated(pair, &item->description.summary))
        sync_report(pair->syncer, "skipped", item, 0);
    else if (needs)
        return copy_one(pair->syncer, item, copy_options_for(pair->as, there, false));
    return CKPT_OK;
}

static int sync_attachments(struct run_pair *pair, struct list_item *owner)
{
    if (owner->attachments.count == 0)
        return CKPT_OK;
    VEC_EACH (item, &pair->here->checkpoints) {
        const struct summary *summary = &item->description.summary;
        if (*summary->attachment && uid_equal(summary->parent, owner->description.summary.id) &&
            !is_hidden_attachment(summary))
            TRY(sync_attachment(pair, item));
    }
    return CKPT_OK;
}

static bool is_selected(const struct syncer *syncer, const struct list_item *item)
{
    if (*item->description.summary.attachment ||
        (syncer->shuns && syncer->shuns(syncer->arg, item)))
        return false;
    return !syncer->only || uid_equal(*syncer->only, item->description.summary.id);
}

static int each_checkpoint(struct run_pair *pair,
                           int (*visit)(struct run_pair *pair, struct list_item *item))
{
    const struct syncer *syncer = pair->syncer;
    size_t count = pair->here->checkpoints.count;
    for (size_t i = 0; i < count; i++) {
        struct list_item *item =
            &pair->here->checkpoints.items[syncer->is_mirror ? count - 1 - i : i];
        if (is_selected(syncer, item))
            TRY(visit(pair, item));
    }
    return CKPT_OK;
}

/* Metrics and tags go first, because a mirror applies retention by them. */
static int pair_labels(struct run_pair *pair)
{
    struct syncer *syncer = pair->syncer;
    unsigned flags = CKPT_LIST_REMOVED | LIST_ATTACHMENTS;
    TRY(list_run(&pair->here, history_of(syncer), pair->run, flags, &syncer->meter->cancel));
    TRY(list_run(&pair->there, syncer->copier.to, pair->as, flags, &syncer->meter->cancel));
    VEC_EACH (item, &pair->there->checkpoints)
        TRY(map_put(&pair->known, &item->description.summary.id, sizeof(struct uid), item));
    TRY(each_checkpoint(pair, drop_stale_tags));
    return syncer->attachments_only ? CKPT_OK : each_checkpoint(pair, update_labels);
}

static int sync_pair(struct run_pair *pair)
{
    struct syncer *syncer = pair->syncer;
    TRY(pair_labels(pair));
    TRY(each_checkpoint(pair, sync_weights));
    TRY(each_checkpoint(pair, sync_attachments));
    /* What was found there already may be the last record of a copy that was killed. */
    return log_look_synced(&syncer->copier.to->log, NULL, NULL, &syncer->meter->cancel);
}

static int with_pair(struct syncer *syncer, const char *run, int (*work)(struct run_pair *pair))
{
    struct run_pair pair = {.syncer = syncer, .run = run, .as = syncer->as ? syncer->as : run};
    int rc = work(&pair);
    object_inventory_free(&pair.inventory);
    map_free(&pair.known);
    ckpt_list_free(pair.here);
    ckpt_list_free(pair.there);
    return rc;
}

int sync_run(struct syncer *syncer, const char *run)
{
    return with_pair(syncer, run, sync_pair);
}

int sync_labels(struct syncer *syncer, const char *run)
{
    const struct uid *only = syncer->only;
    syncer->only = NULL;
    int rc = with_pair(syncer, run, pair_labels);
    syncer->only = only;
    return rc;
}

int sync_item(struct syncer *syncer, const struct list_item *item)
{
    const char *run = item->description.run;
    struct run_pair pair = {.syncer = syncer, .run = run, .as = run};
    int rc = run_identity_find(&pair.there, syncer->copier.to, item->description.summary.id,
                               &syncer->meter->cancel);
    const struct list_item *there = rc == CKPT_OK ? pair.there->checkpoints.items : NULL;
    if (rc == CKPT_OK && (!there || there->info.state != CKPT_STATE_LIVE))
        rc = copy_with_bases(&pair, item, copy_options_for(run, there, true));
    ckpt_list_free(pair.there);
    return rc;
}
