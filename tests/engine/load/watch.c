/* Watching a run from another handle, and what a late metric does to retention. */
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <inttypes.h>
#include <string.h>

#define HOLD(metric) RULE(CKPT_KEEP_UNMEASURED, 0, metric, 0)

static ckpt_store *trainers, *evaluators;
static ckpt_run *job, *evaluator;
static ckpt_watch *watch;

static void open_both(void)
{
    fixture_in_memory();
    trainers = fixture_store("store");
    evaluators = fixture_store("store");
    evaluator = fixture_run(evaluators, "run");
}

static void close_all(void)
{
    ckpt_watch_close(watch);
    ckpt_run_close(evaluator);
    ckpt_run_close(job);
    ckpt_store_close(evaluators);
    ckpt_store_close(trainers);
}

TestSuite(watch, .init = open_both, .fini = close_all);

/* It gives what is there, and then ends. */
static void start_watch(ckpt_watch_options options)
{
    ckpt_watch_close(watch);
    options.struct_size = sizeof options;
    options.idle_ms = options.idle_ms ? options.idle_ms : 1;
    expect_ok(ckpt_watch_open(&watch, evaluator, &options));
}

static void train(int64_t first, int64_t last)
{
    job = job ? job : open_job(trainers, "run", NULL, 0);
    for (int64_t step = first; step <= last; step++)
        expect_ok(save_step(job, step));
}

/* The steps that are given, and how it ends if that is not well. */
static const char *drain(void)
{
    const char *steps = "";
    ckpt_checkpoint *next;
    int rc;
    while ((rc = ckpt_watch_next(&next, watch, CKPT_FOREVER)) == CKPT_OK && next) {
        steps = scratch_format("%s%" PRId64 " ", steps, ckpt_checkpoint_info(next)->step);
        ckpt_checkpoint_close(next);
    }
    return scratch_format("%s%s", steps,
                          rc == CKPT_OK          ? "end"
                          : rc == CKPT_ETIMEDOUT ? "late"
                                                 : ckpt_error_message());
}

static void score(const char *ref, const char *metric, double value)
{
    expect_ok(ckpt_run_set_metrics(evaluator, ref, &(ckpt_metric){metric, value}, 1));
}

Test(watch, each_checkpoint_comes_once_and_the_trainer_goes_on)
{
    start_watch((ckpt_watch_options){0});
    expect_text(drain(), "end");
    train(9, 11);
    expect_text(drain(), "9 10 11 end");
    score("10", "loss", 1);
    train(12, 12);
    expect_text(drain(), "12 end");
    expect_text(query_text(trainers, "SELECT DISTINCT generation FROM checkpoints"), "1");
}

Test(watch, a_new_watch_gives_what_lacks_the_metric)
{
    train(1, 5);
    score("3", "loss", 1);
    score("4", "other", 1);
    start_watch((ckpt_watch_options){.metric = "loss", .from_step = 2});
    expect_text(drain(), "2 4 5 end");
}

Test(watch, it_ends_at_a_step_or_a_tag_and_is_otherwise_late)
{
    train(1, 2);
    start_watch((ckpt_watch_options){.until = "3"});
    expect_text(drain(), "1 2 late");
    train(4, 4);
    expect_text(drain(), "end");

    start_watch((ckpt_watch_options){.until = "final"});
    expect_ok(ckpt_store_tag(trainers, "run@2", "final"));
    expect_text(drain(), "1 2 4 late");
    expect_ok(ckpt_store_tag(trainers, "run@4", "final"));
    expect_text(drain(), "end");
}

Test(watch, a_rollback_gives_both_checkpoints_of_a_step)
{
    train(1, 3);
    start_watch((ckpt_watch_options){.until = "3"});
    expect_ok(ckpt_run_close(job));
    job = open_job(trainers, "run", NULL, 0);
    must_resume(job, "1");
    train(2, 2);
    expect_text(drain(), "1 2 3 2 late");
    train(3, 3);
    expect_text(drain(), "3 end");
}

Test(watch, a_wait_can_be_left_and_taken_up_again)
{
    start_watch((ckpt_watch_options){.idle_ms = INT64_MAX, .poll_ms = 5, .until = "1"});
    ckpt_checkpoint *next;
    expect_error(ckpt_watch_next(&next, watch, 10), CKPT_EPENDING, "no new checkpoint");
    train(1, 1);
    expect_text(drain(), "1 end");
}

Test(watch, closing_does_not_wait_for_storage_that_hangs)
{
    start_watch((ckpt_watch_options){0});
    faults_add((struct fault){.ops = FAULT_LIST, .hang = true});
    ckpt_checkpoint *next;
    expect_error(ckpt_watch_next(&next, watch, 0), CKPT_EPENDING, "no new checkpoint");
    faults_await_hung(1);
    ckpt_watch_close(watch);
    watch = NULL;
    faults_reset();
}

Test(watch, a_failed_look_is_an_error_and_loses_nothing)
{
    save_steps(trainers, "run", 1, 1);
    reopen(&trainers, "store");
    start_watch((ckpt_watch_options){0});
    faults_add((struct fault){.ops = FAULT_LIST, .status = CKPT_EACCESS});
    ckpt_checkpoint *next;
    cr_assert_eq(ckpt_watch_next(&next, watch, CKPT_FOREVER), CKPT_EACCESS);
    faults_reset();
    expect_text(drain(), "1 end");
}

