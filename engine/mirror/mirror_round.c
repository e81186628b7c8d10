/* What rank 0, the other ranks and a drain each do in a round. */
#include "engine/mirror/mirror_round.h"

#include "engine/mirror/delivery.h"
#include "engine/mirror/mirror_audit.h"
#include "engine/mirror/mirror_labels.h"
#include "engine/ranks/signals.h"
#include "engine/store/lookup.h"
#include "engine/sync/run_identity.h"

#include <inttypes.h>

enum {
    SLOWEST_POLL_MS = 2000,
    MOST_PLACINGS = 3
};

static struct mirror_offer current_offer(struct mirror_rounds *rounds)
{
    pthread_mutex_lock(&rounds->lock);
    struct mirror_offer offer = rounds->offer;
    pthread_mutex_unlock(&rounds->lock);
    return offer;
}

static bool is_withdrawn(struct mirror_rounds *rounds, struct uid id)
{
    pthread_mutex_lock(&rounds->lock);
    bool is_it = uid_equal(rounds->withdrawn, id);
    pthread_mutex_unlock(&rounds->lock);
    return is_it;
}

static bool is_on_offer(struct mirror_rounds *rounds, struct mirror_offer offer)
{
    return uid_is_set(offer.id) && offer.state != OFFER_WITHDRAWN &&
           !mirror_backlog_is_settled(&rounds->backlog, offer.id);
}

/* ---- Copying one checkpoint ---- */

static int check_source(void *arg, bool *is_early, struct uid id)
{
    struct mirror_offer offer = current_offer(arg);
    *is_early = uid_equal(offer.id, id) && offer.state == OFFER_EARLY;
    if (is_withdrawn(arg, id))
        return fail(CKPT_ENOTFOUND, "its save has failed");
    return CKPT_OK;
}

struct placement {
    const char *run;
    struct summary summary;
    struct standings standings;
    struct uid own_claim;
    struct mirrored_run seen;
    bool may_go, is_erased;
};

static int look_at_place(void *arg, struct state *state)
{
    struct placement *placement = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, placement->run));
    struct summary *summary = &placement->summary;
    placement->is_erased = run_find_erased(run, summary->lineage) != NULL;
    if (placement->is_erased)
        return fail(CKPT_ECONFLICT, "run \"%s\" has been removed there", run->name);
    placement->seen.number = state->number;
    standings_judge(&placement->standings, run, placement->own_claim);
    standings_place(summary, &placement->standings, run);
    const struct checkpoint_state *latest = run_last(run, false);
    placement->seen.generation = run->generation;
    placement->seen.latest = latest ? latest->summary.id : (struct uid){0};
    placement->may_go = !standings_set_aside(&placement->standings, summary->id) &&
                        (summary->is_late || run_granted_generation(run, summary->claim) != 0);
    return CKPT_OK;
}

/* Whether a checkpoint may go, and where, is judged in one state of the mirror's log. */
static int place(struct placement *placement, struct mirror_rounds *rounds)
{
    placement->own_claim = mirror_claim_standing(&rounds->claim);
    int rc = standings_read_local(&placement->standings, rounds->setup.history, placement->run);
    if (rc == CKPT_OK)
        rc = log_look_from(&rounds->setup.remote->log, 0, look_at_place, placement,
                           &rounds->meter->cancel);
    rounds->is_erased = placement->is_erased;
    standings_free(&placement->standings);
    return rc;
}

/* A drain commits only what the mirror has every share of. */
static int deliver(bool *copied, struct mirror_rounds *rounds, const struct list_item *item,
                   const struct copy_options *options)
{
    uint64_t before = rounds->meter->written_bytes;
    TRY(map_mark(&rounds->delivered, &item->description.summary.id, sizeof(struct uid)));
    struct buffer missing = {0};
    int rc = delivery_send(&missing, &rounds->syncer.copier, item, rounds->meter);
    if (rc == CKPT_OK && missing.size == 0) {
        rc = joint_lead(copied, &rounds->joint, item, options);
    } else if (rc == CKPT_OK) {
        sync_report(&rounds->syncer, "delivered", item, rounds->meter->written_bytes - before);
        store_warn(rounds->setup.disk,
                   "%s still lacks share %s of %" PRIu32
                   " in the mirror: drain the other nodes too",
                   list_item_label(item).text, buffer_text(&missing),
                   item->description.summary.share.count);
    }
    buffer_free(&missing);
    return rc;
}

