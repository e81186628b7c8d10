/* Changes that take one log record each: metrics, tags, and removing an attachment. */
#include "engine/state/refs.h"
#include "engine/store/change.h"

#include <inttypes.h>
#include <stdio.h>

struct edit {
    ckpt_store *store;
    const char *address;
    const char *name; /* of a tag or an attachment */
    struct metric_set metrics;
    char run_to_prune[CKPT_MAX_LABEL_BYTES + 1];
};

/* Resolves the address, and names that checkpoint in the record. */
static int address_record(struct resolved_ref *resolved, const struct edit *edit,
                          struct state *state, struct record *record, enum record_kind kind,
                          unsigned flags)
{
    TRY(refs_resolve(resolved, state, edit->address, store_ref_flags(edit->store, flags)));
    record->kind = kind;
    record->run = resolved->run->name;
    return record_add_id(record, resolved->checkpoint->summary.id);
}

static int make_edit(struct edit *edit, log_compose_fn compose)
{
    const char *address = edit->address;
    TRY(store_check(edit->store));
    REQUIRE(address);
    return store_change(edit->store, compose, edit, NULL);
}

static int compose_metrics(void *arg, struct state *state, struct record *record)
{
    struct edit *edit = arg;
    struct resolved_ref resolved;
    record->metrics = edit->metrics;
    TRY(address_record(&resolved, edit, state, record, RECORD_UPDATE,
                       REF_REMOVED_TOO | REF_HELD_SHARE_TOO));
    bool ends_hold = false;
    for (size_t i = 0; i < edit->metrics.count; i++)
        ends_hold |= policy_holds_for(resolved.run->policy, edit->metrics.items[i].name);
    snprintf(edit->run_to_prune, sizeof edit->run_to_prune, "%s",
             ends_hold ? resolved.run->name : "");
    return CKPT_OK;
}

/* The run may never commit again. Only a hold asks for this: without one, the first score would
 * let the policy remove all that have yet to be scored. The metric is stored whatever happens. */
static void prune_after_hold(ckpt_store *store, const char *run)
{
    ckpt_table *decisions;
    if (ckpt_store_prune(&decisions, store, run, 0) != CKPT_OK)
        store_warn(store, "the metric is stored, but the policy was not applied: %s",
                   ckpt_error_message());
    ckpt_table_free(decisions);
}

int ckpt_store_set_metrics(ckpt_store *store, const char *address, const ckpt_metric *metrics,
                           size_t count)
{
    struct arena arena = {0};
    struct edit edit = {.store = store, .address = address};
    int rc = metrics_copy(&edit.metrics, metrics, count, &arena);
    if (rc == CKPT_OK)
        rc = make_edit(&edit, compose_metrics);
    if (rc == CKPT_OK && *edit.run_to_prune)
        prune_after_hold(store, edit.run_to_prune);
    arena_free(&arena);
    return rc;
}

static int compose_tag(void *arg, struct state *state, struct record *record)
{
    struct edit *edit = arg;
    struct resolved_ref resolved;
    record->tags = (struct label_list){&edit->name, 1};
    return address_record(&resolved, edit, state, record, RECORD_UPDATE, 0);
}

int ckpt_store_tag(ckpt_store *store, const char *address, const char *tag)
{
    TRY(tag_check(tag));
    return make_edit(&(struct edit){.store = store, .address = address, .name = tag}, compose_tag);
}

static int compose_untag(void *arg, struct state *state, struct record *record)
{
    struct edit *edit = arg;
    struct resolved_ref resolved;
    TRY(address_record(&resolved, edit, state, record, RECORD_UPDATE, 0));
    record->untags = (struct label_list){&edit->name, 1};
    const struct run_tag *tag = run_find_tag(resolved.run, edit->name);
    if (!tag)
        return refs_fail_unknown(resolved.run, edit->name, "is not a tag");
    if (!uid_equal(tag->id, resolved.checkpoint->summary.id))
        return fail(CKPT_ENOTFOUND, "the tag \"%s\" is on step %" PRId64 ", not on %s", edit->name,
                    run_find(resolved.run, tag->id)->summary.step, edit->address);
    return CKPT_OK;
}

int ckpt_store_untag(ckpt_store *store, const char *address, const char *tag)
{
    TRY(tag_check(tag));
    return make_edit(&(struct edit){.store = store, .address = address, .name = tag},
                     compose_untag);
}

static int compose_detach(void *arg, struct state *state, struct record *record)
{
    const struct edit *edit = arg;
    struct resolved_ref resolved;
    TRY(state_require_undamaged(state, "removing attachments"));
    TRY(address_record(&resolved, edit, state, record, RECORD_REMOVE, REF_REMOVED_TOO));
    TRY(refs_find_attachment(&resolved, edit->name));
    record->ids[0] = resolved.checkpoint->summary.id;
    return CKPT_OK;
}

int ckpt_store_detach(ckpt_store *store, const char *address, const char *name)
{
    REQUIRE(name);
    return make_edit(&(struct edit){.store = store, .address = address, .name = name},
                     compose_detach);
}
