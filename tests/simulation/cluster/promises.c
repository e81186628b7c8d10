#include "tests/simulation/cluster/promises.h"

#include "tests/simulation/client.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <string.h>

/* What happened before this, the job is sure to have seen. */
static int64_t horizon_of(const struct launch *launch)
{
    return launch->began_at - store_weather()->listing_lag;
}

/* Whether a disk was right to remove its share was checked when it did. */
static bool is_whole_on_disks(const struct version *version)
{
    for (enum site disk = DISK; disk < SITES; disk++)
        if (version->save->launch->disks >> disk & 1 && !holding_of(disk, version))
            return false;
    return true;
}

static bool is_on_disks(const struct launch *launch, const struct version *version)
{
    return is_whole_on_disks(version) && (version->save->launch->disks & ~launch->disks) == 0;
}

static bool is_in_mirror(const struct launch *launch, const struct version *version)
{
    const struct holding *copy = launch->has_mirror ? holding_of(MIRROR, version) : NULL;
    return copy && copy->harmed_at == NEVER && copy->since < horizon_of(launch);
}

static bool has_some_of(const struct launch *launch, const struct version *version)
{
    for (enum site disk = DISK; disk < SITES; disk++)
        if (launch->disks >> disk & 1 && holding_of(disk, version))
            return true;
    return false;
}

/* Its job never had the mirror's word, and the mirror has gone on from another. */
static bool may_be_set_aside(const struct version *version)
{
    return !version->save->launch->granted_at && holdings_mirror_has_left(version);
}

static bool can_load(const struct launch *launch, const struct version *version)
{
    bool reaches_disks = launch->has_exchange || __builtin_popcount(launch->disks) == 1;
    /* Without an exchange function, several nodes read from the mirror. */
    return is_in_mirror(launch, version) || (is_on_disks(launch, version) && reaches_disks &&
                                             !(launch->has_mirror && may_be_set_aside(version)));
}

static void check_fresh_start(const struct launch *launch)
{
    VEC_EACH (version, &facts.versions)
        require(version->condemned_at != NEVER || !(is_in_mirror(launch, version) ||
                                                    (version->acknowledged_at < launch->began_at &&
                                                     has_some_of(launch, version))),
                "a job started afresh, although it had step %d", version_step(version));
}

static void check_against_tip(const struct launch *launch, const struct version *resumed,
                              bool has_warned)
{
    const struct version *tip = facts_tip(launch->began_at);
    if (!tip || tip == resumed || version_descends(resumed, tip))
        return;
    bool goes_back = version_descends(tip, resumed);
    bool is_ordered = goes_back || (launch->has_mirror && tip->save->launch->granted_at);
    require(!is_ordered || !can_load(launch, tip), "a job resumed step %d, and could have had %d",
            version_step(resumed), version_step(tip));
    if (!goes_back || !has_some_of(launch, tip))
        return;
    require(has_warned, "a job went back from step %d to step %d in silence", version_step(tip),
            version_step(resumed));
    tally(RESUME_FALLS_BACK, true);
}

static void check_against_mirror(const struct launch *launch, const struct version *resumed)
{
    const struct holding *copy = holdings_mirror_latest();
    const struct version *latest = copy ? copy->version : NULL;
    if (!latest || latest == resumed || latest->condemned_at != NEVER ||
        !is_in_mirror(launch, latest))
        return;
    require(version_may_succeed(resumed, latest),
            "a job resumed step %d of a stale disk, and the mirror has step %d",
            version_step(resumed), version_step(latest));
}

static void tally_resume(const struct launch *launch, const struct version *resumed)
{
    const struct launch *saver = resumed->save->launch;
    bool had_nodes = __builtin_popcount(saver->disks) > 1;
    bool is_local = is_on_disks(launch, resumed);
    tally(RESUME_REORDERED, had_nodes && is_local && saver->disk_of[0] != launch->disk_of[0]);
    tally(RESUME_MIXED, had_nodes && !is_local && has_some_of(launch, resumed));
    tally(RESUME_ELSEWHERE, had_nodes && !has_some_of(launch, resumed));
    tally(RESUME_RESHARDED, had_nodes && saver->job.world_size != launch->job.world_size);
    tally(RESUME_UNACKNOWLEDGED, had_nodes && resumed->acknowledged_at == NEVER);
    tally(RESUME_WITHOUT_EXCHANGE, __builtin_popcount(launch->disks) > 1 && !launch->has_exchange);
}

void promise_resume(const struct launch *launch, const struct version *resumed, bool has_warned)
{
    if (!resumed) {
        check_fresh_start(launch);
        return;
    }
    require(!launch->has_mirror || resumed->removed_at >= horizon_of(launch),
            "a job resumed step %d, which was removed everywhere", version_step(resumed));
    require(!resumed->save->has_failed, "a job resumed step %d, which was reported as failed",
            version_step(resumed));
    check_against_tip(launch, resumed, has_warned);
    check_against_mirror(launch, resumed);
    tally_resume(launch, resumed);
}

