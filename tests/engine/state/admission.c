/* Generations: which job may save which step, and what then counts as the latest. */
#include "tests/support/upkeep.h"

static ckpt_store *store;
static ckpt_run *run, *other;

static void open_store(void)
{
    store = fixture_store("store");
}

static void close_all(void)
{
    faults_release(); /* or a test that failed would wait for its own hung save */
    ckpt_run_close(run);
    ckpt_run_close(other);
    ckpt_store_close(store);
}

TestSuite(generations, .init = open_store, .fini = close_all);

static const ckpt_save_options overwrite = {.struct_size = sizeof overwrite,
                                            .flags = CKPT_SAVE_OVERWRITE};

static ckpt_run *open_import(void)
{
    return fixture_run_with(store, "run", (ckpt_run_options){.flags = CKPT_RUN_IMPORT});
}

Test(generations, saves_after_a_rollback_are_kept_and_become_the_latest)
{
    other = open_job(store, "run", RULES(LAST(3)));
    expect_ok(save_step(other, 500));
    expect_ok(save_step(other, 600));
    expect_ok(save_step(other, 1000));
    run = fixture_run(store, "run");
    cr_assert_eq(must_resume(run, "500"), 500);
    expect_ok(save_step(run, 600));
    expect_text(fixture_steps(store, "run"), "600 1000 600");
    expect_text(id_of(store, "run@600"), id_of(store, "run@latest"));
    expect_text(query_text(store, "SELECT p.step FROM runs JOIN checkpoints c ON c.id = latest_id "
                                  "JOIN checkpoints p ON p.id = c.parent"),
                "500");
    expect_ok(save_step(run, 700));
    expect_ok(save_step(run, 800));
    expect_text(fixture_steps(store, "run"), "1000 600 700 800");
    expect_ok(save_step(run, 1001));
    expect_text(fixture_steps(store, "run"), "700 800 1001");
}

Test(generations, a_job_that_is_still_alive_fails_once_its_successor_has_saved)
{
    other = fixture_run(store, "run");
    expect_ok(save_step(other, 1));
    run = fixture_run(store, "run");
    must_resume(run, NULL);
    expect_ok(save_step(other, 2)); /* resuming alone claims nothing */
    expect_ok(save_step(run, 2));
    expect_error(save_step(other, 3), CKPT_ECONFLICT, "a newer job has taken over run \"run\"");
    expect_error(save_with(other, 1, overwrite), CKPT_ECONFLICT, "a newer job");
    expect_ok(save_step(run, 3));
    expect_text(fixture_steps(store, "run"), "1 2 2 3");
}

Test(generations, a_successor_fences_the_save_that_is_in_flight)
{
    other = fixture_run(store, "run");
    expect_ok(save_step(other, 1));
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .times = 1, .hang = true});
    ckpt_piece w = step_tensor(9);
    expect_ok(fixture_submit(NULL, other, 9, &w, 1));
    faults_await_hung(1);
    save_steps(store, "run", 2, 2);
    faults_release();
    expect_error(ckpt_run_close(other), CKPT_ECONFLICT, "a newer job has taken over");
    other = NULL;
    reopen(&store, "store");
    expect_text(fixture_steps(store, "run"), "1 2");
    cr_assert_eq(fixture_objects("store", "/root").count, 2);
    expect_whole_and_clean("store");
}

static int rotate_under_the_load(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op != FAULT_GET || !strstr(event->key, "/pack-"))
        return CKPT_OK;
    faults_set_hook(NULL, NULL);
    TRY(save_step(other, 2));
    return collect(NULL, store, 0);
}

Test(generations, a_resume_moves_on_when_its_predecessor_rotates_the_checkpoint_away)
{
    other = open_job(store, "run", RULES(LAST(1)));
    expect_ok(save_step(other, 1));
    run = fixture_run(store, "run");
    faults_add((struct fault){.ops = FAULT_PUT, .key = "leases/", .status = CKPT_EACCESS});
    faults_set_hook(rotate_under_the_load, NULL);
    cr_assert_eq(must_resume(run, NULL), 2);

    ckpt_piece renamed = fixture_tensor("renamed", 1, 0);
    expect_ok(ckpt_run_save(run, 3, &renamed, 1, NULL));
    int64_t step;
    expect_error(resume_step(&step, run, NULL, CKPT_RESUME_AUTO), CKPT_ENOTFOUND,
                 "run@3 has no tensor \"w\"");
}

Test(generations, a_job_that_did_not_resume_may_only_go_on_or_overwrite)
{
    save_steps(store, "run", 1, 3);
    run = fixture_run(store, "run");
    expect_error(save_step(run, 3), CKPT_EEXISTS, "is at step 3 already");
    expect_error(save_step(run, 0), CKPT_EEXISTS, "resume first");
    const char *replaced = id_of(store, "run@2");
    expect_ok(save_with(run, 2, overwrite));
    expect_text(fixture_steps(store, "run"), "1 3 2");
    cr_assert_str_neq(id_of(store, "run@latest"), replaced);
    expect_ok(save_step(run, 3));
    other = fixture_run(store, "run");
    expect_ok(save_step(other, 4));
}

