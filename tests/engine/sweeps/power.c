/* Each scenario with the power lost at each of its system calls, and proof that the sweep would
 * notice a missing sync. */
#include "base/map.h"
#include "tests/engine/sweeps/checker.h"
#include "tests/engine/sweeps/disk.h"

#include <stdlib.h>

TestSuite(power_loss, .init = sample_init);

enum {
    MOST_MOMENTS = 1000
};

static struct trial *place;
static struct promise pending[MOST_MOMENTS];

static void note_promise(unsigned moment)
{
    if (moment >= MOST_MOMENTS)
        abort();
    pending[moment] = place->pending;
}

/* Runs the scenario once, and returns its last moment. */
static unsigned record_run(const struct scenario *play, const char *ignored_syncs)
{
    place = scenario_prepare(play);
    scenario_reset(play);
    struct disk_watcher watcher = {note_promise, ignored_syncs, NULL};
    if (play->first_stage > 0) {
        struct fixture_files records = fixture_objects("disk", "/log/");
        watcher.unsynced_name =
            scratch_format(".%s", strstr(records.paths[records.count - 1], "/store/"));
        place->pending.least = 0;
    }
    disk_watch(scratch_path("disk"), watcher);
    ckpt_store *store;
    expect_ok(scenario_run(&store, play));
    ckpt_store_close(store);
    return disk_stop();
}

/* Many moments leave the same bytes, and owe the same. */
static bool is_new(struct map *seen, unsigned moment, uint64_t keep)
{
    uint64_t key[] = {disk_fingerprint(moment, keep), pending[moment].least, pending[moment].most,
                      pending[moment].finished};
    if (map_get(seen, key, sizeof key))
        return false;
    expect_ok(map_mark(seen, key, sizeof key));
    return true;
}

static int lose_power(const struct scenario *play, unsigned moment, uint64_t keep)
{
    disk_rebuild(moment, keep);
    sample_vouch_for_catalog(place->folder);
    int rc = check_store(play, place, pending[moment], NULL);
    if (rc == CKPT_OK)
        return rc;
    return fail_within(rc, "%s, moment %u, survival %d", play->name, moment, (int)keep);
}

/* The latest moments come first, since they owe the most. */
static int sweep(const struct scenario *play, const char *ignored_syncs, unsigned stride)
{
    unsigned last = record_run(play, ignored_syncs), found = 0;
    struct map seen = {0};
    int rc = CKPT_OK;
    uint64_t seeds = sweep_is_thorough ? 50 : 2;
    for (uint64_t keep = 0; keep < KEEP_AT_RANDOM + seeds; keep++)
        for (unsigned moment = last; rc == CKPT_OK && moment > 0; moment--)
            if (is_new(&seen, moment, keep) && found++ % stride == 0)
                rc = lose_power(play, moment, keep);
    map_free(&seen);
    cr_log_info("%s: %u moments, %u stores", play->name, last, found);
    return rc;
}

Test(power_loss, may_come_at_any_system_call)
{
    const struct scenario *const plays[] = {&first_save,
                                            &rotation,
                                            &save_by_ranks,
                                            &hundredth_record,
                                            &pruning,
                                            &collection,
                                            &collection_after_commit,
                                            &synchronization,
                                            &staged_copy,
                                            &mirroring,
                                            &reparation,
                                            &chain_save,
                                            &chain_pruning,
                                            &chain_sync};
    for (size_t i = 0; i < COUNT_OF(plays); i++)
        expect_ok(sweep(plays[i], NULL, scenario_stride(plays[i])));
}

#define DRAFT "/.ckpt-tmp-????????????????"

Test(power_loss, the_sweep_fails_without_any_one_kind_of_sync)
{
    static const struct {
        const char *ignored, *complaint;
    } syncs[] = {
        {"./store/saves/*" DRAFT "pack-*", "/pack-0-"},
        {"./store/saves/*" DRAFT "part-*", "/part-0"},
        {"./store/saves/*" DRAFT "root", "/root"},
        {"./store/log/*/*" DRAFT "*", "log"},
        {"./store" DRAFT "chunkpoint.store", "chunkpoint.store is damaged"},
        {"./store/saves/*", "run@1 is damaged"},
        {"./store/saves", "run@1 is damaged"},
        {"./store/log/*/*", "log"},
        {"./store/log/*", "log"},
        {"./store/log", "log"},
        {"./store", "were acknowledged"},
        {".", "were acknowledged"},
    };
    for (size_t i = 0; i < COUNT_OF(syncs); i++) {
        cr_assert_neq(sweep(&first_save, syncs[i].ignored, 1), CKPT_OK,
                      "nothing was lost without the syncs of %s", syncs[i].ignored);
        cr_assert(strstr(ckpt_error_message(), syncs[i].complaint), "without the syncs of %s: %s",
                  syncs[i].ignored, ckpt_error_message());
    }
}

/* These two sync a record that another process wrote, before they rely on it. */
Test(power_loss, the_sweep_fails_if_a_record_is_relied_on_before_it_is_safe)
{
    const char *old_folder = "./store/log/00000000/00";
    expect_error(sweep(&collection_after_commit, old_folder, 1), SAMPLE_WRONG, "acknowledged");
    expect_error(sweep(&hundredth_record, old_folder, 1), SAMPLE_WRONG, "log");
}
