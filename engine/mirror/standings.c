/* Tracing each local checkpoint back to the last that the mirror has too. */
#include "engine/mirror/standings.h"

#include <inttypes.h>

struct local_query {
    struct standings *standings;
    const char *run;
};

static int add_standing(struct standings *standings, const struct checkpoint_state *checkpoint)
{
    return VEC_PUSH(&standings->all, (struct standing){.summary = checkpoint->summary,
                                                       .since = checkpoint->added_at,
                                                       .until = checkpoint->references.until,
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

struct standing *standings_find(const struct standings *standings, struct uid id)
{
    return map_get(&standings->by_id, &id, sizeof id);
}

int standings_read_local(struct standings *out, ckpt_store *local, const char *run)
{
    *out = (struct standings){0};
    TRY(log_look_from(&local->log, 0, look_at_local, &(struct local_query){out, run}, NULL));
    VEC_SORT(&out->all, summary_compare);
    VEC_EACH (standing, &out->all) {
        standing->parent = standings_find(out, standing->summary.parent);
        TRY(map_put(&out->by_id, &standing->summary.id, sizeof(struct uid), standing));
    }
    return CKPT_OK;
}

/* One that was removed everywhere before it arrived has never been part of the mirror's history. */
static const struct checkpoint_state *find_arrived(const struct run_state *mirrored, struct uid id)
{
    const struct checkpoint_state *known = run_find(mirrored, id);
    return known && known->is_discarded && known->added_at == known->references.until ? NULL
                                                                                      : known;
}

/* That of the mirror's copy, or else the one that it has granted to the job; or 0. */
static uint64_t known_generation(const struct run_state *mirrored, const struct summary *summary)
{
    const struct checkpoint_state *known = find_arrived(mirrored, summary->id);
    return known ? known->summary.generation : run_granted_generation(mirrored, summary->claim);
}

/* A job that started afresh, because it could load nothing, goes on from nothing. */
static bool was_passed_by(const struct standing *earlier, const struct standing *standing)
{
    return !uid_is_set(standing->summary.claim) ||
           (earlier->summary.step < standing->summary.step &&
            (earlier->until == 0 || earlier->until >= standing->since));
}

/* A checkpoint whose job did not resume goes on from the one before it, which admitted it. NULL if
 * there is none, or if its parent is in the mirror alone. */
static struct standing *predecessor_of(const struct standings *standings, struct standing *standing,
                                       const struct run_state *mirrored)
{
    if (standing->parent ||
        (uid_is_set(standing->summary.parent) && run_find(mirrored, standing->summary.parent)))
        return standing->parent;
    for (size_t i = (size_t)(standing - standings->all.items); i-- > 0;)
        if (was_passed_by(&standings->all.items[i], standing))
            return &standings->all.items[i];
    return NULL;
}

/* The generation that the mirror has for its nearest ancestor, or 0. `*jobs` counts the changes of
 * generation since then. */
static uint64_t inherited_generation(uint64_t *jobs, const struct standings *standings,
                                     struct standing *standing, const struct run_state *mirrored)
{
    for (;;) {
        struct standing *before = predecessor_of(standings, standing, mirrored);
        if (!before) {
            const struct checkpoint_state *parent =
                find_arrived(mirrored, standing->summary.parent);
            VEC_EACH (held, &mirrored->held_saves) /* a resume may yet commit it */
                if (!parent && uid_equal(held->summary.id, standing->summary.parent))
                    parent = held;
            return parent ? parent->summary.generation : 0;
        }
        *jobs += before->summary.generation != standing->summary.generation;
        uint64_t known = known_generation(mirrored, &before->summary);
        if (known != 0)
            return known;
        standing = before;
    }
}

/* Jobs on different disks may have chosen the same generation. */
static bool is_of_other_job(const struct summary *a, const struct summary *b)
{
    return a->generation != b->generation ||
           (uid_is_set(a->claim) && uid_is_set(b->claim) && !uid_equal(a->claim, b->claim));
}

/* It must not pass a later checkpoint of this disk's that the mirror has already. */
static uint64_t highest_generation(const struct standings *standings,
                                   const struct standing *standing,
                                   const struct run_state *mirrored)
{
    for (const struct standing *later = standing + 1;
         later < standings->all.items + standings->all.count; later++) {
        const struct checkpoint_state *known = find_arrived(mirrored, later->summary.id);
        if (known && known->summary.generation == 0)
            return 0;
        if (known)
            return known->summary.generation - is_of_other_job(&later->summary, &standing->summary);
    }
    return UINT64_MAX;
}

/* Nor one of its own job's, which the nodes' disks may have forgotten. */
static uint64_t lowest_later_of_job(const struct summary *summary, const struct run_state *mirrored)
{
    VEC_EACH (other, &mirrored->checkpoints)
        if (uid_is_set(summary->claim) && uid_equal(other->summary.claim, summary->claim) &&
            other->summary.step > summary->step && find_arrived(mirrored, other->summary.id))
            return other->summary.generation;
    return UINT64_MAX;
}

/* Whether its generation is a job's, and has not merely come with a copy. */
static bool is_claimed(const struct run_state *mirrored)
{
    size_t count = mirrored->checkpoints.count, claims = mirrored->claims.count;
    return count == 0 ||
           mirrored->checkpoints.items[count - 1].summary.generation < mirrored->generation ||
           (claims > 0 && mirrored->claims.items[claims - 1].generation == mirrored->generation);
}

/* A rival may have copied a later checkpoint of its job before that had its claim. */
static uint64_t stay_behind_own(uint64_t granted, const struct standings *standings,
                                const struct standing *standing, const struct run_state *mirrored)
{
    VEC_EACH (later, &standings->all) {
        if (!standing || later <= standing ||
            !uid_equal(later->summary.claim, standing->summary.claim))
            continue;
        const struct checkpoint_state *known = find_arrived(mirrored, later->summary.id);
        granted = known ? min_u64(granted, known->summary.generation) : granted;
    }
    return granted;
}

/* Nor its child, which a node that never had this one may have placed. */
static uint64_t lowest_of_children(const struct summary *summary, const struct run_state *mirrored)
{
    VEC_EACH (other, &mirrored->checkpoints)
        if (uid_equal(other->summary.parent, summary->id) && other->summary.step > summary->step &&
            find_arrived(mirrored, other->summary.id))
            return other->summary.generation;
    return UINT64_MAX;
}

/* Checkpoints of one step that are of several generations here may be of one there. */
static void count_revision(struct summary *summary, const struct standings *standings,
                           const struct standing *standing, bool of_own_job)
{
    uint32_t revision = 0;
    for (const struct standing *earlier = standings->all.items; standing && earlier < standing;
         earlier++)
        revision += earlier->summary.step == summary->step &&
                    (!of_own_job || uid_equal(earlier->summary.claim, summary->claim));
    summary->revision = (uint32_t)max_u64(summary->revision, revision);
}

/* It may repeat the step that its job resumed from, of which the mirror has had more saves. */
static void pass_ancestor(struct summary *summary, const struct standing *standing,
                          const struct run_state *mirrored)
{
    for (uint32_t saves = 1; standing && standing->summary.step == summary->step; saves++) {
        const struct checkpoint_state *known = find_arrived(mirrored, standing->summary.parent);
        if (known && known->summary.generation == summary->generation &&
            known->summary.step == summary->step)
            summary->revision =
                (uint32_t)max_u64(summary->revision, known->summary.revision + saves);
        standing = standing->parent;
    }
}

/* The mirror may have given an ancestor a higher generation than it has here, and each job since
 * comes one later. They all stay below another job that has claimed the run. */
void standings_place(struct summary *summary, const struct standings *standings,
                     const struct run_state *mirrored)
{
    uint64_t known = known_generation(mirrored, summary), jobs = 0;
    struct standing *standing = standings_find(standings, summary->id);
    bool is_known = known != 0 || find_arrived(mirrored, summary->id);
    count_revision(summary, standings, standing, is_known);
    if (is_known) {
        summary->generation = find_arrived(mirrored, summary->id)
                                  ? known
                                  : min_u64(stay_behind_own(known, standings, standing, mirrored),
                                            lowest_of_children(summary, mirrored));
        return;
    }
    uint64_t inherited = standing ? inherited_generation(&jobs, standings, standing, mirrored) : 0;
    uint64_t highest = standing ? highest_generation(standings, standing, mirrored) : UINT64_MAX;
    highest = min_u64(highest, lowest_of_children(summary, mirrored));
    bool is_lifted = inherited != 0 && inherited + jobs > summary->generation;
    if (mirrored->generation > inherited && (is_claimed(mirrored) || is_lifted))
        highest = min_u64(highest, mirrored->generation - 1);
    uint64_t wanted = min_u64(highest, is_lifted ? inherited + jobs : summary->generation);
    summary->generation =
        min_u64(max_u64(inherited, wanted), lowest_later_of_job(summary, mirrored));
    pass_ancestor(summary, standing, mirrored);
}

/* The last of its ancestors that the mirror has, or NULL. */
static const struct checkpoint_state *find_fork(const struct standings *standings,
                                                struct standing *standing,
                                                const struct run_state *mirrored)
{
    for (;;) {
        struct standing *before = predecessor_of(standings, standing, mirrored);
        const struct checkpoint_state *known =
            find_arrived(mirrored, before ? before->summary.id : standing->summary.parent);
        if (known || !before)
            return known;
        standing = before;
    }
}

/* Whether its job has a claim by which it is, or would be, after `latest` in the mirror. */
static bool is_claimed_after(const struct summary *summary, const struct checkpoint_state *latest,
                             const struct run_state *mirrored)
{
    struct summary placed = *summary;
    placed.generation = run_granted_generation(mirrored, summary->claim);
    return placed.generation != 0 && summary_is_after(&placed, &latest->summary);
}

/* The latest was copied before its job's claim, which is later than this one's, and so ranks lower
 * than it should. */
static bool would_pass_later_claim(const struct standing *standing,
                                   const struct run_state *mirrored)
{
    const struct checkpoint_state *latest = run_last(mirrored, false);
    return latest && is_claimed_after(&standing->summary, latest, mirrored) &&
           run_granted_generation(mirrored, latest->summary.claim) >
               run_granted_generation(mirrored, standing->summary.claim);
}

/* After the fork, the mirror may have only what this disk has after the checkpoint too. */
static bool has_diverged(const struct standings *standings, struct standing *standing,
                         const struct run_state *mirrored)
{
    const struct checkpoint_state *latest = run_last(mirrored, false);
    if (!latest)
        return false;
    for (const struct standing *on = standing->parent; on && !run_find(mirrored, on->summary.id);
         on = on->parent)
        if (is_claimed_after(&on->summary, latest, mirrored) &&
            !would_pass_later_claim(on, mirrored))
            return false;
    const struct checkpoint_state *fork = find_fork(standings, standing, mirrored);
    if (fork && fork >= latest) /* unless another job has begun anew since the fork was removed */
        return !checkpoint_exists(fork) && latest->added_at > fork->references.until &&
               !uid_is_set(latest->summary.parent) &&
               !standings_find(standings, latest->summary.id);
    for (const struct checkpoint_state *other = fork ? fork + 1 : mirrored->checkpoints.items;
         other <= latest; other++) {
        const struct standing *local = standings_find(standings, other->summary.id);
        if (!local || local < standing)
            return true;
    }
    return false;
}

/* Whether a person has removed it, and has left nothing later. The policy removes a checkpoint in
 * the commit of another, which a person may have removed since. */
static bool was_removed_as_latest(const struct run_state *mirrored,
                                  const struct checkpoint_state *known)
{
    const struct checkpoint_state *latest = run_last(mirrored, false);
    if (checkpoint_exists(known) || (latest && known < latest))
        return false;
    VEC_EACH (other, &mirrored->checkpoints)
        if (other > known && known->references.until == max_u64(other->added_at, known->added_at))
            return false;
    return true;
}

/* A node that joins a job has nothing of what the job resumed from. */
static bool is_untraceable(const struct standing *standing, const struct run_state *mirrored)
{
    while (standing->parent)
        standing = standing->parent;
    return uid_is_set(standing->summary.parent) &&
           !find_arrived(mirrored, standing->summary.parent);
}

static void judge_one(const struct standings *standings, struct standing *standing,
                      const struct run_state *mirrored)
{
    const struct checkpoint_state *known = run_find(mirrored, standing->summary.id);
    standing->is_discarded = known && known->is_discarded;
    standing->is_untraced = false;
    if (known) {
        standing->is_set_aside = known->is_discarded || was_removed_as_latest(mirrored, known);
    } else if (standing->is_marked || would_pass_later_claim(standing, mirrored)) {
        standing->is_set_aside = true;
    } else {
        standing->is_set_aside =
            !standing->is_accepted && has_diverged(standings, standing, mirrored);
        standing->is_untraced = standing->is_set_aside && summary_is_share(&standing->summary) &&
                                is_untraceable(standing, mirrored);
    }
}

void standings_judge(struct standings *standings, const struct run_state *mirrored,
                     struct uid own_claim)
{
    uint64_t newest_known = run_granted_generation(mirrored, own_claim);
    size_t left = 0;
    VEC_EACH (standing, &standings->all)
        left += standing->exists;
    bool has_any = false;
    for (size_t i = standings->all.count; i-- > 0 && (left > 0 || !has_any);) {
        struct standing *standing = &standings->all.items[i];
        const struct summary *summary = &standing->summary;
        bool is_known = run_granted_generation(mirrored, summary->claim) != 0 ||
                        find_arrived(mirrored, summary->id);
        if (is_known)
            newest_known = max_u64(newest_known, known_generation(mirrored, summary));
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
        mirrored->checkpoints.count == 0 || newest_known >= mirrored->generation;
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

const struct standing *standings_last_set_aside(const struct standings *standings)
{
    const struct standing *last = NULL;
    VEC_EACH (standing, &standings->all)
        last = standing->is_set_aside && !standing->is_discarded ? standing : last;
    return last;
}

void standings_warn_of(const struct standing *last, ckpt_store *local, const char *run)
{
    if (last && !last->is_marked)
        store_warn(local,
                   "%s@%" PRId64 " (%.8s) in %s is not part of the history that the mirror has: it "
                   "stays there, but is neither resumed from nor copied",
                   run, last->summary.step, uid_hex(last->summary.id).text, store_address(local));
}

int standings_warn(ckpt_store *local, ckpt_store *remote, const char *run)
{
    struct standings standings;
    int rc = standings_read(&standings, local, remote, run, (struct uid){0});
    if (rc == CKPT_OK)
        standings_warn_of(standings_last_set_aside(&standings), local, run);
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
    const struct standing *standing = standings_find(standings, id);
    return standing && standing->is_set_aside;
}
