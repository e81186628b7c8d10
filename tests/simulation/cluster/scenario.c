#include "tests/simulation/cluster/scenario.h"

#include "tests/simulation/cluster/promises.h"
#include "tests/simulation/cluster/training.h"
#include "tests/simulation/cluster/upkeep.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"

#include <string.h>

enum {
    DISKS = SITES - DISK,
    MOST_NODES = 3,
    MOST_SPARES = 2,
    MOST_FALLBACKS = 2 /* one before a rollback, and one that has diverged */
};

static const struct weather calm = {.latency = MS};

/* The nodes that the scheduler last gave the run are the first `count`. */
static struct {
    enum site disks[DISKS];
    uint32_t count, ranks_each;
} allocation;

static unsigned any_odds(unsigned shortest)
{
    return one_in(3) ? shortest << random_below(4) : 0;
}

/* A job makes many more calls here than in one store, so each is struck less often. */
static struct weather any_weather(void)
{
    struct weather chosen = {.latency = MS << random_below(4)};
    if (one_in(2))
        return chosen;
    chosen.failure = any_odds(200);
    chosen.lost_reply = any_odds(100);
    chosen.late_arrival = any_odds(100);
    chosen.outage = any_odds(1000);
    chosen.stop = any_odds(400);
    chosen.crash = any_odds(1000);
    chosen.clock_jump = any_odds(500);
    chosen.stale_lookup = any_odds(1);
    chosen.listing_lag = one_in(4) ? 200 * chosen.latency : 0;
    return chosen;
}

static void swap_disks(uint64_t a, uint64_t b)
{
    enum site kept = allocation.disks[a];
    allocation.disks[a] = allocation.disks[b];
    allocation.disks[b] = kept;
}

static void shuffle_disks(uint32_t count)
{
    for (uint32_t i = count; i > 1; i--)
        swap_disks(i - 1, random_below(i));
}

static void choose_sizes(void)
{
    allocation.count = one_in(4) ? 1 : 2 + one_in(3);
    allocation.ranks_each = 1 + one_in(3);
}

static void reschedule(bool moves)
{
    if (one_in(5))
        choose_sizes();
    if (moves || one_in(8))
        for (uint32_t i = 0; i < allocation.count; i++)
            swap_disks(i, DISKS - 1 - i);
    else if (one_in(4))
        swap_disks(random_below(allocation.count), MOST_NODES + random_below(DISKS - MOST_NODES));
    shuffle_disks(allocation.count);
}

static struct launch *any_launch(bool has_mirror)
{
    struct launch *launch = launch_new();
    launch->has_mirror = has_mirror;
    launch->has_exchange = !one_in(has_mirror ? 5 : 20);
    /* On one disk, the ranks stand for nodes that share it. */
    uint32_t ranks_each = allocation.ranks_each + (allocation.count == 1 && one_in(3));
    launch->job.world_size = allocation.count * ranks_each;
    bool interleaves = one_in(4);
    for (uint32_t rank = 0; rank < launch->job.world_size; rank++) {
        launch->disk_of[rank] =
            allocation.disks[interleaves ? rank % allocation.count : rank / ranks_each];
        launch->disks |= 1u << launch->disk_of[rank];
    }
    return launch;
}

static enum site any_used_disk(void)
{
    return allocation.disks[random_below(one_in(4) ? DISKS : allocation.count)];
}

static void start_drains(unsigned odds_against)
{
    for (enum site disk = DISK; disk < SITES; disk++)
        if (facts.has_mirror && holdings_at(disk, 0) && !one_in(odds_against))
            upkeep_start("drain", upkeep_drain, disk);
}

static void run_until_quiet(void)
{
    world_run();
    store_set_weather(calm);
}

