/* The fallback for a rollback, when the new line's first checkpoint gets another manifest. */
#include "tests/support/upkeep.h"

Test(rollback, a_repeated_step_gives_a_removed_fallback_no_heir)
{
    fixture_in_memory();
    ckpt_store *store = fixture_store("store");
    save_steps(store, "run", 1, 5);
    ckpt_run *run = fixture_run(store, "run");
    must_resume(run, "1");
    expect_ok(save_step(run, 2));
    expect_ok(ckpt_store_remove(store, "run@5", 0));
    expect_ok(save_step(run, 2));
    expect_ok(ckpt_run_close(run));
    take_snapshot(store);
    reopen(&store, "store");

    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(1))));
    ckpt_table *decisions;
    expect_ok(ckpt_store_prune(&decisions, store, "run", 0));
    ckpt_table_free(decisions);
    expect_text(fixture_steps(store, "run"), "2");
    ckpt_store_close(store);
}
