/* Working out which checkpoints are pending for a mirror, and releasing the holds on the rest. */
#include "engine/mirror/mirror_backlog.h"

#include "engine/admin/mirror_link.h"
#include "engine/state/retention.h"
#include "engine/store/change.h"

void mirror_backlog_init(struct mirror_backlog *backlog, ckpt_store *local,
                         struct mirror_claim *claim)
{
    *backlog = (struct mirror_backlog){
        .local = local, .remote = claim->remote, .run = claim->run, .claim = claim};
    pthread_mutex_init(&backlog->locked.lock, NULL);
}

void mirror_backlog_free(struct mirror_backlog *backlog)
{
    map_free(&backlog->pending);
    map_free(&backlog->locked.settled);
    standings_free(&backlog->locked.standings);
    run_free(&backlog->locked.remote_run);
    pthread_mutex_destroy(&backlog->locked.lock);
}

void mirror_backlog_follow(struct mirror_backlog *backlog, bool follows)
{
    pthread_mutex_lock(&backlog->locked.lock);
    backlog->locked.follows = follows;
    pthread_mutex_unlock(&backlog->locked.lock);
}

/* ---- What the mirror has ---- */

static int copy_live(struct run_state *out, const struct run_state *run)
{
    run_free(out);
    TRY(policy_copy(&out->policy, run->policy.rules, run->policy.count, &out->arena));
    VEC_EACH (checkpoint, &run->checkpoints) {
        struct checkpoint_state live = {.has_diverged = checkpoint->has_diverged};
        if (checkpoint->state != CKPT_STATE_LIVE)
            continue;
        TRY(summary_copy(&live.summary, &checkpoint->summary, &out->arena));
        TRY(VEC_PUSH(&out->checkpoints, live));
    }
    return CKPT_OK;
}

struct mirror_look {
    struct mirror_backlog *backlog;
    struct standings standings; /* the new ones, and then the old */
};

/* What the policy has removed is wanted again if a person has since removed all that came after. */
static bool is_settled(const struct checkpoint_state *checkpoint,
                       const struct checkpoint_state *latest, const struct standings *standings)
{
    if (checkpoint_exists(checkpoint))
        return checkpoint->state == CKPT_STATE_LIVE;
    return (latest && checkpoint < latest) || checkpoint->is_discarded ||
           standings_set_aside(standings, checkpoint->summary.id);
}

/* Nothing is carried over from the last look, since the mirror may have been wiped since. */
static int look_at_remote(void *arg, struct state *state)
{
    struct mirror_look *look = arg;
    struct mirror_backlog *backlog = look->backlog;
    const struct run_state *run;
    TRY(state_read_run(&run, state, backlog->run));
    const struct checkpoint_state *latest = run_last(run, false);
    struct uid claim = mirror_claim_standing(backlog->claim);
    standings_judge(&look->standings, run, claim);
    int rc = CKPT_OK;
    pthread_mutex_lock(&backlog->locked.lock);
    struct standings old = backlog->locked.standings;
    backlog->locked.standings = look->standings;
    look->standings = old;
    backlog->locked.seen = (struct mirrored_run){.number = state->number,
                                                 .generation = run->generation,
                                                 .erased_generation = run->erased_generation,
                                                 .has_checkpoints = latest != NULL,
                                                 .latest_step = latest ? latest->summary.step : -1,
                                                 .claim = claim,
                                                 .granted = run_granted_generation(run, claim)};
    map_free(&backlog->locked.settled);
    VEC_EACH (checkpoint, &run->checkpoints)
        if (rc == CKPT_OK && is_settled(checkpoint, latest, &backlog->locked.standings))
            rc = map_mark(&backlog->locked.settled, &checkpoint->summary.id, sizeof(struct uid));
    if (rc == CKPT_OK)
        rc = copy_live(&backlog->locked.remote_run, run);
    pthread_mutex_unlock(&backlog->locked.lock);
    return rc;
}

int mirror_backlog_look(struct mirror_backlog *backlog, const cancel_flag *cancel)
{
    struct mirror_look look = {.backlog = backlog};
    int rc = standings_read_local(&look.standings, backlog->local, backlog->run);
    if (rc == CKPT_OK)
        rc = log_look_synced(&backlog->remote->log, look_at_remote, &look, cancel);
    standings_free(&look.standings);
    return rc;
}

struct mirrored_run mirror_backlog_seen(struct mirror_backlog *backlog)
{
    pthread_mutex_lock(&backlog->locked.lock);
    struct mirrored_run mirrored = backlog->locked.seen;
    pthread_mutex_unlock(&backlog->locked.lock);
    return mirrored;
}

bool mirror_backlog_is_current(struct mirror_backlog *backlog)
{
    pthread_mutex_lock(&backlog->locked.lock);
    bool is_current = backlog->locked.standings.is_current;
    pthread_mutex_unlock(&backlog->locked.lock);
    return is_current;
}