/* One job, or two that overlap, and whatever goes on beside them. */
static void storm(void)
{
    store_set_weather(any_weather());
    uint64_t latency = (uint64_t)store_weather()->latency;
    if (one_in(4))
        start_drains(3);
    for (int job = 0, count = 1 + one_in(4); job < count; job++) {
        reschedule(job > 0 && one_in(2));
        training_start(any_launch(facts.has_mirror && !one_in(6)),
                       (int64_t)random_below(job && one_in(2) ? 150 * latency : latency));
    }
    if (one_in(4))
        upkeep_start("collector", upkeep_collect, any_used_disk());
    if (one_in(10))
        upkeep_start("blocker", upkeep_block, any_used_disk());
    if (facts.has_mirror && one_in(4))
        upkeep_start("collector", upkeep_collect, MIRROR);
    if (facts.has_mirror && one_in(10))
        upkeep_start("remover", upkeep_remove, any_used_disk());
    if (facts.has_mirror && one_in(10))
        upkeep_start("vandal", upkeep_lose_pack, MIRROR);
    run_until_quiet();
}

static void lull(void)
{
    if (one_in(4))
        start_drains(4);
    if (facts.has_mirror && one_in(10))
        upkeep_start("remover", upkeep_remove, any_used_disk());
    run_until_quiet();
    if (one_in(6))
        holdings_wipe(any_used_disk());
}

/* What takes no slot is kept wherever a whole checkpoint would be, so only the job's own are sure
 * to push it out. */
static bool may_rank(const struct version *version, const struct launch *last, int64_t count)
{
    VEC_EACH (other, &facts.attempts)
        count -=
            other->launch == last && !other->is_scored_late && other->loss < version->save->loss;
    return count > 0 ||
           (facts.rules.lowest + facts.mirror_rules.lowest > 0 && version->has_other_loss);
}

/* Once a job has gone past all that came before, its stores have only what the policy keeps. */
static void check_space(const struct launch *last, enum site where, struct keeping rules)
{
    int64_t older = 0;
    const struct holding *holding;
    for (size_t i = 0; (holding = holdings_at(where, i)); i++) {
        if (!holding->version)
            continue;
        require(!holding->is_held, "site %d still holds step %d", where,
                version_step(holding->version));
        older += holding->version->save->launch != last &&
                 !may_rank(holding->version, last, rules.lowest);
    }
    require(rules.last == 0 || rules.last > facts.rules.last + 1 ||
                older <= MOST_FALLBACKS + (share_has_deltas() ? MOST_SPARES : 0),
            "site %d keeps %d checkpoints of earlier jobs", where, (int)older);
}

static void run_last_job(void)
{
    reschedule(false);
    struct launch *last = any_launch(facts.has_mirror);
    training_start_last(last);
    run_until_quiet();
    for (enum site disk = DISK; last->has_tried && disk < SITES; disk++)
        if (last->disks >> disk & 1)
            check_space(last, disk, facts.rules);
    if (last->has_tried && last->has_mirror)
        check_space(last, MIRROR, facts.mirror_rules);
}

static struct keeping any_rules(void)
{
    struct keeping rules = {.last = one_in(8) ? 0 : 1 + one_in(3)};
    rules.lowest = rules.last && one_in(2) ? 1 + one_in(4) : 0;
    return rules;
}

static void begin(void)
{
    memset(&facts, 0, sizeof facts);
    facts.has_mirror = !one_in(5);
    facts.rules = any_rules();
    facts.mirror_has_own_rules = one_in(5);
    facts.mirror_rules = facts.mirror_has_own_rules ? any_rules() : facts.rules;
    share_choose_sizes();
    for (size_t i = 0; i < DISKS; i++)
        allocation.disks[i] = DISK + i;
    choose_sizes();
}

void cluster_simulate(void)
{
    begin();
    for (uint64_t left = 1 + random_below(4); left > 0; left--) {
        storm();
        if (left > 1)
            lull();
    }
    if (one_in(4))
        run_last_job();
    upkeep_take_request_to_drain();
    start_drains(0);
    run_until_quiet();
    if (upkeep_take_request_to_drain()) {
        start_drains(0);
        run_until_quiet();
    }
    if (facts.has_mirror)
        promise_drained();
    for (enum site site = MIRROR; site < SITES; site++)
        if (site_after(site, ""))
            upkeep_start("auditor", upkeep_audit, site);
    run_until_quiet();
    holdings_clear();
}
