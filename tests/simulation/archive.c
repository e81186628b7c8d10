#include "tests/simulation/archive.h"

#include "tests/simulation/actors.h"
#include "tests/simulation/client.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <string.h>

static bool is_sync(const struct request *request)
{
    return request->kind == ASK_SYNC || request->kind == ASK_SYNC_WHOLE;
}

static bool has_checkpoints(int run)
{
    const struct manifest *manifest;
    for (size_t i = 0; (manifest = ledger_at(i)); i++)
        if (manifest->where == ARCHIVE && manifest->live &&
            manifest->first->request->target.run == run)
            return true;
    return false;
}

void archive_see_record(const struct record *record, const struct request *request)
{
    if ((record->kind == RECORD_COMMIT || record->kind == RECORD_REMOVE) && record->id_count > 0) {
        require(!is_sync(request) || request->force,
                "a sync removed a checkpoint, and was not to prune");
        tally(SYNC_PRUNES, is_sync(request));
    }
    if (record->sets_policy && is_sync(request))
        require(request->kind == ASK_SYNC_WHOLE && !has_checkpoints(run_number(record->run)),
                "a sync gave a policy to checkpoints that had none");
    tally(SYNC_RESTORES, record->replaces);
}

void archive_see_removal(const char *key)
{
    const struct manifest *manifest;
    for (size_t i = 0; (manifest = ledger_at(i)); i++)
        require(manifest->where != ARCHIVE || !manifest->live || !manifest_needs(manifest, key),
                "%s was deleted, and the archive needs it", key);
}

static bool was_live_throughout(int number, struct horizon since)
{
    bool live = true;
    for (uint64_t at = since.record; at <= model_last_record(); at++)
        live &= model_at(at)->live[number];
    return live;
}

static bool has_tag(const ckpt_info *info, int tag)
{
    for (size_t i = 0; i < info->tag_count; i++)
        if (tag_number(info->tags[i]) == tag)
            return true;
    return false;
}

/* The copy has a loss that the source has had since, and each tag that it has had throughout. */
static void check_labels(const ckpt_info *info, int number, struct horizon since)
{
    int run = run_number(info->run);
    bool has_loss = false, kept_tag[TAGS] = {true, true};
    for (uint64_t at = since.record; at <= model_last_record(); at++) {
        has_loss |= model_at(at)->loss[number] == info->metrics[0].value;
        for (int tag = 0; tag < TAGS; tag++)
            kept_tag[tag] &= model_at(at)->tagged[run][tag] == number;
    }
    require(has_loss, "a sync left an old metric");
    for (int tag = 0; tag < TAGS; tag++)
        require(!kept_tag[tag] || has_tag(info, tag), "a sync dropped a tag");
}

/* What the archive has itself removed comes back only if it is named. */
static void check_delivered(ckpt_store *archive, const struct request *request, int number,
                            struct horizon since)
{
    const struct checkpoint_summary *source = model_checkpoint(number);
    const struct manifest *copy = ledger_live(ARCHIVE, source->id);
    struct address name = address_by_id(source->stored);
    if (!copy) {
        require(source->stored->first->was_removed[ARCHIVE] &&
                    (request->kind == ASK_SYNC_WHOLE || request->force || store_is_troubled()),
                "a sync succeeded without %s", name.text);
        return;
    }
    require(manifest_is_whole(copy, ARCHIVE), "a sync succeeded, and %s lacks bytes", name.text);
    tally(request->kind == ASK_SYNC ? NAMED_SYNC : WHOLE_SYNC, true);
    ckpt_list *list;
    if (succeeds("resolve", ckpt_store_resolve(&list, archive, name.text, 0), 0))
        check_labels(ckpt_list_get(list, 0), number, since);
    ckpt_list_free(list);
    check_loads_as(archive, name, copy);
}

static void sync_something(ckpt_store *home, ckpt_store *archive, struct request *request)
{
    int named = one_in(3) ? any_checkpoint() : NONE;
    int run = named ? model_checkpoint(named)->save->target.run : one_in(4);
    bool everything = !named && one_in(2);
    request->kind = named ? ASK_SYNC : ASK_SYNC_WHOLE;
    request->force = one_in(3);
    struct address name = address_of((struct ref){named ? BY_ID : BY_LATEST, run, named});
    const char *selection = named ? name.text : run_names[run];
    ckpt_sync_options options = {sizeof options, request->force ? CKPT_SYNC_PRUNE : 0, NULL};
    struct horizon since = client_horizon();
    ckpt_op *op;
    int rc = client_finish(
        ckpt_store_sync_with(&op, home, archive, &selection, !everything, &options), &op);
    if (!succeeds("sync", rc,
                  (everything ? 0 : NOT_FOUND) | (store_is_troubled() ? CONFLICT : 0) |
                      damage_in_run(0, since) | damage_in_run(1, since)))
        return;
    for (int number = 1; number <= model_checkpoint_count(); number++) {
        bool selected = named ? number == named
                              : everything || model_checkpoint(number)->save->target.run == run;
        if (selected && was_live_throughout(number, since) && !process_self()->dead)
            check_delivered(archive, request, number, since);
    }
}

static void meddle(ckpt_store *archive, struct request *request)
{
    const struct file *pack = site_any(ARCHIVE, "/pack-");
    ckpt_rule rules[3];
    int number = any_checkpoint();
    if (pack && one_in(2)) {
        world_trace("! deleted", pack->key.text, 0);
        site_drop(ARCHIVE, pack->key.text);
    } else if (number && one_in(2)) {
        request->kind = ASK_REMOVE;
        struct address name = address_by_id(model_checkpoint(number)->stored);
        succeeds("remove", ckpt_store_remove(archive, name.text, 0), NOT_FOUND | CONFLICT);
    } else {
        request->kind = ASK_POLICY;
        size_t count = rules_of(rules, any_policy());
        succeeds("set policy", ckpt_store_set_policy(archive, run_names[0], rules, count), 0);
    }
}

void *act_as_archivist(void *arg)
{
    (void)arg;
    actor_idle(500);
    ckpt_store *home = client_open(HOME, one_in(2) ? CKPT_STORE_READ_ONLY : 0);
    ckpt_store *archive = home ? client_open(ARCHIVE, 0) : NULL;
    for (uint64_t left = 2 + random_below(3); archive && left > 0 && !process_self()->dead;
         left--) {
        actor_idle(200);
        sync_something(home, archive, process_self()->asking = request_new());
        if (!one_in(4))
            meddle(archive, process_self()->asking = request_new());
    }
    ckpt_store_close(archive);
    ckpt_store_close(home);
    return NULL;
}
