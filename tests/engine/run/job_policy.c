/* Whose policy a run has: its job's, or a person's. */
#include "engine/store/store.h"
#include "tests/support/upkeep.h"

static ckpt_store *store, *remote;

static void open_stores(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    remote = fixture_store("mirror");
}

static void close_stores(void)
{
    ckpt_store_close(store);
    ckpt_store_close(remote);
}

TestSuite(job_policy, .init = open_stores, .fini = close_stores);

static const char *rules_in(ckpt_store *where)
{
    return query_text(where, "SELECT rule FROM policies");
}

static void run_script(ckpt_store *where, ckpt_run_options options)
{
    ckpt_run *run = fixture_run_with(where, "run", options);
    int64_t step = must_resume(run, NULL);
    expect_ok(save_step(run, step + 1));
    expect_ok(ckpt_run_close(run));
}

Test(job_policy, the_same_script_leaves_a_change_alone_and_an_edited_one_does_not)
{
    const ckpt_run_options script = {.rules = RULES(LAST(2))};
    run_script(store, script);
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(5))));
    run_script(store, script);
    run_script(store, (ckpt_run_options){0});
    take_snapshot(store);
    reopen(&store, "store");
    run_script(store, script);
    expect_text(rules_in(store), "keep-last 5");

    expect_ok(sync_stores(store, remote, NULL));
    run_script(remote, script);
    expect_text(rules_in(remote), "keep-last 5");

    run_script(store, (ckpt_run_options){.rules = RULES(LAST(3))});
    expect_text(rules_in(store), "keep-last 3");
}

Test(job_policy, the_same_goes_for_a_mirror)
{
    ckpt_run_options script = {.mirror = remote, .mirror_rules = RULES(LAST(2))};
    run_script(store, script);
    expect_ok(ckpt_store_set_policy(remote, "run", NULL, 0));
    for (int i = 0; i < 3; i++)
        run_script(store, script);
    expect_text(fixture_steps(remote, "run"), "0 1 2 3");
    run_script(store, (ckpt_run_options){.mirror = remote, .mirror_rules = RULES(LAST(1))});
    expect_text(fixture_steps(remote, "run"), "4");
}

Test(job_policy, a_store_that_is_wiped_under_a_job_gets_the_policy_that_it_had)
{
    ckpt_run *run = open_job(store, "run", RULES(LAST(1)));
    expect_ok(save_step(run, 1));
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(2))));
    expect_ok(save_step(run, 2));
    background_finish(store);
    scratch_remove(scratch_path("store"));
    for (int step = 3; step <= 6; step++)
        expect_ok(save_step(run, step));
    expect_ok(ckpt_run_close(run));
    expect_text(fixture_steps(store, "run"), "5 6");
}
