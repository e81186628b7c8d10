/* A seeded simulation of many processes that use one store through the real engine, or with
 * --cluster the disks of several nodes and their mirror.
 *
 *     chunkpoint_simulation [--cluster] [--trace] [--tally] [--defect NAME] FIRST_SEED [COUNT]
 *
 * It stops at the first seed that breaks an invariant. A seed replays exactly, and --trace shows
 * each of its steps. With --tally it also fails if the seeds leave something untried. */
#include "tests/simulation/actors.h"
#include "tests/simulation/archive.h"
#include "tests/simulation/cluster/facts.h"
#include "tests/simulation/cluster/scenario.h"
#include "tests/simulation/harm.h"
#include "tests/simulation/model.h"
#include "tests/simulation/operator.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const defects[] = {
    [NO_DEFECT] = "none",
    [DEFECT_OVERWRITES] = "overwrites",
    [DEFECT_DROPS_PUTS] = "drops-puts",
    [DEFECT_DENIES_PUTS] = "denies-puts",
    [DEFECT_SKIPS_SYNCS] = "skips-syncs",
    [DEFECT_KEEPS_PACKS] = "keeps-packs",
    [DEFECT_FLIPS_BITS] = "flips-bits",
    [DEFECT_NEVER_ANSWERS] = "never-answers",
};

static const struct weather calm = {.latency = MS};

/* Each seed has some kinds of mishap and lacks others, so that none always hides another. */
static unsigned any_odds(unsigned shortest)
{
    return one_in(2) ? shortest << random_below(4) : 0;
}

static struct weather any_weather(void)
{
    struct weather chosen = {.latency = MS << random_below(5)};
    if (one_in(10))
        return chosen;
    chosen.failure = any_odds(40);
    chosen.lost_reply = any_odds(20);
    chosen.late_arrival = any_odds(20);
    chosen.outage = any_odds(150);
    chosen.stop = any_odds(50);
    chosen.crash = any_odds(200);
    chosen.clock_jump = any_odds(100);
    chosen.stale_lookup = any_odds(1);
    chosen.listing_lag = one_in(4) ? 200 * chosen.latency : 0;
    return chosen;
}

static void start_several(uint64_t most, const char *role, void *(*act)(void *))
{
    for (uint64_t left = random_below(most + 1); left > 0; left--)
        actor_start(role, act, NULL);
}

static void act_alone(const char *role, void *(*act)(void *))
{
    actor_start(role, act, NULL);
    world_run();
}

/* Everybody at once, in any weather. */
static void storm(bool copies)
{
    store_set_weather(any_weather());
    struct keeping script_rules = any_policy();
    for (uint64_t left = 2 + random_below(3); left > 0; left--)
        job_start(one_in(4), script_rules);
    start_several(2, "reader", act_as_reader);
    start_several(2, "editor", act_as_editor);
    start_several(2, "collector", act_as_collector);
    if (one_in(3))
        actor_start("vandal", act_as_vandal, NULL);
    if (one_in(4))
        actor_start("archivist", act_as_archivist, NULL);
    if (copies)
        actor_start("copier", act_as_copier, NULL);
    world_run();
    store_set_weather(calm);
}

static void simulate(void)
{
    requests_begin();
    ledger_begin();
    model_begin();
    share_choose_sizes();
    store_set_weather(calm);
    if (one_in(12)) {
        actor_start("founder", act_as_founder, NULL)->has_catalog = false;
        world_run();
    }
    bool copies = one_in(3);
    storm(copies);
    if (copies)
        act_alone("heir", act_as_heir);
    if (one_in(2))
        act_alone("job", act_as_last_job);
    act_alone("auditor", act_as_auditor);
    if (one_in(3))
        act_alone("purger", act_as_purger);
    harms_clear();
    for (enum site site = HOME; site < SITES; site++)
        site_clear(site);
}

static int usage(void)
{
    fprintf(stderr, "usage: chunkpoint_simulation [--cluster] [--trace] [--tally] [--defect NAME] "
                    "FIRST_SEED [COUNT]\n");
    return 2;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"cluster", no_argument, NULL, 'n'},
                                            {"trace", no_argument, NULL, 't'},
                                            {"tally", no_argument, NULL, 'c'},
                                            {"defect", required_argument, NULL, 'd'},
                                            {0}};
    bool prints_trace = false, tallies = false, is_cluster = false;
    size_t planted = NO_DEFECT;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        prints_trace |= option == 't';
        tallies |= option == 'c';
        is_cluster |= option == 'n';
        while (option == 'd' && planted < COUNT_OF(defects) &&
               strcmp(optarg, defects[planted]) != 0)
            planted++;
        if (option == '?' || planted == COUNT_OF(defects))
            return usage();
    }
    if (optind == argc)
        return usage();
    uint64_t first = strtoull(argv[optind], NULL, 10);
    uint64_t count = optind + 1 < argc ? strtoull(argv[optind + 1], NULL, 10) : 1;

    /* With no cache folder, each store handle has a private catalog, as if on a host of its own. */
    unsetenv("HOME");
    unsetenv("XDG_CACHE_HOME");
    store_register((enum defect)planted);
    for (uint64_t seed = first; seed < first + count; seed++) {
        world_begin(seed, prints_trace);
        if (is_cluster)
            cluster_simulate();
        else
            simulate();
        printf("seed %" PRIu64 " passes: %" PRIu64 " records, %d checkpoints, trace %016" PRIx64
               "\n",
               seed, is_cluster ? facts.record_count : model_last_record(),
               is_cluster ? (int)facts.versions.count : model_checkpoint_count(), world_hash());
    }
    if (!tallies || tally_report(is_cluster))
        return 0;
    printf("something that is counted above never happened\n");
    return 1;
}
