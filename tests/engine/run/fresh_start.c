/* Whether a new run may start in a store whose listings show none of its saves yet. */
#include "engine/object/ids.h"
#include "tests/support/upkeep.h"

static bool rotates;

static int list_no_saves(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                         void *arg, const ckpt_call *call)
{
    ckpt_backend_ops prompt = {.struct_size = sizeof prompt};
    expect_ok(ckpt_backend_find(&prompt, &(void *){NULL}, "fault"));
    if (strcmp(prefix, KEY_SAVES) != 0)
        return prompt.list(self, prefix, after, found, arg, call);
    if (rotates) {
        ckpt_store *store = fixture_store("store");
        save_steps(store, "old", 2, 2);
        expect_ok(ckpt_store_remove(store, "old@1", 0));
        ckpt_store_close(store);
    }
    return CKPT_OK;
}

static int open_at_fault_address(void **self, ckpt_backend_traits *traits, const char *address,
                                 void *arg, const ckpt_call *call)
{
    (void)address;
    ckpt_backend_ops prompt = {.struct_size = sizeof prompt};
    expect_ok(ckpt_backend_find(&prompt, &arg, "fault"));
    return prompt.open(self, traits, faults_address(scratch_path("store")), arg, call);
}

Test(fresh_start, a_listing_that_lags_is_not_taken_for_a_half_copied_store)
{
    fixture_in_memory();
    ckpt_store *store = fixture_store("store");
    save_steps(store, "old", 1, 1);
    ckpt_store_close(store);

    ckpt_backend_ops lagging = {.struct_size = sizeof lagging};
    expect_ok(ckpt_backend_find(&lagging, &(void *){NULL}, "fault"));
    lagging.open = open_at_fault_address;
    lagging.list = list_no_saves;
    expect_ok(ckpt_backend_register("lagging", &lagging, NULL));
    expect_ok(ckpt_store_open(&store, "lagging://store", NULL));
    ckpt_run *run = fixture_run(store, "new");
    cr_assert_eq(must_resume(run, NULL), -1);
    rotates = true;
    cr_assert_eq(must_resume(run, NULL), -1);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}
