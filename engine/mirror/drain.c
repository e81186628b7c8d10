/* A drain: one round of each run's mirror, from one disk, for a job that is no longer there to do
 * it. It claims no generation, so what it commits stands where that job's checkpoints do. */
#include "engine/admin/mirror_link.h"
#include "engine/admin/remove_run.h"
#include "engine/mirror/delivery.h"
#include "engine/mirror/mirror_round.h"
#include "engine/store/lookup.h"
#include "engine/store/recovery.h"

struct drained_run {
    const char *name, *mirror;
    VEC(struct uid) held; /* its shares that are, oldest first */
};

struct drain {
    ckpt_store *disk;
    struct arena arena;
    const char *to; /* in place of each run's own mirror, or NULL */
    VEC(struct drained_run) runs;
    struct meter *meter;
    ckpt_table *report;
};

static int add_run(struct drain *drain, const struct run_state *run)
{
    const char *mirror = drain->to ? drain->to : run->mirror;
    if (!mirror || run->checkpoints.count + run->held_saves.count == 0)
        return CKPT_OK;
    struct drained_run added = {.name = arena_strdup(&drain->arena, run->name),
                                .mirror = arena_strdup(&drain->arena, mirror)};
    TRY(added.name && added.mirror ? VEC_PUSH(&drain->runs, added) : CKPT_ENOMEM);
    VEC_EACH (held, &run->held_saves)
        if (summary_is_share(&held->summary))
            TRY(VEC_PUSH(&drain->runs.items[drain->runs.count - 1].held, held->summary.id));
    return CKPT_OK;
}

static int look_at_runs(void *arg, struct state *state)
{
    struct drain *drain = arg;
    TRY(state_open_all(state));
    bool has_mirror = drain->to != NULL;
    VEC_EACH (slot, &state->runs) {
        has_mirror |= (*slot)->run.mirror != NULL || (*slot)->is_erased;
        TRY(add_run(drain, &(*slot)->run));
    }
    if (has_mirror || state->runs.count == 0)
        return CKPT_OK;
    return fail(CKPT_EINVAL, "no run in %s has had a mirror: say where to send them, with --to",
                store_address(drain->disk));
}

/* Another disk may know of a tag or a score for which the mirror is to keep a checkpoint. */
static int complete_deliveries(struct mirror_rounds *rounds, const char *run)
{
    ckpt_list *delivered = NULL;
    int rc = deliveries_read(&delivered, rounds->setup.remote, run, &rounds->meter->cancel);
    for (size_t i = 0; rc == CKPT_OK && i < delivered->checkpoints.count; i++) {
        const struct uid *id = &delivered->checkpoints.items[i].description.summary.parent;
        if (!map_get(&rounds->delivered, id, sizeof *id))
            rc = mirror_round_send_held(rounds, *id);
    }
    ckpt_list_free(delivered);
    return rc;
}

/* Only a node that has its ancestors can tell whether it belongs there, and so commit it. */
static int deliver_untraced(struct mirror_rounds *rounds, struct uid id)
{
    const struct mirror_setup *setup = &rounds->setup;
    ckpt_list *own;
    struct buffer missing = {0};
    int rc = list_stored(&own, setup->disk, setup->run, id, &rounds->meter->cancel);
    const struct list_item *share = rc == CKPT_OK ? own->checkpoints.items : NULL;
    uint64_t before = rounds->meter->written_bytes;
    if (share && share->info.state == CKPT_STATE_LIVE &&
        (rc = delivery_send(&missing, &rounds->syncer.copier, share, rounds->meter)) == CKPT_OK) {
        sync_report(&rounds->syncer, "delivered", share, rounds->meter->written_bytes - before);
        store_warn(setup->disk,
                   "%s goes on from a checkpoint that neither this disk nor the mirror has: drain "
                   "the other nodes after this one",
                   list_item_label(share).text);
    }
    buffer_free(&missing);
    ckpt_list_free(own);
    return rc;
}

static int deliver_or_warn_of_set_aside(struct mirror_rounds *rounds)
{
    const struct mirror_setup *setup = &rounds->setup;
    struct standings standings;
    int rc = standings_read(&standings, setup->disk, setup->remote, setup->run, (struct uid){0});
    const struct standing *last = standings_last_set_aside(&standings);
    if (rc == CKPT_OK && last && !last->is_untraced)
        standings_warn_of(last, setup->disk, setup->run);
    VEC_EACH (standing, &standings.all)
        if (rc == CKPT_OK && standing->is_untraced) {
            rc = deliver_untraced(rounds, standing->summary.id);
            if (rc == CKPT_ECORRUPT) {
                failure_keep(&rounds->syncer.first_damage, rc);
                rc = CKPT_OK;
            }
        }
    standings_free(&standings);
    return rc;
}

