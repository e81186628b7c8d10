/* Reading and appending the records that tie a run to its mirror. */
#include "engine/admin/mirror_link.h"

#include "engine/store/change.h"
#include "engine/store/metadata.h"

#include <string.h>

struct mirror_link {
    const char *run, *address;
    const struct uid *diverged;
    size_t count;
    struct arena *arena;
    ckpt_store *store;
};

static int compose_link(void *arg, struct state *state, struct record *record)
{
    const struct mirror_link *link = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, link->run));
    for (size_t i = 0; i < link->count; i++) {
        const struct checkpoint_state *checkpoint = run_find(run, link->diverged[i]);
        if (checkpoint && checkpoint_exists(checkpoint) && !checkpoint->has_diverged)
            TRY(record_add_id(record, link->diverged[i]));
    }
    if (link->address && (!run->mirror || strcmp(run->mirror, link->address) != 0))
        record->mirror = link->address;
    if (record->mirror && run->mirror)
        store_warn(link->store, "run \"%s\" now has the mirror %s, and %s gets no more of it",
                   link->run, link->address, run->mirror);
    record->kind = record->mirror || record->id_count > 0 ? RECORD_MIRROR : RECORD_NONE;
    record->run = link->run;
    return CKPT_OK;
}

int mirror_link_write(ckpt_store *store, const char *run, const char *address,
                      const struct uid *diverged, size_t count)
{
    return store_append(store, compose_link,
                        &(struct mirror_link){run, address, diverged, count, NULL, store}, NULL);
}

static int look_at_link(void *arg, struct state *state)
{
    struct mirror_link *link = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, link->run));
    link->address = run->mirror ? arena_strdup(link->arena, run->mirror) : NULL;
    return run->mirror && !link->address ? CKPT_ENOMEM : CKPT_OK;
}

int mirror_link_read(const char **address, ckpt_store *store, const char *run, struct arena *arena)
{
    struct mirror_link link = {.run = run, .arena = arena};
    TRY(log_look(&store->log, look_at_link, &link, NULL));
    *address = link.address;
    return CKPT_OK;
}

static int open_with(ckpt_store **mirror, const ckpt_store *store, const char *address,
                     uint32_t must_exist)
{
    ckpt_store_options options = store->options;
    options.struct_size = sizeof options;
    options.flags = (options.flags & ~(uint32_t)CKPT_STORE_MUST_EXIST) | must_exist;
    int rc = ckpt_store_open(mirror, address, &options);
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror %s", address);
}

int mirror_link_open(ckpt_store **mirror, const ckpt_store *store, const char *address)
{
    return open_with(mirror, store, address, 0);
}

int mirror_link_open_for_removal(ckpt_store **mirror, const ckpt_store *store, const char *address)
{
    int rc = open_with(mirror, store, address, CKPT_STORE_MUST_EXIST);
    return rc == CKPT_ENOTFOUND
               ? fail(CKPT_EIO, "the mirror %s is not there: mount it, or remove only locally",
                      address)
               : rc;
}

int mirror_link_check_removal(unsigned flags)
{
    const unsigned where = CKPT_REMOVE_EVERYWHERE | CKPT_REMOVE_LOCAL_ONLY;
    TRY(flags_check(flags, CKPT_REMOVE_TAGGED | where));
    if ((flags & where) == where)
        return fail(CKPT_EINVAL, "a removal cannot be both everywhere and local only");
    return CKPT_OK;
}

int mirror_link_refuse_removal(const char *run, const char *mirror)
{
    return fail(CKPT_EINVAL,
                "run \"%s\" is mirrored to %s, where a resume would find what is removed here: say "
                "whether to remove it everywhere, or local only",
                run, mirror);
}

struct tombstone {
    struct description description;
    struct uid save; /* that is open for its metadata, or none */
    int64_t timeout_ms;
};

static int compose_begin(void *arg, struct state *state, struct record *record)
{
    (void)state;
    const struct tombstone *tombstone = arg;
    record->kind = RECORD_BEGIN;
    record->run = tombstone->description.run;
    record->save = tombstone->save;
    record->timeout_ms = tombstone->timeout_ms;
    return CKPT_OK;
}

/* It takes no generation that the run has yet to reach, so it fences nobody. */
static int compose_tombstone(void *arg, struct state *state, struct record *record)
{
    const struct tombstone *tombstone = arg;
    const struct description *description = &tombstone->description;
    const struct run_state *run;
    TRY(state_read_run(&run, state, description->run));
    bool is_open = state_find_open(state, tombstone->save);
    if (uid_is_set(tombstone->save) && !is_open)
        return fail(CKPT_ECONFLICT, "a cleanup or a removal has ended the copy meanwhile");
    record->save = is_open ? tombstone->save : record->nonce;
    record->run = description->run;
    if (run_find(run, description->summary.id)) {
        record->kind = is_open ? RECORD_ABORT : RECORD_NONE;
        return CKPT_OK;
    }
    record->kind = RECORD_COMMIT;
    record->description = *description;
    struct summary *summary = &record->description.summary;
    summary->new_bytes = 0;
    summary->share = (struct node_share){0};
    if (run->claims.count > 0)
        summary->generation = min_u64(summary->generation, run->generation);
    return record_add_id(record, summary->id);
}

int tombstone_add(ckpt_store *store, const struct description *description,
                  const cancel_flag *cancel)
{
    struct tombstone tombstone = {.description = *description,
                                  .timeout_ms = store->options.timeout_ms};
    tombstone.description.summary.has_metadata_object = false;
    if (*description->metadata && !store_is_dry(store)) {
        TRY(random_fill(&tombstone.save, sizeof tombstone.save));
        tombstone.save.bytes[0] = run_first_byte(description->run);
        TRY(store_append(store, compose_begin, &tombstone, cancel));
        TRY(metadata_put(&tombstone.description, store, tombstone.save, cancel));
    }
    return store_change(store, compose_tombstone, &tombstone, cancel);
}