static int copy_placed(bool *copied, struct mirror_rounds *rounds, const struct list_item *item,
                       const struct copy_options *options)
{
    const struct uploaders *uploaders = &rounds->setup.uploaders;
    const struct summary *summary = &item->description.summary;
    if (uploaders->is_drain && summary_is_share(summary))
        return deliver(copied, rounds, item, options);
    if (uploaders->has_nodes)
        return joint_lead(copied, &rounds->joint, item, options);
    if (summary_is_share(summary))
        return CKPT_OK; /* a base that other nodes have the rest of */
    if (uploaders->count > 1 && summary->world_size > 1 && !rounds->works_alone) {
        int rc = joint_lead(copied, &rounds->joint, item, options);
        if (!rounds->joint.others_failed)
            return rc;
        rounds->works_alone = true;
    }
    return copy_checkpoint(copied, &rounds->syncer.copier, item, options, rounds->meter);
}

/* The job's own checkpoints go only under its claim, which may be newer than this round. So may the
 * metrics and tags by which the commit applies the policy. */
static int place_and_copy(bool *copied, struct mirror_rounds *rounds, const struct list_item *item,
                          struct copy_options options)
{
    struct placement placement = {.run = options.run, .summary = item->description.summary};
    struct uid own = mirror_claim_wanted(&rounds->claim).id;
    placement.summary.is_late = !uid_is_set(own) || !uid_equal(own, placement.summary.claim);
    TRY(mirror_claim_make(&rounds->claim, &rounds->meter->cancel));
    TRY(options.prunes ? sync_labels(&rounds->syncer, options.run) : CKPT_OK);
    TRY(place(&placement, rounds));
    if (!placement.may_go)
        return CKPT_OK;
    options.as = &placement.summary;
    options.seen = placement.seen;
    return copy_placed(copied, rounds, item, &options);
}

/* One that another job saved is placed again if the mirror changes under the copy. */
static int copy_for_mirror(void *arg, bool *copied, const struct list_item *item,
                           struct copy_options options)
{
    struct mirror_rounds *rounds = arg;
    for (int placings = 1;; placings++) {
        int rc = place_and_copy(copied, rounds, item, options);
        if (rc != CKPT_ECONFLICT || placings == MOST_PLACINGS)
            return rc;
        struct uid own = mirror_claim_wanted(&rounds->claim).id;
        if (uid_is_set(own) && uid_equal(own, item->description.summary.claim))
            return rc;
    }
}

/* ---- Rank 0, or a drain ---- */

static bool is_set_aside(void *arg, const struct list_item *item)
{
    struct mirror_rounds *rounds = arg;
    return mirror_backlog_is_set_aside(&rounds->backlog, item->description.summary.id);
}

/* One that is known to be damaged would be sent in vain at every round. */
static bool wants_copied(void *arg, const struct list_item *item)
{
    const struct mirror_rounds *rounds = arg;
    return mirror_backlog_is_pending(&rounds->backlog, item->description.summary.id) &&
           item->info.state != CKPT_STATE_DAMAGED;
}

static int refresh_backlog(struct mirror_rounds *rounds)
{
    TRY(mirror_claim_make(&rounds->claim, &rounds->meter->cancel));
    return mirror_backlog_refresh(&rounds->backlog, &rounds->meter->cancel);
}

static int update_policy(struct mirror_rounds *rounds)
{
    const cancel_flag *cancel = &rounds->meter->cancel;
    TRY(log_read_on(&rounds->setup.remote->log, cancel));
    TRY(mirror_claim_make(&rounds->claim, cancel));
    TRY(mirror_backlog_look(&rounds->backlog, cancel));
    bool is_current = mirror_backlog_is_current(&rounds->backlog);
    TRY(mirror_policy_update(&rounds->policy, is_current, cancel));
    mirror_backlog_follow(&rounds->backlog,
                          rounds->policy.choice == MIRROR_POLICY_FOLLOWS && is_current);
    return CKPT_OK;
}

int mirror_round_send_held(struct mirror_rounds *rounds, struct uid id)
{
    if (mirror_backlog_is_settled(&rounds->backlog, id) ||
        mirror_backlog_is_set_aside(&rounds->backlog, id))
        return CKPT_OK;
    ckpt_list *own;
    int rc = list_stored(&own, rounds->setup.disk, rounds->setup.run, id, &rounds->meter->cancel);
    if (rc == CKPT_OK && own->checkpoints.count > 0 &&
        (own->checkpoints.items->is_held || rounds->setup.uploaders.is_drain) &&
        (rc = update_policy(rounds)) == CKPT_OK)
        rc = sync_item(&rounds->syncer, own->checkpoints.items);
    ckpt_list_free(own);
    return rc;
}

static int send_offer(struct mirror_rounds *rounds)
{
    struct mirror_offer offer = current_offer(rounds);
    if (!is_on_offer(rounds, offer) || uid_equal(offer.id, rounds->tried_offer))
        return CKPT_OK;
    rounds->tried_offer = offer.id;
    int rc = mirror_round_send_held(rounds, offer.id);
    TRY(is_withdrawn(rounds, offer.id) && rc != CKPT_ECANCELED ? CKPT_OK : rc);
    return refresh_backlog(rounds);
}

