/* Removing a checkpoint on request: from one store, or from its run's mirror too. The mirror goes
 * first, since a checkpoint that is left only there would come back with the next resume. */
#include "engine/admin/mirror_link.h"
#include "engine/state/refs.h"
#include "engine/store/change.h"
#include "engine/store/hold.h"
#include "engine/store/list.h"

#include <inttypes.h>

struct removal {
    ckpt_store *store;
    const char *address;
    unsigned flags;
    bool may_be_removed; /* already, so that only the mark is left to set */
    ckpt_list *found;    /* takes what the address names, unless it is NULL */
};

static int check_removable(const struct removal *removal, const struct state *state,
                           const struct resolved_ref *resolved)
{
    const struct summary *summary = &resolved->checkpoint->summary;
    if (state_is_base(state, summary->id))
        return fail(CKPT_ECONFLICT,
                    "%s@%" PRId64 " is the base of other checkpoints: remove those first",
                    resolved->run->name, summary->step);
    VEC_EACH (tag, &resolved->run->tags)
        if (uid_equal(tag->id, summary->id) && !(removal->flags & CKPT_REMOVE_TAGGED))
            return fail(CKPT_ECONFLICT,
                        "%s@%" PRId64
                        " is tagged \"%s\": delete the tag, or ask to remove tagged ones",
                        resolved->run->name, summary->step, tag->name);
    return CKPT_OK;
}

static int compose_remove(void *arg, struct state *state, struct record *record)
{
    const struct removal *removal = arg;
    struct resolved_ref resolved;
    TRY(state_require_undamaged(state, "removing checkpoints"));
    int rc = refs_resolve(
        &resolved, state, removal->address,
        store_ref_flags(removal->store, removal->may_be_removed ? REF_REMOVED_TOO : 0));
    const struct checkpoint_state *held = rc == CKPT_ENOTFOUND && resolved.run
                                              ? refs_find_held(resolved.run, removal->address)
                                              : NULL;
    TRY(held ? CKPT_OK : rc);
    record->run = resolved.run->name;
    if (removal->found)
        TRY(list_add(removal->found, resolved.run, held ? held : resolved.checkpoint));
    if (held) {
        record->kind = RECORD_ABORT;
        record->save = held->references.save;
        record->status = CKPT_ECANCELED;
        record->message = "it was removed while it was held";
        return CKPT_OK;
    }
    record->kind = RECORD_REMOVE;
    record->discards = removal->flags & CKPT_REMOVE_EVERYWHERE;
    TRY(check_removable(removal, state, &resolved));
    return record_add_id(record, resolved.checkpoint->summary.id);
}

static int look_at_removal(void *arg, struct state *state)
{
    struct record unused = {0};
    int rc = compose_remove(arg, state, &unused);
    record_free(&unused);
    return rc;
}

static int attempt(struct removal *removal)
{
    return removal->found ? log_look(&removal->store->log, look_at_removal, removal, NULL)
                          : store_change(removal->store, compose_remove, removal, NULL);
}

/* With `found`, it only looks. */
static int remove_from(struct removal removal)
{
    int rc = attempt(&removal);
    if (rc != CKPT_ENOTFOUND)
        return rc;
    /* It may be a held save that no cleanup has recorded as one yet. */
    TRY(hold_named(removal.store, removal.address));
    return attempt(&removal);
}

/* One that has yet to arrive leaves a tombstone, so that no job or drain sends it later. */
static int remove_in_mirror(ckpt_store *mirror, const struct list_item *item, const char *address,
                            unsigned flags)
{
    TRY(item ? tombstone_add(mirror, &item->description, NULL) : CKPT_OK);
    int rc = remove_from((struct removal){mirror, address, flags, item != NULL, NULL});
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror %s", store_address(mirror));
}

static int remove_mirrored(struct removal here, const char *mirror_address)
{
    int rc = remove_from(here);
    bool is_everywhere = here.flags & CKPT_REMOVE_EVERYWHERE;
    TRY(rc == CKPT_ENOTFOUND && is_everywhere ? CKPT_OK : rc);
    if (!is_everywhere)
        return mirror_link_refuse_removal(refs_run_name(here.address).text, mirror_address);
    const struct list_item *item = here.found->checkpoints.items;
    if (item &&
        !(here.address = arena_format(&here.found->arena, "%s@%s", item->info.run, item->info.id)))
        return CKPT_ENOMEM;
    ckpt_store *mirror;
    TRY(mirror_link_open_for_removal(&mirror, here.store, mirror_address));
    struct failure result = {0};
    failure_keep(&result, remove_in_mirror(mirror, item, here.address, here.flags));
    ckpt_store_close(mirror);
    TRY(failure_raise(&result));
    if (!item)
        return CKPT_OK;
    /* A job that is running may have seen the mirror's record, and removed it here already. */
    return remove_from((struct removal){here.store, here.address, here.flags, true, NULL});
}

int ckpt_store_remove(ckpt_store *store, const char *address, unsigned flags)
{
    TRY(mirror_link_check_removal(flags));
    TRY(store_check(store));
    REQUIRE(address);
    struct removal removal = {.store = store, .address = address, .flags = flags};
    if (flags & CKPT_REMOVE_LOCAL_ONLY)
        return remove_from(removal);
    ckpt_list *found;
    TRY(list_new(&found));
    const char *mirror;
    int rc = mirror_link_read(&mirror, store, refs_run_name(address).text, &found->arena);
    removal.found = rc == CKPT_OK && mirror ? found : NULL;
    if (rc == CKPT_OK)
        rc = mirror ? remove_mirrored(removal, mirror) : remove_from(removal);
    ckpt_list_free(found);
    return rc;
}
