/* Changes that take one record each: metrics, tags and removals. */
#include "engine/state/refs.h"
#include "engine/store/change.h"
#include "engine/store/hold.h"

#include <inttypes.h>
#include <stdio.h>

struct edit {
    ckpt_store *store;
    const char *address;
    const char *name; /* of a tag or an attachment */
    unsigned flags;
    struct metric_set metrics;
    char run_to_prune[CKPT_MAX_LABEL_BYTES + 1];
};

/* Resolves the address, and aims the record at that checkpoint. */
static int aim(struct resolved_ref *found, const struct edit *job, struct state *now,
               struct record *change, enum record_kind kind, unsigned flags)
{
    TRY(refs_resolve(found, now, job->address, store_ref_flags(job->store, flags)));
    change->kind = kind;
    change->run = found->run->name;
    return record_add_id(change, found->saved->facts.id);
}

static int make_edit(struct edit *job, log_compose_fn compose)
{
    const char *address = job->address;
    TRY(store_check(job->store));
    REQUIRE(address);
    return store_change(job->store, compose, job, NULL);
}

static int compose_metrics(void *arg, struct state *now, struct record *change)
{
    struct edit *job = arg;
    struct resolved_ref found;
    change->metrics = job->metrics;
    TRY(aim(&found, job, now, change, RECORD_UPDATE, REF_REMOVED_TOO));
    bool ends_hold = false;
    for (size_t i = 0; i < job->metrics.count; i++)
        ends_hold |= policy_holds_for(found.run->rules, job->metrics.items[i].name);
    snprintf(job->run_to_prune, sizeof job->run_to_prune, "%s", ends_hold ? found.run->name : "");
    return CKPT_OK;
}

/* The run may never commit again. Only a hold asks for this: without one, the first score would
 * let the policy remove all that have yet to be scored. The metric is stored whatever happens. */
static void prune_after_hold(ckpt_store *store, const char *run)
{
    ckpt_table *verdicts;
    if (ckpt_store_prune(&verdicts, store, run, 0) != CKPT_OK)
        store_warn(store, "the metric is stored, but the policy was not applied: %s",
                   ckpt_error_message());
    ckpt_table_free(verdicts);
}

int ckpt_store_set_metrics(ckpt_store *store, const char *address, const ckpt_metric *metrics,
                           size_t count)
{
    struct arena memory = {0};
    struct edit job = {.store = store, .address = address};
    int rc = metrics_copy(&job.metrics, metrics, count, &memory);
    if (rc == CKPT_OK)
        rc = make_edit(&job, compose_metrics);
    if (rc == CKPT_OK && *job.run_to_prune)
        prune_after_hold(store, job.run_to_prune);
    arena_free(&memory);
    return rc;
}

static int compose_tag(void *arg, struct state *now, struct record *change)
{
    struct edit *job = arg;
    struct resolved_ref found;
    change->tags = (struct label_list){&job->name, 1};
    return aim(&found, job, now, change, RECORD_UPDATE, 0);
}

int ckpt_store_tag(ckpt_store *store, const char *address, const char *tag)
{
    TRY(tag_check(tag));
    return make_edit(&(struct edit){.store = store, .address = address, .name = tag}, compose_tag);
}

static int compose_untag(void *arg, struct state *now, struct record *change)
{
    struct edit *job = arg;
    struct resolved_ref found;
    TRY(aim(&found, job, now, change, RECORD_UPDATE, 0));
    change->untags = (struct label_list){&job->name, 1};
    const struct run_tag *known = run_find_tag(found.run, job->name);
    if (!known)
        return refs_fail_unknown(found.run, job->name, "is not a tag");
    if (!uid_equal(known->id, found.saved->facts.id))
        return fail(CKPT_ENOTFOUND, "the tag \"%s\" is on step %" PRId64 ", not on %s", job->name,
                    run_find(found.run, known->id)->facts.step, job->address);
    return CKPT_OK;
}

int ckpt_store_untag(ckpt_store *store, const char *address, const char *tag)
{
    TRY(tag_check(tag));
    return make_edit(&(struct edit){.store = store, .address = address, .name = tag},
                     compose_untag);
}

static int compose_remove(void *arg, struct state *now, struct record *change)
{
    const struct edit *job = arg;
    struct resolved_ref found = {0};
    TRY(state_require_whole(now, "removing checkpoints"));
    int rc = aim(&found, job, now, change, RECORD_REMOVE, 0);
    const struct checkpoint_state *held =
        rc == CKPT_ENOTFOUND && found.run ? refs_find_held(found.run, job->address) : NULL;
    if (held) {
        change->kind = RECORD_ABORT;
        change->run = found.run->name;
        change->save = held->held.save;
        change->status = CKPT_ECANCELED;
        change->message = "it was removed while it was held";
        return CKPT_OK;
    }
    TRY(rc);
    const struct summary *facts = &found.saved->facts;
    if (state_is_base(now, facts->id))
        return fail(CKPT_ECONFLICT,
                    "%s@%" PRId64 " is the base of other checkpoints: remove those first",
                    found.run->name, facts->step);
    VEC_EACH (each, &found.run->tags)
        if (uid_equal(each->id, facts->id) && !(job->flags & CKPT_REMOVE_TAGGED))
            return fail(CKPT_ECONFLICT, "%s@%" PRId64 " is tagged \"%s\": delete the tag first",
                        found.run->name, facts->step, each->name);
    return CKPT_OK;
}

int ckpt_store_remove(ckpt_store *store, const char *address, unsigned flags)
{
    TRY(flags_check(flags, CKPT_REMOVE_TAGGED));
    struct edit job = {.store = store, .address = address, .flags = flags};
    int rc = make_edit(&job, compose_remove);
    if (rc != CKPT_ENOTFOUND)
        return rc;
    /* It may be a held save that no cleanup has recorded as one yet. */
    TRY(hold_named(store, address));
    return make_edit(&job, compose_remove);
}

static int compose_detach(void *arg, struct state *now, struct record *change)
{
    const struct edit *job = arg;
    struct resolved_ref found;
    TRY(state_require_whole(now, "removing attachments"));
    TRY(aim(&found, job, now, change, RECORD_REMOVE, REF_REMOVED_TOO));
    TRY(refs_find_attachment(&found, job->name));
    change->ids[0] = found.saved->facts.id;
    return CKPT_OK;
}

int ckpt_store_detach(ckpt_store *store, const char *address, const char *name)
{
    REQUIRE(name);
    return make_edit(&(struct edit){.store = store, .address = address, .name = name},
                     compose_detach);
}
