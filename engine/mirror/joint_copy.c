/* Leading and following a copy that many ranks write. */
#include "engine/mirror/joint_copy.h"

#include "engine/mirror/delivery.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/ranks/collect_parts.h"
#include "engine/store/damage.h"
#include "engine/store/lease.h"
#include "engine/store/lookup.h"
#include "engine/sync/dry_copy.h"

enum {
    PATIENCE_MS = 15 * 1000,
    LEASE_MS = 60 * 1000
};

int64_t joint_patience_ms(const ckpt_store *mirror)
{
    return (int64_t)min_u64((uint64_t)mirror->options.timeout_ms, PATIENCE_MS);
}

/* One rank's side of one copy. */
struct joint_save {
    struct joint_copy *joint;
    struct arena arena;
    struct transaction transaction;
    ckpt_list *own;                  /* what this rank's disk has of the checkpoint */
    ckpt_list *delivered;            /* what the mirror had of it at the begin */
    ckpt_list *previous;             /* as in copy_turn */
    struct manifest_reader manifest; /* of `own`, on rank 0 */
    size_t missing;                  /* parts, when rank 0 last heard of the others */
    int64_t heard_ms;
};

static int begin_save(struct joint_save *save, struct joint_copy *joint)
{
    *save = (struct joint_save){.joint = joint};
    save->transaction = (struct transaction){
        .store = joint->copier->to, .meter = joint->meter, .request.arena = &save->arena};
    TRY(list_new(&save->delivered));
    return list_new(&save->previous);
}

static void free_save(struct joint_save *save)
{
    manifest_reader_close(&save->manifest);
    transaction_free(&save->transaction);
    ckpt_list_free(save->own);
    ckpt_list_free(save->delivered);
    ckpt_list_free(save->previous);
    arena_free(&save->arena);
}

static int find_own(struct joint_save *save, const char *run, struct uid id)
{
    return list_stored(&save->own, save->joint->copier->from, run, id, &save->joint->meter->cancel);
}

static bool has_to_send(const struct joint_save *save)
{
    const struct list_item *own = save->own->checkpoints.items;
    return own && !deliveries_find(save->delivered, own->description.summary.share);
}

static int send_own_parts(struct joint_save *save)
{
    const struct uploaders *uploaders = save->joint->uploaders;
    struct copy_turn turn = {uploaders->rank, uploaders->place, uploaders->peers,
                             save->previous->checkpoints.items};
    return copy_parts(&save->transaction, save->joint->copier, save->own->checkpoints.items, &turn);
}

static int look_at_deliveries(void *arg, struct state *state)
{
    struct joint_save *save = arg;
    const struct description *description = &save->transaction.request.description;
    const struct run_state *run;
    TRY(state_read_run(&run, state, description->run));
    return deliveries_list(save->delivered, run, description->summary.id,
                           save->transaction.reuse_set.began_at);
}

/* ---- Rank 0 ---- */

static int check_others(void *arg, size_t missing)
{
    struct joint_save *save = arg;
    struct joint_copy *joint = save->joint;
    const struct save_request *request = &save->transaction.request;
    if (joint->uploaders->is_drain)
        return fail(CKPT_ECORRUPT,
                    "another node's share has been lost there: drain that node again");
    bool is_heard = false;
    if (joint->check_source)
        TRY(joint->check_source(joint->arg, &is_heard, request->description.summary.id));
    is_heard |= missing != save->missing;
    save->missing = missing;
    int64_t patience_ms = joint_patience_ms(joint->copier->to), now = clock_steady_ms();
    if (!is_heard && now - save->heard_ms >= patience_ms / 2) {
        struct map leased = {0};
        int rc = lease_list(&leased, joint->copier->to->storage, &joint->meter->cancel);
        is_heard = map_get(&leased, &request->save, sizeof request->save) != NULL;
        map_free(&leased);
        TRY(rc);
    }
    save->heard_ms = is_heard ? now : save->heard_ms;
    if (now - save->heard_ms < patience_ms)
        return CKPT_OK;
    return fail(CKPT_ETIMEDOUT, "no rank has been sending for %.1f s", (double)patience_ms / 1e3);
}

static int write_and_commit(struct joint_save *save, size_t part_count)
{
    struct transaction *transaction = &save->transaction;
    TRY(log_look_from(&transaction->store->log, 0, look_at_deliveries, save, NULL));
    TRY(has_to_send(save) ? send_own_parts(save) : CKPT_OK);
    /* A job tries again, with that node's help. A drain can only go on to the next checkpoint. */
    VEC_EACH (delivery, &save->delivered->checkpoints)
        TRY(delivery_adopt(transaction, delivery,
                           save->joint->uploaders->is_drain ? CKPT_ECORRUPT : CKPT_EIO));
    struct assembly assembly;
    int rc = assembly_begin(&assembly, transaction->request.save, &transaction->request.description,
                            part_count);
    if (rc == CKPT_OK) {
        rc = collect_parts(transaction, &assembly,
                           &(struct part_wait){.check = check_others, .arg = save});
        save->joint->others_failed = rc != CKPT_OK && rc != CKPT_ECANCELED;
    }
    if (rc == CKPT_OK && (rc = assembly_finish(&assembly)) == CKPT_OK)
        rc = transaction_commit(transaction, &assembly);
    assembly_free(&assembly);
    return rc;
}

