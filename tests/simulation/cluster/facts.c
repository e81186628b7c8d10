#include "tests/simulation/cluster/facts.h"

#include "base/text.h"

#include <string.h>

struct facts facts;

struct launch *launch_new(void)
{
    require(facts.launches.count < MOST_LAUNCHES, "there are too many jobs");
    struct launch *launch = &facts.launches.items[facts.launches.count++];
    *launch = (struct launch){.began_at = NEVER, .ended_at = NEVER};
    return launch;
}

struct attempt *attempt_new(struct launch *launch)
{
    require(facts.attempts.count < MOST_ATTEMPTS, "there are too many saves");
    struct attempt *attempt = &facts.attempts.items[facts.attempts.count++];
    *attempt = (struct attempt){.launch = launch};
    launch->has_tried = true;
    return attempt;
}

struct version *version_find(struct uid id)
{
    VEC_EACH (version, &facts.versions)
        if (uid_equal(version->id, id))
            return version;
    return NULL;
}

struct version *version_named(const char *id)
{
    struct uid bytes;
    return text_to_bytes(&bytes, sizeof bytes, id) ? version_find(bytes) : NULL;
}

struct version *version_see(struct uid id, const ckpt_metric *metrics, size_t count)
{
    struct version *version = version_find(id);
    if (version)
        return version;
    require(count > 0 && strcmp(metrics[count - 1].name, "serial") == 0, "a metric was dropped");
    require(facts.versions.count < MOST_ATTEMPTS, "there are too many checkpoints");
    version = &facts.versions.items[facts.versions.count++];
    *version = (struct version){.id = id,
                                .save = &facts.attempts.items[(size_t)metrics[count - 1].value],
                                .acknowledged_at = NEVER,
                                .condemned_at = NEVER,
                                .removed_at = NEVER};
    return version;
}

int version_step(const struct version *version)
{
    return version ? (int)version->save->step : -1;
}

bool version_descends(const struct version *later, const struct version *earlier)
{
    for (const struct version *on = later; on; on = on->save->launch->resumed)
        if (on->save->launch == earlier->save->launch)
            return later != earlier && earlier->save <= on->save;
    return false;
}

/* They have used one disk at the same time, so either may have come last there. */
static bool launches_contend(const struct launch *a, const struct launch *b)
{
    return a != b && a->disks & b->disks && a->began_at <= b->ended_at &&
           b->began_at <= a->ended_at;
}

/* A job without a claim stands where the one does that it went on from. */
static uint64_t grant_of(const struct version *version)
{
    while (version && !version->save->launch->granted_at)
        version = version->save->launch->resumed;
    return version ? version->save->launch->granted_at : 0;
}

/* A job's claim also speaks for what it went on from. */
static uint64_t last_grant_for(const struct version *version)
{
    uint64_t last = grant_of(version);
    VEC_EACH (launch, &facts.launches)
        if (launch->resumed == version || version_descends(launch->resumed, version))
            last = max_u64(last, launch->granted_at);
    return last;
}

bool version_may_succeed(const struct version *later, const struct version *earlier)
{
    const struct launch *own = later->save->launch, *other = earlier->save->launch;
    /* Below a third job's claim, a job without one shares its predecessor's generation. */
    bool is_further = own->granted_at && own->granted_at == grant_of(earlier) &&
                      later->save->step >= earlier->save->step;
    return version_descends(later, earlier) ||
           (!version_descends(earlier, later) && (last_grant_for(later) > grant_of(earlier) ||
                                                  is_further || launches_contend(own, other)));
}

bool launch_has_rival(const struct launch *launch)
{
    VEC_EACH (other, &facts.launches)
        if (other != launch && other->has_tried && other->ended_at >= launch->began_at)
            return true;
    return false;
}

bool launch_meets_removal(const struct launch *launch)
{
    VEC_EACH (version, &facts.versions)
        if (version->condemned_at != NEVER && version->removed_at >= launch->began_at)
            return true;
    return false;
}

const struct version *facts_tip(int64_t then)
{
    const struct version *tip = NULL;
    VEC_EACH (version, &facts.versions)
        if (version->acknowledged_at < then && version->save->launch->has_tried &&
            !launch_has_rival(version->save->launch) && (!tip || version->save > tip->save))
            tip = version;
    return tip && tip->condemned_at == NEVER ? tip : NULL;
}

bool version_is_among_best(const struct version *version, int64_t count)
{
    const struct attempt *own = version->save;
    if (own->loss == NO_LOSS || version->has_other_loss)
        return false;
    VEC_EACH (other, &facts.attempts)
        count -= other->loss != NO_LOSS && other->loss < own->loss;
    return count > 0;
}

bool facts_have_two_roots(void)
{
    size_t roots = 0;
    VEC_EACH (launch, &facts.launches)
        roots += launch->has_tried && !launch->resumed;
    return roots > 1;
}