static int load_own_step(void *removes, ckpt_checkpoint *checkpoint)
{
    int64_t step = ckpt_checkpoint_info(checkpoint)->step;
    if (removes && step == 1) {
        ckpt_store *other = fixture_store("store");
        expect_ok(ckpt_store_remove(other, "run@1", 0));
        expect_ok(ckpt_store_remove(other, "run@2", 0));
        ckpt_store_close(other);
    }
    ckpt_piece w = step_tensor(0);
    return ckpt_checkpoint_load(checkpoint, &w, 1);
}

Test(watch, a_removal_is_passed_over_unless_the_load_has_begun)
{
    train(0, 3);
    expect_ok(ckpt_store_remove(trainers, "run@0", 0));
    start_watch((ckpt_watch_options){.restore = load_own_step, .restore_arg = ""});
    expect_text(drain(), "1 3 end");
    const char *warnings = take_warnings(evaluators);
    cr_assert(!strstr(warnings, "run@1") && strstr(warnings, "run@2 was removed"));
    cr_assert_null(strstr(warnings, "run@0"));
}

Test(watch, damage_is_passed_over_until_it_is_repaired)
{
    train(1, 2);
    ckpt_store *donor = fixture_store("donor");
    ckpt_op *op;
    expect_ok(ckpt_store_sync(&op, trainers, donor, NULL, 0));
    expect_ok(fixture_finish(op));
    fixture_flip(file_of(trainers, "store", "run@1", "pack-"), 0);
    for (int pass = 0; pass < 2; pass++) { /* it is found, and then it is known */
        start_watch((ckpt_watch_options){.restore = load_own_step});
        expect_text(drain(), "2 end");
        cr_assert(strstr(take_warnings(evaluators), "passes over"));
    }
    expect_ok(repair(NULL, trainers, donor));
    expect_text(drain(), "1 end");
    ckpt_store_close(donor);
}

Test(watch, a_tensor_that_is_absent_is_an_error_each_time)
{
    train(1, 1);
    ckpt_piece absent = fixture_tensor("absent", 8, 1);
    start_watch((ckpt_watch_options){.pieces = &absent, .piece_count = 1});
    ckpt_checkpoint *next;
    for (int attempt = 0; attempt < 2; attempt++)
        expect_error(ckpt_watch_next(&next, watch, CKPT_FOREVER), CKPT_ENOTFOUND, "absent");
    cr_assert_null(next);
}

Test(watch, bad_options_are_refused)
{
    const ckpt_watch_options bad[] = {{.until = "best"}, {.until = ""},
                                      {.metric = ""},    {.from_step = -1},
                                      {.idle_ms = -1},   {.until = "99999999999999999999"}};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        ckpt_watch_options options = bad[i];
        options.struct_size = sizeof options;
        cr_assert_eq(ckpt_watch_open(&watch, evaluator, &options), CKPT_EINVAL, "%zu", i);
        cr_assert_null(watch);
    }
}

static int fail_on_one_rank(void *comm, ckpt_checkpoint *checkpoint)
{
    bool fails =
        ((const ckpt_comm *)comm)->rank == 1 && ckpt_checkpoint_info(checkpoint)->step == 2;
    return fails ? ckpt_error_set(CKPT_ECORRUPT, "spoiled") : CKPT_OK;
}

static void watch_as_rank(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_watch_options options = CKPT_WATCH_OPTIONS_INIT;
    options.until = "3";
    options.restore = fail_on_one_rank;
    options.restore_arg = (void *)comm;
    ckpt_watch *own;
    expect_ok(ckpt_watch_open(&own, run, &options));
    for (int64_t step = 1; step <= 5; step += 2) {
        ckpt_checkpoint *next;
        int rc;
        while ((rc = ckpt_watch_next(&next, own, 1)) == CKPT_EPENDING)
            continue;
        expect_ok(rc);
        expect_true(step == 5 ? !next : next && ckpt_checkpoint_info(next)->step == step);
        ckpt_checkpoint_close(next);
    }
    ckpt_watch_close(own);
    expect_ok(ckpt_run_close(run));
}

Test(watch, ranks_get_the_same_checkpoints)
{
    train(1, 3);
    ranks_as_threads(3, watch_as_rank, NULL);
}

Test(watch, the_metric_that_a_hold_awaits_applies_the_policy)
{
    job = open_job(trainers, "run", RULES(LAST(1), LOWEST("loss", 1), HOLD("loss")));
    train(1, 4);
    expect_text(take_warnings(trainers), "");
    score("1", "loss", 2);
    expect_text(fixture_steps(trainers, "run"), "1 2 3 4");
    score("2", "loss", 1);
    expect_text(fixture_steps(trainers, "run"), "2 3 4");
    score("3", "loss", 3);
    expect_text(fixture_steps(trainers, "run"), "2 4");
}

Test(watch, without_a_hold_a_metric_removes_nothing)
{
    job = open_job(trainers, "run", RULES(LAST(1), LOWEST("loss", 1)));
    train(1, 3);
    score("1", "loss", 2);
    score("2", "loss", 1);
    expect_text(fixture_steps(trainers, "run"), "1 2 3");
}
