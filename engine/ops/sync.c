#include "engine/ops/sync.h"

#include "base/table.h"
#include "engine/model/refs.h"

#include <math.h>
#include <string.h>

/* One run on both sides, as it was when its turn came. */
typedef struct pairing {
    syncer *job;
    ckpt_list *here, *there;
    map known; /* from an id to the destination's item */
} pairing;

static void add_row(const syncer *job, const char *action, const listed *one, uint64_t sent)
{
    if (!job->report)
        return;
    table_add_text(job->report, action);
    listed_add_cells(job->report, one);
    table_add_text(job->report, *one->said.facts.attachment ? one->said.facts.attachment : NULL);
    table_add_integer(job->report, (int64_t)sent);
}

static bool same_value(double a, double b)
{
    return a == b || (isnan(a) && isnan(b));
}

static bool lacks_notes(const listed *there, const listed *here)
{
    if (there->said.facts.best_only && !here->said.facts.best_only)
        return true;
    metric_set metrics = here->said.facts.metrics;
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

static int compose_notes(void *arg, state *now, record *change)
{
    const listed *one = arg;
    run_state *run;
    TRY(state_find_run(&run, now, one->said.run));
    const checkpoint_state *saved = run ? run_find(run, one->said.facts.id) : NULL;
    if (!saved)
        return CKPT_OK;
    change->kind = RECORD_UPDATE;
    change->run = one->said.run;
    change->metrics = one->said.facts.metrics;
    change->promotes = !one->said.facts.best_only;
    change->tags = checkpoint_exists(saved) ? one->said.tags : (label_list){0};
    return record_add_id(change, saved->facts.id);
}

static int update_notes(const pairing *pair, listed *one)
{
    const listed *there = map_get(&pair->known, &one->said.facts.id, sizeof(uid));
    if (!there || !lacks_notes(there, one))
        return CKPT_OK;
    TRY(store_change(pair->job->tool.to, compose_notes, one, &pair->job->progress->cancel));
    add_row(pair->job, "updated", one, 0);
    return CKPT_OK;
}

static const listed *find_id(const ckpt_list *list, uid id)
{
    VEC_EACH (one, &list->checkpoints)
        if (uid_equal(one->said.facts.id, id))
            return one;
    return NULL;
}

/* Whether the tag has moved on, there, to a later checkpoint that the source has never seen. */
static bool has_moved_on(const pairing *pair, const listed *one, const char *tag)
{
    VEC_EACH (other, &pair->there->checkpoints)
        if (labels_contain(other->said.tags, tag))
            return summary_is_after(&other->said.facts, &one->said.facts) &&
                   !find_id(pair->here, other->said.facts.id);
    return false;
}

/* Moving such a tag back would leave the later checkpoint to retention. */
static int drop_stale_tags(const pairing *pair, listed *one)
{
    label_list all = one->said.tags;
    if (all.count == 0)
        return CKPT_OK;
    const char **kept = arena_alloc(&pair->here->memory, all.count, sizeof *kept);
    if (!kept)
        return CKPT_ENOMEM;
    one->said.tags = (label_list){kept, 0};
    for (size_t i = 0; i < all.count; i++)
        if (!has_moved_on(pair, one, all.items[i]))
            kept[one->said.tags.count++] = all.items[i];
    return CKPT_OK;
}

/* A checkpoint that is committed and removed in one record, for its attachments to belong to. */
static int compose_tombstone(void *arg, state *now, record *change)
{
    const listed *one = arg;
    run_state *run;
    TRY(state_find_run(&run, now, one->said.run));
    if (run && run_find(run, one->said.facts.id))
        return CKPT_OK;
    change->kind = RECORD_COMMIT;
    change->run = one->said.run;
    change->save = change->nonce;
    change->said = one->said;
    change->said.facts.new_bytes = 0;
    return record_add_id(change, one->said.facts.id);
}

static int add_tombstone(const pairing *pair, listed *one)
{
    const copier *tool = &pair->job->tool;
    TRY(metadata_read(&one->said.metadata, tool->from->io, one->metadata_at, one->said.facts.id,
                      one->save, &pair->here->memory));
    return store_change(tool->to, compose_tombstone, one, &pair->job->progress->cancel);
}

/* Gives CKPT_ENOTFOUND only if the source has removed it. If a repair has rewritten it under the
 * copy, then the new form is copied. */
static int copy_current(bool *copied, syncer *job, const listed *one, bool is_base)
{
    failure cause = {0};
    int rc = failure_keep(&cause, copy_checkpoint(copied, &job->tool, one, is_base, job->progress));
    if (rc != CKPT_ENOTFOUND)
        return rc;
    ckpt_list *now;
    TRY(list_run(&now, job->tool.from, one->said.run, LIST_ATTACHMENTS, &job->progress->cancel));
    const listed *found = find_id(now, one->said.facts.id);
    if (found) {
        listed mended = *one;
        mended.save = found->save;
        mended.root = found->root;
        rc = uid_equal(found->save, one->save)
                 ? CKPT_ENOTFOUND
                 : copy_checkpoint(copied, &job->tool, &mended, is_base, job->progress);
        rc = rc == CKPT_ENOTFOUND ? fail(CKPT_EIO, "%s", cause.message) : rc;
    }
    ckpt_list_free(now);
    return rc;
}

static void note_damaged(syncer *job, const listed *one, int status)
{
    job->damaged++;
    failure_keep(&job->first_damage, status);
    add_row(job, "damaged", one, 0);
}

/* Damage and removal at the source concern one checkpoint, so the sync goes on. */
static int copy_one(syncer *job, const listed *one, bool is_base)
{
    uint64_t before = job->progress->written_bytes;
    bool copied;
    int rc = copy_current(&copied, job, one, is_base);
    if (rc == CKPT_ECORRUPT) {
        note_damaged(job, one, rc);
    } else if (rc == CKPT_ENOTFOUND) {
        add_row(job, "skipped", one, 0);
    } else if (rc != CKPT_OK) {
        return fail_within(rc, "copying %s to %s", listed_label(one).text,
                           store_address(job->tool.to));
    } else if (copied) {
        add_row(job, "copied", one, job->progress->written_bytes - before);
    }
    return CKPT_OK;
}

/* Gives the checkpoint's base if the source has it and the destination has never had it. */
static int find_missing_base(ckpt_list **base, const syncer *job, const listed *one)
{
    *base = NULL;
    if (!one->info.base)
        return CKPT_OK;
    ckpt_list *there = NULL;
    int rc = list_resolve(&there, job->tool.to, one->info.base, NULL, CKPT_LIST_REMOVED);
    if (rc == CKPT_OK && there->checkpoints.items->info.state == CKPT_STATE_REMOVED)
        store_warn(job->tool.to, "%s has removed %s, the base of %s", store_address(job->tool.to),
                   listed_label(there->checkpoints.items).text, listed_label(one).text);
    ckpt_list_free(there);
    if (rc == CKPT_ENOTFOUND)
        rc = list_resolve(base, job->tool.from, one->info.base, NULL, 0);
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* A base goes before what needs it, and a base's base before that. */
static int copy_with_bases(syncer *job, const listed *one, bool is_base)
{
    ckpt_list *base;
    TRY(find_missing_base(&base, job, one));
    int rc = base ? copy_with_bases(job, base->checkpoints.items, true) : CKPT_OK;
    ckpt_list_free(base);
    return rc == CKPT_OK ? copy_one(job, one, is_base) : rc;
}

static int sync_weights(const pairing *pair, listed *one)
{
    syncer *job = pair->job;
    const listed *there = map_get(&pair->known, &one->said.facts.id, sizeof(uid));
    if (one->info.state == CKPT_STATE_REMOVED)
        return there || one->attachments.count == 0 ? CKPT_OK : add_tombstone(pair, one);
    if (there && there->info.state == CKPT_STATE_REMOVED)
        add_row(job, "skipped", one, 0);
    /* Whoever asked for the sync may be about to delete the source. */
    if (there && there->info.state == CKPT_STATE_DAMAGED && job->report)
        note_damaged(job, one,
                     fail(CKPT_ECORRUPT,
                          "%s is damaged in %s: mend it with `chunkpoint repair --from`",
                          listed_label(one).text, store_address(job->tool.to)));
    if (there || (job->wants && !job->wants(job->arg, one)))
        return CKPT_OK;
    TRY(copy_with_bases(job, one, false));
    return job->tried ? job->tried(job->arg) : CKPT_OK;
}

static int sync_attachments(const pairing *pair, listed *owner)
{
    if (owner->attachments.count == 0)
        return CKPT_OK;
    VEC_EACH (one, &pair->here->checkpoints) {
        const summary *facts = &one->said.facts;
        if (*facts->attachment && uid_equal(facts->parent, owner->said.facts.id) &&
            strcmp(facts->attachment, UNFINISHED_COPY) != 0 &&
            !map_get(&pair->known, &facts->id, sizeof facts->id))
            TRY(copy_one(pair->job, one, false));
    }
    return CKPT_OK;
}

static int each_checkpoint(const pairing *pair, int (*visit)(const pairing *pair, listed *one))
{
    const syncer *job = pair->job;
    size_t count = pair->here->checkpoints.count;
    for (size_t i = 0; i < count; i++) {
        listed *one = &pair->here->checkpoints.items[job->newest_first ? count - 1 - i : i];
        if (!*one->said.facts.attachment &&
            (!job->only || uid_equal(*job->only, one->said.facts.id)))
            TRY(visit(pair, one));
    }
    return CKPT_OK;
}

static int sync_pair(pairing *pair, const char *run)
{
    syncer *job = pair->job;
    unsigned flags = CKPT_LIST_REMOVED | LIST_ATTACHMENTS;
    TRY(list_run(&pair->here, job->tool.from, run, flags, &job->progress->cancel));
    TRY(list_run(&pair->there, job->tool.to, run, flags, &job->progress->cancel));
    VEC_EACH (one, &pair->there->checkpoints)
        TRY(map_put(&pair->known, &one->said.facts.id, sizeof(uid), one));
    TRY(each_checkpoint(pair, drop_stale_tags));
    /* Metrics and tags go first, because each commit there applies retention by them. */
    TRY(each_checkpoint(pair, update_notes));
    TRY(each_checkpoint(pair, sync_weights));
    TRY(each_checkpoint(pair, sync_attachments));
    /* What was found there already may be the last record of a copy that was killed. */
    return log_look_synced(&job->tool.to->log, NULL, NULL, &job->progress->cancel);
}

int sync_run(syncer *job, const char *run)
{
    pairing pair = {.job = job};
    int rc = sync_pair(&pair, run);
    map_free(&pair.known);
    ckpt_list_free(pair.here);
    ckpt_list_free(pair.there);
    return rc;
}

typedef struct policy_reading {
    stored_policy *out;
    const char *run;
    arena *memory;
} policy_reading;

static int look_at_policy(void *arg, state *now)
{
    const policy_reading *job = arg;
    run_state *run;
    TRY(state_find_run(&run, now, job->run));
    if (!run)
        return CKPT_OK;
    job->out->run_exists = true;
    job->out->has_checkpoints = run->checkpoints.count > 0;
    return policy_copy(&job->out->rules, run->rules.rules, run->rules.count, job->memory);
}

int sync_read_policy(stored_policy *out, ckpt_store *store, const char *run, arena *memory,
                     const cancel_flag *cancel)
{
    *out = (stored_policy){0};
    return log_look(&store->log, look_at_policy, &(policy_reading){out, run, memory}, cancel);
}

/* ---- ckpt_store_sync ---- */

typedef struct selected {
    const char *run;
    uid only;    /* zero for the whole run */
    bool is_new; /* the destination had no checkpoint of the run */
} selected;

typedef struct syncing {
    syncer job;
    arena memory;
    VEC(const char *) addresses;
    VEC(selected) selection;
} syncing;

static int select_run(syncing *all, const char *run, uid only)
{
    const char *name = arena_strdup(&all->memory, run);
    return name ? VEC_PUSH(&all->selection, (selected){.run = name, .only = only}) : CKPT_ENOMEM;
}

/* Every name is checked before anything is written. */
static int look_at_selection(void *arg, state *now)
{
    syncing *all = arg;
    VEC_EACH (address, &all->addresses) {
        resolved found = {0};
        if (strchr(*address, '@'))
            TRY(refs_resolve(&found, now, *address, store_ref_flags(all->job.tool.from, 0)));
        else
            TRY(refs_find_run(&found.run, now, *address));
        TRY(select_run(all, found.run->name, found.saved ? found.saved->facts.id : (uid){0}));
    }
    for (size_t i = 0; all->addresses.count == 0 && i < now->runs.count; i++)
        TRY(select_run(all, now->runs.items[i]->run.name, (uid){0}));
    return CKPT_OK;
}

/* Before anything is copied, since a base may arrive ahead of its run's turn. */
static int look_for_new_runs(void *arg, state *now)
{
    syncing *all = arg;
    VEC_EACH (each, &all->selection) {
        run_state *run;
        TRY(state_find_run(&run, now, each->run));
        each->is_new = !run || run->checkpoints.count == 0;
    }
    return CKPT_OK;
}

static bool is_last_of_its_run(const syncing *all, const selected *one)
{
    const selected *end = all->selection.items + all->selection.count;
    for (const selected *later = one + 1; uid_is_set(one->only) && later < end; later++)
        if (strcmp(later->run, one->run) == 0)
            return false;
    return true;
}

/* It comes after the checkpoints, so that a first sync copies them all, whatever a prune would do.
 * A run that had checkpoints there and no rule keeps everything, as an archive does: given a
 * policy, it would lose them at its next commit. */
static int carry_policy(syncing *all, const selected *one)
{
    const copier *tool = &all->job.tool;
    stored_policy here, there;
    TRY(sync_read_policy(&here, tool->from, one->run, &all->memory, &all->job.progress->cancel));
    TRY(sync_read_policy(&there, tool->to, one->run, &all->memory, &all->job.progress->cancel));
    if (policy_equal(here.rules, there.rules))
        return CKPT_OK;
    if (there.rules.count == 0 && one->is_new)
        return ckpt_store_set_policy(tool->to, one->run, here.rules.rules, here.rules.count);
    store_warn(tool->to, "run \"%s\" %s in %s, until `chunkpoint policy` changes that", one->run,
               there.rules.count ? "has a policy of its own" : "keeps everything",
               store_address(tool->to));
    return CKPT_OK;
}

static int run_sync(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "run",        "step",
                                          "id",     "attachment", "sent_bytes"};
    syncing *all = arg;
    syncer *job = &all->job;
    job->progress = op_meter(op);
    TRY(op_new_report(&job->report, op, columns, COUNT_OF(columns)));
    TRY(log_look(&job->tool.from->log, look_at_selection, all, &job->progress->cancel));
    TRY(store_prepare_write(job->tool.to, &job->progress->cancel));
    TRY(log_look(&job->tool.to->log, look_for_new_runs, all, &job->progress->cancel));
    VEC_EACH (each, &all->selection) {
        job->only = uid_is_set(each->only) ? &each->only : NULL;
        TRY(sync_run(job, each->run));
        TRY(is_last_of_its_run(all, each) ? carry_policy(all, each) : CKPT_OK);
    }
    if (job->damaged <= 1)
        return failure_raise(&job->first_damage);
    return fail(CKPT_ECORRUPT, "%zu checkpoints were not copied; first, %s", job->damaged,
                job->first_damage.message);
}

static void release_sync(void *arg)
{
    syncing *all = arg;
    copier_free(&all->job.tool);
    ckpt_store_close(all->job.tool.from);
    ckpt_store_close(all->job.tool.to);
    VEC_FREE(&all->addresses);
    VEC_FREE(&all->selection);
    arena_free(&all->memory);
    mem_free(all);
}

int ckpt_store_sync(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                    const char *const *selection, size_t count)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(source));
    TRY(store_check(destination));
    TRY(copy_check_apart(source, destination));
    for (size_t i = 0; i < count; i++)
        REQUIRE(selection && selection[i]);
    syncing *all = mem_alloc(1, sizeof *all);
    if (!all)
        return CKPT_ENOMEM;
    copier_init(&all->job.tool, store_retain(source), store_retain(destination), NULL);
    for (size_t i = 0; i < count; i++) {
        const char *address = arena_strdup(&all->memory, selection[i]);
        if (!address || VEC_PUSH(&all->addresses, address) != CKPT_OK) {
            release_sync(all);
            return CKPT_ENOMEM;
        }
    }
    return op_start(op, run_sync, release_sync, all);
}