/* What was saved meanwhile goes ahead of the round's backlog, one for one, so the round ends. */
static int after_copy(void *arg)
{
    struct mirror_rounds *rounds = arg;
    struct uid before = rounds->backlog.newest.id;
    TRY(refresh_backlog(rounds));
    if (rounds->syncer.only)
        return CKPT_OK;
    TRY(send_offer(rounds));
    struct uid newest = rounds->backlog.newest.id;
    if (uid_equal(newest, before) || !mirror_backlog_is_pending(&rounds->backlog, newest))
        return CKPT_OK;
    TRY(update_policy(rounds)); /* a job's first commit brings its policy */
    rounds->syncer.only = &newest;
    int rc = sync_run(&rounds->syncer, rounds->setup.run);
    rounds->syncer.only = NULL;
    return rc;
}

struct attachment_query {
    const char *run;
    bool any;
};

static int look_for_attachments(void *arg, struct state *state)
{
    struct attachment_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->run));
    query->any = run->attachments.count > 0;
    return CKPT_OK;
}

/* An attachment is whole on the disk of the rank that made it, so each node sends its own. */
static int send_attachments(struct mirror_rounds *rounds)
{
    const struct mirror_setup *setup = &rounds->setup;
    struct attachment_query query = {.run = setup->run};
    if (setup->history != setup->disk && setup->uploaders.place == 0)
        TRY(log_look(&setup->disk->log, look_for_attachments, &query, &rounds->meter->cancel));
    if (!query.any)
        return CKPT_OK;
    rounds->syncer.history = NULL;
    rounds->syncer.attachments_only = true;
    int rc = sync_run(&rounds->syncer, setup->run);
    rounds->syncer.history = setup->history;
    rounds->syncer.attachments_only = false;
    return rc;
}

int mirror_round_audit(struct mirror_rounds *rounds)
{
    const struct mirror_setup *setup = &rounds->setup;
    bool all = atomic_exchange(&rounds->audits_all, false);
    int rc = mirror_audit(setup->history, setup->remote, setup->run, all, &rounds->meter->cancel);
    if (rc != CKPT_OK && all)
        rounds->audits_all = true;
    TRY(rc);
    return refresh_backlog(rounds);
}

static int lead_round(struct mirror_rounds *rounds)
{
    const char *run = rounds->setup.run;
    rounds->works_alone = false;
    rounds->tried_offer = (struct uid){0};
    mirror_backlog_release_holds(&rounds->backlog); /* even if the mirror is down */
    TRY(update_policy(rounds));
    TRY(mirror_labels_reconcile(rounds->setup.history, rounds->setup.remote, run,
                                rounds->setup.uploaders.has_nodes, &rounds->meter->cancel));
    TRY(mirror_round_audit(rounds));
    TRY(send_offer(rounds));
    struct newest pending = rounds->backlog.newest;
    /* It may have been committed since the first look, and brought a policy that keeps more. */
    if (mirror_backlog_is_pending(&rounds->backlog, pending.id))
        TRY(update_policy(rounds));
    TRY(sync_run(&rounds->syncer, run));
    TRY(send_attachments(rounds));
    TRY(failure_raise(&rounds->syncer.first_damage));
    /* Another process may have copied it, or taken the mirror another way. */
    if (mirror_backlog_is_pending(&rounds->backlog, pending.id))
        TRY(refresh_backlog(rounds));
    if (mirror_claim_wanted(&rounds->claim).has_yielded ||
        (mirror_backlog_is_pending(&rounds->backlog, pending.id) &&
         mirror_backlog_is_set_aside(&rounds->backlog, pending.id)))
        return fail(CKPT_ECONFLICT,
                    "another job took over run \"%s\" there, so this job's checkpoints stay local",
                    run);
    if (!mirror_backlog_is_pending(&rounds->backlog, pending.id) ||
        (rounds->setup.uploaders.is_drain && !pending.is_damaged))
        return CKPT_OK;
    return fail(CKPT_ECORRUPT,
                "%s@%" PRId64 " is damaged, here or in the mirror: see `chunkpoint repair`", run,
                pending.step);
}

/* ---- The other ranks ---- */

/* It judges as rank 0 does, by the policy that rank 0 has stored in the mirror. */
static int find_work(bool *any, struct mirror_rounds *rounds, uint64_t *seen_number)
{
    const cancel_flag *cancel = &rounds->meter->cancel;
    uint64_t number;
    TRY(log_last_read(&number, &rounds->setup.remote->log, cancel));
    if (number != *seen_number) {
        TRY(log_read_on(&rounds->setup.history->log, cancel));
        TRY(mirror_backlog_look(&rounds->backlog, cancel));
    }
    *seen_number = number;
    ckpt_mirror_lag lag = {0};
    TRY(mirror_backlog_count_lag(&lag, &rounds->backlog));
    *any = lag.checkpoints > 0 || is_on_offer(rounds, current_offer(rounds));
    return CKPT_OK;
}