static int send_run(struct mirror_rounds *rounds, const struct drained_run *run)
{
    const struct mirror_setup *setup = &rounds->setup;
    TRY(copy_check_distinct(setup->disk, setup->remote));
    bool is_removed;
    TRY(remove_run_after_mirror(&is_removed, setup->disk, setup->remote, run->name,
                                &rounds->meter->cancel));
    if (is_removed)
        return CKPT_OK;
    TRY(recovery_before_resume(
        &(struct recovery){.store = setup->disk, .run = run->name, .awaits_mirror = true}));
    TRY(mirror_rounds_prepare(rounds, NULL, (struct policy){0}));
    TRY(deliver_or_warn_of_set_aside(rounds));
    if (run->held.count > 0)
        TRY(mirror_round_audit(rounds));
    for (size_t i = run->held.count; i-- > 0;)
        TRY(mirror_round_send_held(rounds, run->held.items[i]));
    /* Damage to one checkpoint keeps back no other. */
    struct failure damage = rounds->syncer.first_damage;
    int rc = mirror_round_run(rounds);
    TRY(rc == CKPT_ECORRUPT ? CKPT_OK : rc);
    failure_keep(&damage, rc);
    TRY(complete_deliveries(rounds, run->name));
    failure_keep(&damage, failure_raise(&rounds->syncer.first_damage));
    return failure_raise(&damage);
}

static bool lists(const ckpt_list *list, struct uid id)
{
    VEC_EACH (item, &list->checkpoints)
        if (uid_equal(item->description.summary.id, id))
            return true;
    return false;
}

/* Each commit applies the mirror's policy. */
static int send_and_report_removals(struct mirror_rounds *rounds, const struct drained_run *run)
{
    ckpt_store *remote = rounds->setup.remote;
    ckpt_list *before = NULL, *after = NULL;
    int rc = list_run(&before, remote, run->name, 0, &rounds->meter->cancel);
    if (rc == CKPT_OK)
        rc = send_run(rounds, run);
    if (rc == CKPT_OK)
        rc = list_run(&after, remote, run->name, 0, &rounds->meter->cancel);
    for (size_t i = 0; rc == CKPT_OK && i < before->checkpoints.count; i++)
        if (!lists(after, before->checkpoints.items[i].description.summary.id))
            sync_report(&rounds->syncer, "removed", &before->checkpoints.items[i], 0);
    ckpt_list_free(before);
    ckpt_list_free(after);
    return rc;
}

static int drain_run(struct drain *drain, const struct drained_run *run)
{
    struct mirror_setup setup = {.disk = drain->disk,
                                 .history = drain->disk,
                                 .run = run->name,
                                 .uploaders = {.peers = 1, .is_drain = true}};
    TRY(mirror_link_open(&setup.remote, drain->disk, run->mirror));
    struct mirror_rounds rounds;
    mirror_rounds_init(&rounds, &setup, drain->meter);
    rounds.syncer.report = drain->report;
    struct failure result = {0};
    failure_keep(&result, send_and_report_removals(&rounds, run));
    mirror_rounds_free(&rounds);
    char warning[ERROR_MESSAGE_SIZE];
    while (ckpt_store_next_warning(setup.remote, warning, sizeof warning))
        store_warn(drain->disk, "%s", warning);
    ckpt_store_close(setup.remote);
    return failure_raise(&result);
}

/* One run's failure stops no other. */
static int run_drain(ckpt_op *op, void *arg)
{
    struct drain *drain = arg;
    drain->meter = op_meter(op);
    TRY(sync_new_report(&drain->report, op));
    TRY(log_look(&drain->disk->log, look_at_runs, drain, &drain->meter->cancel));
    struct failure first = {0};
    VEC_EACH (run, &drain->runs) {
        TRY(cancel_check(&drain->meter->cancel));
        int rc = drain_run(drain, run);
        if (rc != CKPT_OK)
            failure_keep(&first, fail_within(rc, "draining run \"%s\"", run->name));
    }
    return failure_raise(&first);
}

static void release_drain(void *arg)
{
    struct drain *drain = arg;
    VEC_EACH (run, &drain->runs)
        VEC_FREE(&run->held);
    VEC_FREE(&drain->runs);
    arena_free(&drain->arena);
    ckpt_store_close(drain->disk);
    mem_free(drain);
}

int ckpt_store_drain(ckpt_op **op, ckpt_store *store, const char *to)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(store));
    struct drain *drain = mem_alloc(1, sizeof *drain);
    if (!drain)
        return CKPT_ENOMEM;
    drain->disk = store_retain(store);
    if (!to || (drain->to = arena_strdup(&drain->arena, to)))
        return op_start(op, run_drain, release_drain, drain);
    release_drain(drain);
    return CKPT_ENOMEM;
}
