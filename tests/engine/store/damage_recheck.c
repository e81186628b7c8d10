/* Marks of damage on checkpoints whose bytes are back. */
#include "tests/support/upkeep.h"

static ckpt_store *store;

/* Of steps 1 to 3, step 2 is marked and whole. */
static void mark_step_2(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    save_steps(store, "run", 1, 3);
    const char *pack = file_of(store, "store", "run@2", "pack-");
    fixture_flip(pack, 10);
    cr_assert_eq(load_step(store, "run@2", 2), CKPT_ECORRUPT);
    fixture_flip(pack, 10);
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(damage_recheck, .init = mark_step_2, .fini = close_store);

Test(damage_recheck, a_resume_that_falls_back_does_not_pass_over_one)
{
    fixture_flip(file_of(store, "store", "run@3", "pack-"), 10);
    ckpt_run *run = fixture_run(store, "run");
    cr_assert_eq(must_resume(run, NULL), 2);
    expect_ok(ckpt_run_close(run));
}
