/* Tracing each local checkpoint back to the last that the mirror has too. */
#include "engine/sync/standings.h"

#include <inttypes.h>

struct local_query {
    struct standings *standings;
    const char *run;
};

static int add_standing(struct standings *standings, const struct checkpoint_state *checkpoint)
{
    return VEC_PUSH(&standings->all, (struct standing){.summary = checkpoint->summary,
                                                       .exists = checkpoint_exists(checkpoint),
                                                       .is_marked = checkpoint->has_diverged});
}

static int look_at_local(void *arg, struct state *state)
{
    const struct local_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->run));
    VEC_EACH (checkpoint, &run->checkpoints)
        TRY(add_standing(query->standings, checkpoint));
    VEC_EACH (held, &run->held_saves)
        if (summary_is_share(&held->summary))
            TRY(add_standing(query->standings, held));
    return CKPT_OK;
}

static struct standing *find(const struct standings *standings, struct uid id)
{
    return map_get(&standings->by_id, &id, sizeof id);
}

int standings_read_local(struct standings *out, ckpt_store *local, const char *run)
{
    *out = (struct standings){0};
    TRY(log_look_from(&local->log, 0, look_at_local, &(struct local_query){out, run}, NULL));
    VEC_SORT(&out->all, summary_compare);
    VEC_EACH (standing, &out->all) {
        standing->parent = find(out, standing->summary.parent);
        TRY(map_put(&out->by_id, &standing->summary.id, sizeof(struct uid), standing));
    }
    return CKPT_OK;
}

uint64_t standing_generation(const struct run_state *mirrored, const struct summary *summary)
{
    const struct checkpoint_state *known = run_find(mirrored, summary->id);
    uint64_t granted = known ? 0 : run_granted_generation(mirrored, summary->claim);
    if (known || granted != 0)
        return known ? known->summary.generation : granted;
    /* A job that has claimed the run, and has yet to commit there, must come after it. */
    size_t count = mirrored->checkpoints.count;
    uint64_t last = count > 0 ? mirrored->checkpoints.items[count - 1].summary.generation : 0;
    return mirrored->generation > last ? min_u64(summary->generation, mirrored->generation - 1)
                                       : summary->generation;
}

/* A checkpoint whose job did not resume goes on from the one before it, which admitted it. NULL if
 * there is none, or if its parent is in the mirror alone. */
static struct standing *predecessor_of(const struct standings *standings, struct standing *standing,
                                       const struct run_state *mirrored)
{
    if (standing->parent || standing == standings->all.items ||
        (uid_is_set(standing->summary.parent) && run_find(mirrored, standing->summary.parent)))
        return standing->parent;
    return standing - 1;
}

/* The last of its ancestors that the mirror has, or NULL. */
static const struct checkpoint_state *find_fork(const struct standings *standings,
                                                struct standing *standing,
                                                const struct run_state *mirrored)
{
    for (;;) {
        struct standing *before = predecessor_of(standings, standing, mirrored);
        const struct checkpoint_state *known =
            run_find(mirrored, before ? before->summary.id : standing->summary.parent);
        if (known || !before)
            return known;
        standing = before;
    }
}

/* After the fork, the mirror may have only what this disk has after the checkpoint too. */
static bool has_diverged(const struct standings *standings, struct standing *standing,
                         const struct run_state *mirrored)
{
    const struct checkpoint_state *latest = run_last(mirrored, true);
    if (!latest)
        return false;
    const struct checkpoint_state *fork = find_fork(standings, standing, mirrored);
    if (fork && fork >= latest)
        return standing->summary.generation < latest->summary.generation;
    for (const struct checkpoint_state *other = fork ? fork + 1 : mirrored->checkpoints.items;
         other <= latest; other++) {
        const struct standing *local = find(standings, other->summary.id);
        if (!local || local < standing)
            return true;
    }
    return false;
}

/* No policy removes a run's latest, so a person did. */
static bool was_removed_as_latest(const struct run_state *mirrored,
                                  const struct checkpoint_state *known)
{
    const struct checkpoint_state *latest = run_last(mirrored, false);
    return !checkpoint_exists(known) && (!latest || known > latest);
}

static void judge_one(const struct standings *standings, struct standing *standing,
                      const struct run_state *mirrored)
{
    const struct checkpoint_state *known = run_find(mirrored, standing->summary.id);
    standing->is_discarded = known && known->is_discarded;
    if (known)
        standing->is_set_aside = known->is_discarded || was_removed_as_latest(mirrored, known);
    else
        standing->is_set_aside =
            standing->is_marked ||
            (!standing->is_accepted && has_diverged(standings, standing, mirrored));
}

void standings_judge(struct standings *standings, const struct run_state *mirrored,
                     struct uid own_claim)
{
    uint64_t known_generation = run_granted_generation(mirrored, own_claim);
    size_t left = 0;
    VEC_EACH (standing, &standings->all)
        left += standing->exists;
    bool has_any = false;
    for (size_t i = standings->all.count; i-- > 0 && (left > 0 || !has_any);) {
        struct standing *standing = &standings->all.items[i];
        const struct summary *summary = &standing->summary;
        bool is_known = run_granted_generation(mirrored, summary->claim) != 0 ||
                        run_find(mirrored, summary->id);
        if (is_known)
            known_generation = max_u64(known_generation, standing_generation(mirrored, summary));
        has_any |= is_known;
        standing->is_accepted |=
            is_known || (uid_is_set(own_claim) && uid_equal(summary->claim, own_claim));
        if (standing->parent)
            standing->parent->is_accepted |= standing->is_accepted;
        if (standing->exists)
            judge_one(standings, standing, mirrored);
        left -= standing->exists;
    }
    standings->is_current =
        mirrored->checkpoints.count == 0 || known_generation >= mirrored->generation;
}

struct mirror_query {
    struct standings *standings;
    const char *run;
    struct uid own_claim;
};

static int look_at_mirror(void *arg, struct state *state)
{
    const struct mirror_query *query = arg;
    const struct run_state *mirrored;
    TRY(state_read_run(&mirrored, state, query->run));
    standings_judge(query->standings, mirrored, query->own_claim);
    return CKPT_OK;
}

int standings_read(struct standings *out, ckpt_store *local, ckpt_store *remote, const char *run,
                   struct uid own_claim)
{
    TRY(standings_read_local(out, local, run));
    return log_look_from(&remote->log, 0, look_at_mirror,
                         &(struct mirror_query){out, run, own_claim}, NULL);
}

int standings_warn(ckpt_store *local, ckpt_store *remote, const char *run)
{
    struct standings standings;
    int rc = standings_read(&standings, local, remote, run, (struct uid){0});
    const struct standing *last = NULL;
    VEC_EACH (standing, &standings.all)
        last = standing->is_set_aside && !standing->is_discarded ? standing : last;
    if (rc == CKPT_OK && last && !last->is_marked)
        store_warn(local,
                   "%s@%" PRId64 " (%.8s) in %s is not part of the history that the mirror has: it "
                   "stays there, but is neither resumed from nor copied",
                   run, last->summary.step, uid_hex(last->summary.id).text, store_address(local));
    standings_free(&standings);
    return rc;
}

void standings_free(struct standings *standings)
{
    VEC_FREE(&standings->all);
    map_free(&standings->by_id);
}

bool standings_set_aside(const struct standings *standings, struct uid id)
{
    const struct standing *standing = find(standings, id);
    return standing && standing->is_set_aside;
}