bool mirror_backlog_is_set_aside(struct mirror_backlog *backlog, struct uid id)
{
    pthread_mutex_lock(&backlog->locked.lock);
    bool is_set_aside = standings_set_aside(&backlog->locked.standings, id);
    pthread_mutex_unlock(&backlog->locked.lock);
    return is_set_aside;
}

bool mirror_backlog_is_settled(struct mirror_backlog *backlog, struct uid id)
{
    pthread_mutex_lock(&backlog->locked.lock);
    bool settled = map_get(&backlog->locked.settled, &id, sizeof id) != NULL;
    pthread_mutex_unlock(&backlog->locked.lock);
    return settled;
}

bool mirror_backlog_has(struct mirror_backlog *backlog, struct uid id)
{
    pthread_mutex_lock(&backlog->locked.lock);
    bool has = run_find(&backlog->locked.remote_run, id) != NULL;
    pthread_mutex_unlock(&backlog->locked.lock);
    return has;
}

bool mirror_backlog_would_rank(struct mirror_backlog *backlog, const char *metric, double value,
                               int64_t step)
{
    bool would = true;
    pthread_mutex_lock(&backlog->locked.lock);
    const ckpt_rule *rule = policy_best_rule(backlog->locked.remote_run.policy, metric);
    if (rule &&
        retention_would_rank(&would, &backlog->locked.remote_run, rule, value, step) != CKPT_OK)
        would = true;
    pthread_mutex_unlock(&backlog->locked.lock);
    return would;
}

/* ---- What is set aside ---- */

int mirror_backlog_link(struct mirror_backlog *backlog, struct uid continued)
{
    VEC(struct uid) diverged = {0};
    int rc = CKPT_OK;
    pthread_mutex_lock(&backlog->locked.lock);
    const struct standings *standings = &backlog->locked.standings;
    const struct standing *ancestor = standings_find(standings, continued);
    for (size_t i = standings->all.count; rc == CKPT_OK && i-- > 0;) {
        const struct standing *standing = &standings->all.items[i];
        if (standing == ancestor) {
            rc = mirror_claim_add_ancestor(backlog->claim, standing->summary.id);
            ancestor = ancestor->parent;
        } else if (standing->is_set_aside && !standing->is_discarded) {
            rc = VEC_PUSH(&diverged, standing->summary.id);
        }
    }
    pthread_mutex_unlock(&backlog->locked.lock);
    if (rc == CKPT_OK)
        rc = mirror_link_write(backlog->local, backlog->run, store_address(backlog->remote),
                               diverged.items, diverged.count);
    VEC_FREE(&diverged);
    return rc;
}

static int add_discarded(struct record *record, struct mirror_backlog *backlog, struct state *state)
{
    const struct run_state *run;
    TRY(state_read_run(&run, state, backlog->run));
    int rc = CKPT_OK;
    pthread_mutex_lock(&backlog->locked.lock);
    VEC_EACH (standing, &backlog->locked.standings.all) {
        struct uid id = standing->summary.id;
        const struct checkpoint_state *checkpoint =
            standing->is_discarded ? run_find(run, id) : NULL;
        if (rc == CKPT_OK && checkpoint && checkpoint_exists(checkpoint) &&
            !state_is_base(state, id))
            rc = record_add_id(record, id);
    }
    pthread_mutex_unlock(&backlog->locked.lock);
    return rc;
}

/* ---- What is pending ---- */

struct backlog_visitor {
    struct mirror_backlog *backlog;
    int (*visit)(void *arg, const struct retention_decision *decision, bool pending);
    void *arg;
};

/* Evaluates the local checkpoints by the mirror's policy. */
static int evaluate_local(void *arg, struct state *state)
{
    const struct backlog_visitor *visitor = arg;
    struct mirror_backlog *backlog = visitor->backlog;
    struct run_state *run;
    TRY(state_find_run(&run, state, backlog->run));
    if (!run)
        return CKPT_OK;
    struct uid own = mirror_claim_wanted(backlog->claim).id;
    pthread_mutex_lock(&backlog->locked.lock);
    struct run_state as_mirrored = *run;
    if (!backlog->locked.follows)
        as_mirrored.policy = backlog->locked.remote_run.policy;
    struct retention_result result;
    int rc = backlog->counts_shares
                 ? retention_evaluate_shares(&result, state, &as_mirrored, clock_wall_ms())
                 : retention_evaluate(&result, state, &as_mirrored, NULL, clock_wall_ms());
    for (size_t i = 0; rc == CKPT_OK && i < result.decisions.count; i++) {
        const struct retention_decision *decision = &result.decisions.items[i];
        const struct summary *summary = decision->summary;
        bool is_wanted = (decision->reasons & ~(unsigned)KEPT_FOR_MIRROR) &&
                         (backlog->counts_shares || !summary_is_share(summary)) &&
                         !map_get(&backlog->locked.settled, &summary->id, sizeof summary->id);
        /* Another job's may yet be granted a claim, so its hold stays until it has been marked.
         * This job's own stay in the lag if it has yielded. */
        if (!standings_set_aside(&backlog->locked.standings, summary->id) ||
            (uid_is_set(own) && uid_equal(summary->claim, own)))
            rc = visitor->visit(visitor->arg, decision, is_wanted);
        else if (!is_wanted || run_find(run, summary->id)->has_diverged)
            rc = visitor->visit(visitor->arg, decision, false);
    }
    pthread_mutex_unlock(&backlog->locked.lock);
    VEC_FREE(&result.decisions);
    return rc;
}