unsigned promise_resume_refusals(const struct launch *launch)
{
    const struct version *tip = facts_tip(launch->began_at);
    const struct holding *latest = holdings_mirror_latest();
    bool is_sure =
        (tip && can_load(launch, tip)) ||
        (latest && latest->version->condemned_at == NEVER && is_in_mirror(launch, latest->version));
    bool is_overtaken = launch_has_rival(launch) || launch_meets_removal(launch);
    return (is_sure && !is_overtaken ? 0 : DAMAGED | CONFLICT) | (is_overtaken ? NOT_FOUND : 0);
}

void promise_no_fence(const struct launch *launch, int status)
{
    const char *message = ckpt_error_message();
    if (status == CKPT_OK || process_self()->dead ||
        !(strstr(message, "has taken over") || strstr(message, "took over")))
        return;
    require(launch_has_rival(launch), "a job without a rival was fenced: %s", message);
    tally(strstr(message, "before this one reached it") ? YIELDED : FENCED, true);
}

void promise_mirrored(const struct version *version)
{
    require(holdings_have_mirrored(version),
            "step %d was reported as mirrored before it was durable there", version_step(version));
    tally(MIRRORED, true);
}

/* Counts the later steps that its job has acknowledged, or may have. */
static bool is_kept_by_mirror(const struct version *version)
{
    uint64_t steps = 0;
    VEC_EACH (later, &facts.attempts)
        if (later->launch == version->save->launch && later->step > version->save->step)
            steps |= UINT64_C(1) << later->step % 64;
    return facts.mirror_rules.last == 0 || __builtin_popcountll(steps) < facts.mirror_rules.last ||
           (version_is_among_best(version, facts.mirror_rules.lowest) &&
            !version->save->is_scored_late);
}

void promise_caught_up(const struct launch *launch, int64_t since)
{
    VEC_EACH (version, &facts.versions) {
        if (version->save->launch != launch || version->acknowledged_at > since ||
            version->condemned_at != NEVER || !is_kept_by_mirror(version) ||
            (launch_has_rival(launch) && (!launch->granted_at || !is_whole_on_disks(version))))
            continue;
        promise_mirrored(version);
        /* Only on several nodes does the wait bring the ranks together. */
        require(!version->save->has_been_scored || version->is_scored_in_mirror ||
                    __builtin_popcount(launch->disks) == 1 || launch_has_rival(launch) ||
                    store_is_troubled(),
                "the mirror has caught up, but lacks the loss of step %d", version_step(version));
    }
    const struct version *tip = facts_tip(since);
    const struct holding *copy = tip && is_whole_on_disks(tip) ? holding_of(MIRROR, tip) : NULL;
    require(!copy || tip->save->launch != launch || copy->harmed_at >= since,
            "the mirror has caught up, but lacks a pack of step %d", version_step(tip));
}

static void check_failures_stay_undone(void)
{
    VEC_EACH (version, &facts.versions)
        require(!version->save->has_failed || !holdings_have_mirrored(version),
                "step %d was reported as failed, and is in the mirror", version_step(version));
}

void promise_drained(void)
{
    check_failures_stay_undone();
    const struct version *tip = facts_tip(NEVER);
    if (!tip || !is_whole_on_disks(tip) || !tip->save->launch->has_mirror || may_be_set_aside(tip))
        return;
    const struct holding *latest = holdings_mirror_latest();
    uint64_t granted_at = tip->save->launch->granted_at;
    if (latest && (!granted_at || granted_at > latest->record) && holdings_have_mirrored(tip) &&
        latest->version->save->launch->granted_at > 0 && !version_descends(tip, latest->version) &&
        !version_descends(latest->version, tip) && latest->version != tip)
        return; /* a job with a claim has passed one that had none yet */
    require(latest && (latest->version == tip || version_descends(latest->version, tip)),
            "every disk was drained, and the mirror has step %d in place of %d",
            version_step(latest ? latest->version : NULL), version_step(tip));
    require(latest->version != tip || latest->harmed_at == NEVER,
            "every disk was drained, and the mirror lacks a pack of step %d", version_step(tip));
    VEC_EACH (version, &facts.versions)
        require(version->save->launch != tip->save->launch || version->acknowledged_at == NEVER ||
                    version->condemned_at != NEVER || !is_whole_on_disks(version) ||
                    !is_kept_by_mirror(version) || holdings_have_mirrored(version),
                "every disk was drained, and the mirror never got step %d", version_step(version));
}
