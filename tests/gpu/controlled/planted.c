/* The ordering tests can fail: with any one of the library's waits removed, they see wrong data. */
#include "tests/gpu/support/races.h"

static const race_fn races[] = {
    race_save,          race_deferred_save, race_fence_of_another_stream,
    race_blocking_save, race_load,          race_weights_load};

/* Gives the number of waits in the race, of which the `ignored`th, from 1, does nothing. */
static uint64_t run_without(bool *right, race_fn race, enum favour side, uint64_t ignored)
{
    doubles()->favour(side);
    struct track track = track_open(card_stream());
    uint64_t before = doubles()->counts().waits;
    doubles()->ignore_wait(before + ignored);
    *right = race(&track);
    doubles()->repair();
    track_close(&track);
    return doubles()->counts().waits - before;
}

Test(planted, every_removed_wait_gives_wrong_data)
{
    for (size_t i = 0; i < COUNT_OF(races); i++) {
        bool right, also_right;
        uint64_t waits = run_without(&right, races[i], FAVOUR_CALLER, 0);
        cr_assert(right && waits > 0, "race %zu", i);
        for (unsigned ignored = 1; ignored <= waits; ignored++) {
            run_without(&right, races[i], FAVOUR_CALLER, ignored);
            run_without(&also_right, races[i], FAVOUR_LIBRARY, ignored);
            cr_expect(!right || !also_right, "race %zu does not miss wait %u", i, ignored);
        }
    }
}

Test(planted, not_waiting_for_events_gives_wrong_data)
{
    for (size_t i = 0; i < COUNT_OF(races); i++) {
        struct track at = track_open(card_stream());
        doubles()->hasten_events();
        cr_expect(!races[i](&at), "race %zu", i);
        doubles()->repair();
        expect_cuda(cudaDeviceSynchronize());
        track_close(&at);
    }
}