static int release_unless_pending(void *record, const struct retention_decision *decision,
                                  bool pending)
{
    return decision->awaits_mirror && !pending ? record_add_id(record, decision->summary->id)
                                               : CKPT_OK;
}

struct hold_release {
    struct mirror_backlog *backlog;
    bool any;
};

static int compose_release(void *arg, struct state *state, struct record *record)
{
    struct hold_release *release = arg;
    TRY(evaluate_local(&(struct backlog_visitor){release->backlog, release_unless_pending, record},
                       state));
    release->any = record->id_count > 0 && state->broken_at == 0;
    record->kind = release->any ? RECORD_RELEASE : RECORD_NONE;
    record->run = release->backlog->run;
    return CKPT_OK;
}

static int compose_discard(void *arg, struct state *state, struct record *record)
{
    struct hold_release *release = arg;
    TRY(add_discarded(record, release->backlog, state));
    release->any = record->id_count > 0 && state->broken_at == 0;
    record->kind = release->any ? RECORD_REMOVE : RECORD_NONE;
    record->run = release->backlog->run;
    return CKPT_OK;
}

static int look_for_discarded(void *arg, struct state *state)
{
    struct record unused = {0};
    int rc = compose_discard(arg, state, &unused);
    record_free(&unused);
    return rc;
}

/* The disks of nodes follow their history only once the job has saved. Until then, a removal there
 * would only hide what they still have. */
static bool may_prune(struct mirror_backlog *backlog)
{
    return backlog->local == backlog->claim->disk ||
           uid_is_set(mirror_claim_wanted(backlog->claim).id);
}

/* The commits that were held back would have removed these, so retention is applied now. Failing
 * only leaves more on the local disk until the next round, and must not stop the copying. */
void mirror_backlog_release_holds(struct mirror_backlog *backlog)
{
    struct hold_release release = {backlog, false};
    ckpt_table *decisions = NULL;
    if (log_look_from(&backlog->local->log, 0, look_for_discarded, &release, NULL) == CKPT_OK &&
        release.any)
        store_change(backlog->local, compose_discard, &release, NULL);
    if (store_append(backlog->local, compose_release, &release, NULL) == CKPT_OK && release.any &&
        may_prune(backlog))
        ckpt_store_prune(&decisions, backlog->local, backlog->run, 0);
    ckpt_table_free(decisions);
}

static int note_if_pending(void *arg, const struct retention_decision *decision, bool pending)
{
    struct mirror_backlog *backlog = arg;
    backlog->newest =
        (struct newest){decision->summary->id, decision->summary->step, decision->takes_no_slot};
    return pending ? map_mark(&backlog->pending, &decision->summary->id, sizeof(struct uid))
                   : CKPT_OK;
}

int mirror_backlog_refresh(struct mirror_backlog *backlog, const cancel_flag *cancel)
{
    TRY(mirror_backlog_look(backlog, cancel));
    mirror_backlog_release_holds(backlog);
    map_free(&backlog->pending);
    return log_look_from(&backlog->local->log, 0, evaluate_local,
                         &(struct backlog_visitor){backlog, note_if_pending, backlog}, cancel);
}

bool mirror_backlog_is_pending(const struct mirror_backlog *backlog, struct uid id)
{
    return map_get(&backlog->pending, &id, sizeof id) != NULL;
}

static int count_if_pending(void *arg, const struct retention_decision *decision, bool pending)
{
    ckpt_mirror_lag *lag = arg;
    if (!pending)
        return CKPT_OK;
    int64_t age_ms = clock_wall_ms() - decision->summary->created_ms;
    lag->checkpoints++;
    lag->logical_bytes += decision->summary->logical_bytes;
    lag->behind_ms = age_ms > lag->behind_ms ? age_ms : lag->behind_ms;
    return CKPT_OK;
}

int mirror_backlog_count_lag(ckpt_mirror_lag *lag, struct mirror_backlog *backlog)
{
    TRY(log_look_from(&backlog->local->log, 0, evaluate_local,
                      &(struct backlog_visitor){backlog, count_if_pending, lag}, NULL));
    lag->mirrored_step = mirror_backlog_seen(backlog).latest_step;
    return CKPT_OK;
}