Test(generations, a_job_goes_back_on_itself_only_by_overwriting)
{
    run = fixture_run(store, "run");
    expect_ok(save_step(run, 10));
    expect_error(save_step(run, 5), CKPT_EEXISTS, "is at step 10 already");
    expect_ok(save_with(run, 5, overwrite));
    expect_ok(save_step(run, 6));
    expect_text(fixture_steps(store, "run"), "10 5 6");
}

Test(generations, overwriting_spares_a_tagged_checkpoint)
{
    run = fixture_run(store, "run");
    expect_ok(save_step(run, 1));
    expect_ok(ckpt_store_tag(store, "run@1", "paper"));
    expect_ok(save_with(run, 1, overwrite));
    expect_ok(save_with(run, 1, overwrite));
    expect_text(fixture_steps(store, "run"), "1 1");
    cr_assert_str_neq(id_of(store, "run@paper"), id_of(store, "run@1"));
    expect_text(query_text(store, "SELECT latest_id FROM runs"), id_of(store, "run"));
}

Test(generations, a_first_save_below_the_resumed_step_needs_overwriting)
{
    save_steps(store, "run", 9, 10);
    run = fixture_run(store, "run");
    must_resume(run, NULL);
    expect_error(save_step(run, 1), CKPT_EEXISTS, "was resumed from step 10");
    expect_error(save_step(run, 9), CKPT_EEXISTS, "count on from the resumed step");
    expect_ok(save_with(run, 1, overwrite));
    expect_text(fixture_steps(store, "run"), "9 10 1");

    other = fixture_run(store, "fork");
    must_resume(other, "run@10");
    expect_ok(save_step(other, 0));
}

Test(generations, imports_come_in_any_order_and_fence_nobody)
{
    other = open_import();
    expect_ok(save_step(other, 30));
    expect_ok(save_step(other, 10));
    expect_error(save_step(other, 10), CKPT_EEXISTS, "run@10 exists already");
    expect_ok(save_with(other, 10, overwrite));
    run = fixture_run(store, "run");
    cr_assert_eq(must_resume(run, NULL), 30);
    expect_ok(save_step(run, 40));
    expect_ok(save_step(other, 35));
    expect_ok(save_step(run, 50));
    expect_text(fixture_steps(store, "run"), "10 30 35 40 50");
}

Test(generations, an_import_never_stands_in_for_a_step_that_the_job_reaches_later)
{
    run = fixture_run(store, "run");
    expect_ok(save_step(run, 1));
    other = open_import();
    ckpt_piece foreign = step_tensor(99);
    expect_ok(ckpt_run_save(other, 2, &foreign, 1, NULL));
    expect_ok(save_step(run, 2));
    expect_ok(load_step(store, "run@2", 2));
}

Test(generations, of_two_imports_that_race_for_a_step_one_fails)
{
    other = open_import();
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .times = 1, .hang = true});
    ckpt_piece w = step_tensor(99);
    expect_ok(fixture_submit(NULL, other, 1, &w, 1));
    faults_await_hung(1);
    run = open_import();
    expect_ok(save_step(run, 1));
    faults_release();
    expect_error(ckpt_run_wait(other, CKPT_FOREVER), CKPT_EEXISTS, "exists already");
    expect_ok(load_step(store, "run@1", 1));
}

Test(generations, resuming_takes_the_latest_a_step_or_the_best_and_never_guesses)
{
    int64_t step;
    run = open_job(store, "run", RULES(LAST(5), LOWEST("loss", 1)));
    cr_assert_eq(must_resume(run, NULL), -1);
    expect_error(resume_step(&step, run, NULL, CKPT_RESUME_MUST), CKPT_ENOTFOUND, "no checkpoint");
    expect_error(resume_step(&step, run, "best", CKPT_RESUME_AUTO), CKPT_ENOTFOUND, "no run");
    for (int i = 1; i <= 3; i++)
        expect_ok(save_loss(run, i, i != 2));
    cr_assert_eq(must_resume(run, "latest"), 3);
    cr_assert_eq(must_resume(run, "best"), 2);
    cr_assert_eq(must_resume(run, "1"), 1);
    expect_error(resume_step(&step, run, "7", CKPT_RESUME_AUTO), CKPT_ENOTFOUND, "3, 2, 1");
    expect_error(resume_step(&step, run, NULL, CKPT_RESUME_FRESH), CKPT_EEXISTS,
                 "cannot start fresh");
}

Test(generations, a_fork_and_its_parent_outlive_each_other)
{
    save_steps(store, "parent", 1, 2);
    for (int i = 0; i < 2; i++) {
        ckpt_run *fork = fixture_run(store, i ? "short" : "long");
        cr_assert_eq(must_resume(fork, "parent@1"), 1);
        ckpt_piece w = step_tensor(1);
        expect_ok(ckpt_run_save(fork, 5, &w, 1, NULL));
        expect_ok(ckpt_run_close(fork));
    }
    cr_assert_eq(fixture_objects("store", "/pack-").count, 2);
    expect_ok(ckpt_store_remove(store, "short@5", 0));
    reopen(&store, "store");
    expect_ok(load_step(store, "parent@1", 1));
    expect_ok(ckpt_store_remove(store, "parent@1", 0));
    reopen(&store, "store");
    expect_ok(load_step(store, "long@5", 1));
    expect_whole_and_clean("store");
    expect_ok(ckpt_store_remove(store, "long@5", 0));
    reopen(&store, "store");
    cr_assert_eq(fixture_objects("store", "/pack-").count, 1);
}