static int follow_round(struct mirror_rounds *rounds)
{
    ckpt_store *remote = rounds->setup.remote;
    int64_t shortest_ms = signal_shortest_poll_ms(rounds->setup.uploaders.count);
    int64_t delay_ms = shortest_ms, heard_ms = clock_steady_ms();
    for (uint64_t seen_number = UINT64_MAX;;) {
        bool is_open, any;
        uint64_t before = seen_number;
        TRY(joint_follow(&is_open, &rounds->joint));
        TRY(find_work(&any, rounds, &seen_number));
        if (!any && !is_open)
            return send_attachments(rounds);
        heard_ms = seen_number != before ? clock_steady_ms() : heard_ms;
        int64_t waited_ms = clock_steady_ms() - heard_ms;
        if (waited_ms >= (is_open ? remote->options.timeout_ms : joint_patience_ms(remote)))
            return fail(CKPT_ETIMEDOUT, "rank 0 has been silent there for %.1f s",
                        (double)waited_ms / 1e3);
        uint64_t longest_ms = min_u64((uint64_t)waited_ms / 8 + 10, SLOWEST_POLL_MS);
        delay_ms = seen_number != before ? shortest_ms : delay_ms;
        TRY(backoff_sleep(&delay_ms, (int64_t)max_u64(longest_ms, (uint64_t)shortest_ms),
                          &rounds->meter->cancel));
    }
}

/* ---- Either ---- */

int mirror_round_run(struct mirror_rounds *rounds)
{
    rounds->syncer.damaged = 0;
    rounds->syncer.first_damage.status = CKPT_OK;
    int rc = rounds->setup.uploaders.rank == 0 ? lead_round(rounds) : follow_round(rounds);
    workspace_free(&rounds->syncer.copier.workspace);
    return rc;
}

void mirror_rounds_init(struct mirror_rounds *rounds, const struct mirror_setup *setup,
                        struct meter *meter)
{
    *rounds = (struct mirror_rounds){.setup = *setup, .meter = meter, .audits_all = true};
    pthread_mutex_init(&rounds->lock, NULL);
    mirror_claim_init(&rounds->claim, setup->disk, setup->remote, setup->run);
    mirror_backlog_init(&rounds->backlog, setup->history, &rounds->claim);
    rounds->backlog.counts_shares = setup->uploaders.is_drain;
    rounds->policy =
        (struct mirror_policy){.local = setup->history, .remote = setup->remote, .run = setup->run};
    rounds->syncer = (struct syncer){.history = setup->history,
                                     .meter = meter,
                                     .is_mirror = true,
                                     .shuns = is_set_aside,
                                     .wants = wants_copied,
                                     .copy = copy_for_mirror,
                                     .tried = after_copy,
                                     .arg = rounds};
    copier_init(&rounds->syncer.copier, setup->disk, setup->remote, NULL);
    rounds->syncer.copier.reads_back = !setup->uploaders.is_drain;
    rounds->joint = (struct joint_copy){.copier = &rounds->syncer.copier,
                                        .uploaders = &rounds->setup.uploaders,
                                        .meter = meter,
                                        .check_source = check_source,
                                        .arg = rounds};
}

void mirror_rounds_free(struct mirror_rounds *rounds)
{
    copier_free(&rounds->syncer.copier);
    mirror_backlog_free(&rounds->backlog);
    mirror_claim_free(&rounds->claim);
    arena_free(&rounds->policy.arena);
    map_free(&rounds->delivered);
    pthread_mutex_destroy(&rounds->lock);
}

int mirror_rounds_prepare(struct mirror_rounds *rounds, const struct policy *policy,
                          struct policy job_policy)
{
    const struct mirror_setup *setup = &rounds->setup;
    TRY(store_prepare_write(setup->remote, NULL));
    TRY(run_identity_check(setup->disk, setup->run, setup->remote, setup->run, true, NULL));
    TRY(mirror_backlog_look(&rounds->backlog, NULL));
    bool is_current = mirror_backlog_is_current(&rounds->backlog);
    TRY(mirror_policy_choose(&rounds->policy, policy, job_policy, is_current));
    mirror_backlog_follow(&rounds->backlog,
                          rounds->policy.choice == MIRROR_POLICY_FOLLOWS && is_current);
    if (rounds->policy.choice == MIRROR_POLICY_GIVEN)
        TRY(update_policy(rounds));
    return mirror_backlog_look(&rounds->backlog, NULL);
}