/* The log has neither a checkpoint's metadata nor the tags of a held share. */
static int describe_from_root(size_t *part_count, struct joint_save *save,
                              const struct list_item *item)
{
    const struct list_item *own = save->own->checkpoints.items;
    struct description *description = &save->transaction.request.description;
    *part_count = description->summary.share.part_count;
    description->summary.share = (struct node_share){0};
    if (!own)
        return *part_count > 0 ? CKPT_OK : list_item_fail_gone(item);
    ckpt_store *disk = save->joint->copier->from;
    int rc = manifest_reader_open(&save->manifest, disk->storage, own->save, &own->root,
                                  &save->joint->meter->cancel);
    TRY(rc == CKPT_ECORRUPT ? damage_report(disk, own, NULL, 0, true) : rc);
    const struct root *root = &save->manifest.root;
    *part_count = root->part_count;
    description->metadata = root->description.metadata;
    description->tags = item->is_held ? root->description.tags : description->tags;
    return CKPT_OK;
}

static int lead(bool *copied, struct joint_save *save, const struct list_item *item,
                const struct copy_options *options)
{
    struct transaction *transaction = &save->transaction;
    struct uid id = item->description.summary.id;
    size_t part_count;
    TRY(find_own(save, item->description.run, id));
    TRY(copy_describe(&transaction->request, item, options));
    TRY(describe_from_root(&part_count, save, item));
    if (store_is_dry(transaction->store)) /* its shares were counted as they were delivered */
        return dry_copy(copied, NULL, transaction->store, NULL, &transaction->request, NULL, NULL);
    transaction->request.order = (struct joint_order){id, save->joint->uploaders->job};
    int rc = transaction_begin(transaction, &save->joint->copier->cache);
    if (rc == CKPT_OK && transaction->state == TRANSACTION_OPEN)
        rc = write_and_commit(save, part_count);
    return transaction_end(transaction, rc);
}

int joint_lead(bool *copied, struct joint_copy *joint, const struct list_item *item,
               const struct copy_options *options)
{
    struct joint_save save;
    joint->others_failed = *copied = false;
    int rc = begin_save(&save, joint);
    if (rc == CKPT_OK)
        rc = lead(copied, &save, item, options);
    *copied |= save.transaction.state == TRANSACTION_COMMITTED;
    free_save(&save);
    return rc == CKPT_EEXISTS ? CKPT_OK : rc; /* another process copied it meanwhile */
}

/* ---- The other ranks ---- */

static int take_order(struct joint_save *save, struct state *state, const struct open_save *open)
{
    struct transaction *transaction = &save->transaction;
    struct description *description = &transaction->request.description;
    description->summary.id = open->order.checkpoint;
    if (!(description->run = arena_strdup(&save->arena, open->run)))
        return CKPT_ENOMEM;
    TRY(reuse_set_build(&transaction->reuse_set, state, open->began_at,
                        &save->joint->copier->cache));
    const struct run_state *run;
    TRY(state_read_run(&run, state, open->run));
    const struct checkpoint_state *latest = run_last(run, true);
    if (transaction->reuse_set.live_count == 0 && latest &&
        latest->references.since < open->began_at)
        TRY(list_add(save->previous, run, latest));
    return look_at_deliveries(save, state);
}

/* An earlier one may still be open, if rank 0 could not abort it. */
static int look_for_order(void *arg, struct state *state)
{
    struct joint_save *save = arg;
    const struct open_save *last = NULL;
    VEC_EACH (open, &state->open)
        if (uid_equal(open->order.job, save->joint->uploaders->job) &&
            (!last || open->began_at > last->began_at))
            last = open;
    if (!last)
        return CKPT_OK;
    save->transaction.request.save = last->save;
    return uid_equal(last->save, save->joint->served) ? CKPT_OK : take_order(save, state, last);
}

/* A disk that lacks the checkpoint may be about to have it, so the next look tries again. */
static int do_turn(struct joint_save *save)
{
    struct joint_copy *joint = save->joint;
    const struct save_request *request = &save->transaction.request;
    TRY(find_own(save, request->description.run, request->description.summary.id));
    if (!has_to_send(save))
        return CKPT_OK;
    struct heartbeat lease;
    struct uid reader;
    TRY(random_fill(&reader, sizeof reader));
    TRY(heartbeat_start(
        &lease, joint->copier->to->storage, request->save, reader,
        (int64_t)min_u64((uint64_t)joint->copier->to->options.timeout_ms, LEASE_MS)));
    joint->served = request->save;
    transaction_learn_begin(&save->transaction);
    struct failure result = {0};
    failure_keep(&result, send_own_parts(save));
    heartbeat_stop(&lease);
    workspace_free(&joint->copier->workspace);
    return failure_raise(&result);
}

int joint_follow(bool *is_open, struct joint_copy *joint)
{
    struct joint_save save;
    int rc = begin_save(&save, joint);
    if (rc == CKPT_OK)
        rc = log_look(&joint->copier->to->log, look_for_order, &save, &joint->meter->cancel);
    *is_open = uid_is_set(save.transaction.request.save);
    if (rc == CKPT_OK && save.transaction.request.description.run)
        rc = do_turn(&save);
    free_save(&save);
    return rc;
}
