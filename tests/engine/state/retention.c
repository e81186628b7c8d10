/* What each rule keeps, and what a job is told about the best checkpoints. */
#include "tests/support/upkeep.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

static ckpt_store *store;
static ckpt_run *run;

static void open_store(void)
{
    store = fixture_store("store");
}

static void close_all(void)
{
    faults_release(); /* or a test that failed would wait for its own hung save */
    ckpt_run_close(run);
    ckpt_store_close(store);
}

TestSuite(retention, .init = open_store, .fini = close_all);

/* Saves steps 1, 2 and so on with these losses. */
#define SAVE_LOSSES(...) save_losses((double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__})))

static void save_losses(const double *losses, size_t count)
{
    for (size_t i = 0; i < count; i++)
        expect_ok(save_loss(run, (int64_t)i + 1, losses[i]));
}

static const char *prune(unsigned flags)
{
    ckpt_table *table;
    expect_ok(ckpt_store_prune(&table, store, "run", flags));
    const char *text = table_text(table, "step action kept_by");
    ckpt_table_free(table);
    return text;
}

static const char *policy_text(void)
{
    ckpt_table *table;
    expect_ok(ckpt_store_policy(&table, store, "run"));
    const char *text = table_text(table, "rule");
    ckpt_table_free(table);
    return text;
}

static bool would_be_best(const char *metric, double value, int64_t step)
{
    unsigned best = 0;
    expect_ok(ckpt_run_would_be_best(&best, run, metric, value, step));
    return best;
}

static int save_best_only(int64_t step, double loss)
{
    return save_with(run, step,
                     (ckpt_save_options){.flags = CKPT_SAVE_BEST_ONLY,
                                         .metrics = &(ckpt_metric){"loss", loss},
                                         .metric_count = 1});
}

Test(retention, no_rule_keeps_everything)
{
    save_steps(store, "run", 1, 3);
    expect_text(prune(0), "1|keep|no policy; 2|keep|no policy; 3|keep|no policy, latest");
}

Test(retention, a_count_of_zero_keeps_everything)
{
    run = open_job(store, "run", RULES(LAST(0), LOWEST("loss", 1)));
    SAVE_LOSSES(3, 1, 2, 4);
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(1), LOWEST("loss", 0))));
    expect_ok(save_step(run, 5));
    expect_text(fixture_steps(store, "run"), "1 2 3 4 5");
    cr_assert_eq(step_of(store, "run@best"), 2);
}

Test(retention, the_last_one_and_the_best_one_both_stay)
{
    run = open_job(store, "run", RULES(LAST(1), LOWEST("loss", 1)));
    SAVE_LOSSES(3, 1, 2, 4);
    expect_text(fixture_steps(store, "run"), "2 4");
    expect_ok(load_step(store, "run@best", 2));
    expect_ok(load_step(store, "run@latest", 4));
}

Test(retention, a_dry_run_names_every_rule_that_keeps_and_removes_nothing)
{
    run = fixture_run(store, "run");
    SAVE_LOSSES(1, 5, 6, 9, 7, 8);
    expect_ok(save_step(run, 7));
    expect_ok(ckpt_store_tag(store, "run@2", "paper"));
    expect_ok(
        ckpt_store_set_policy(store, "run",
                              RULES(LAST(2), LOWEST("loss", 1), RULE(CKPT_KEEP_EVERY, 3, NULL, 0),
                                    RULE(CKPT_KEEP_UNMEASURED, 0, "loss", 5))));
    const char *decisions = "1|keep|keep-best loss:min:1; 2|keep|tagged; 3|keep|keep-every 3; "
                            "4|remove|-; 5|remove|-; 6|keep|keep-last 2, keep-every 3; "
                            "7|keep|keep-last 2, hold loss from 5, latest";
    expect_text(prune(CKPT_PRUNE_DRY_RUN), decisions);
    expect_text(fixture_steps(store, "run"), "1 2 3 4 5 6 7");
    expect_text(prune(0), decisions);
    expect_text(fixture_steps(store, "run"), "1 2 3 6 7");
}

Test(retention, an_age_keeps_checkpoints_until_they_reach_it)
{
    run = open_job(store, "run", RULES(RULE(CKPT_KEEP_YOUNGER, 3600, NULL, 0)));
    SAVE_LOSSES(1, 2, 3);
    expect_text(fixture_steps(store, "run"), "1 2 3");
    expect_ok(ckpt_store_set_policy(store, "run", RULES(RULE(CKPT_KEEP_YOUNGER, 1, NULL, 0))));
    sleep(1);
    expect_text(prune(0), "1|remove|-; 2|remove|-; 3|keep|latest");
}

Test(retention, values_that_are_not_finite_never_rank_and_block_nothing)
{
    run = open_job(store, "run", RULES(LOWEST("loss", 1)));
    SAVE_LOSSES(NAN, -INFINITY);
    expect_error(try_resolve(store, "run@best"), CKPT_ENOTFOUND,
                 "can be ranked by a finite \"loss\"");
    cr_assert(would_be_best(NULL, 1e30, 3) && !would_be_best(NULL, NAN, 3));
    expect_ok(save_loss(run, 3, 7));
    expect_ok(save_loss(run, 4, NAN));
    expect_text(fixture_steps(store, "run"), "3 4");
    cr_assert_eq(step_of(store, "run@best"), 3);
}

Test(retention, ties_go_to_the_earlier_step)
{
    run = open_job(store, "run", RULES(HIGHEST("loss", 2)));
    SAVE_LOSSES(0.0, -0.0, 0.0, 0.0);
    expect_text(fixture_steps(store, "run"), "1 2 4");
    cr_assert_eq(step_of(store, "run@best"), 1);
    cr_assert_not(would_be_best(NULL, 0, 5));
}

Test(retention, ranking_starts_at_the_start_step)
{
    run = open_job(store, "run", RULES(RULE(CKPT_KEEP_LOWEST, 1, "loss", 3)));
    cr_assert(!would_be_best(NULL, 0, 2) && would_be_best(NULL, 100, 3));
    SAVE_LOSSES(1, 2, 5, 6, 7);
    expect_text(fixture_steps(store, "run"), "3 5");
}

Test(retention, a_save_made_only_for_its_metric_takes_no_last_slot)
{
    run = open_job(store, "run", RULES(LAST(2), LOWEST("loss", 1)));
    SAVE_LOSSES(9, 9);
    expect_ok(save_best_only(3, 2));
    expect_ok(save_best_only(4, 1));
    expect_text(fixture_steps(store, "run"), "1 2 4");
}

Test(retention, a_regular_save_at_the_step_of_a_best_only_one_takes_its_slot)
{
    run = open_job(store, "run", RULES(LAST(1), LOWEST("loss", 1)));
    expect_ok(save_step(run, 1));
    expect_ok(save_best_only(2, 5));
    expect_ok(save_step(run, 2));
    expect_ok(save_best_only(3, 4));
    expect_text(fixture_steps(store, "run"), "2 3");
}

Test(retention, a_misspelt_metric_removes_nothing_and_warns)
{
    run = open_job(store, "run", RULES(LAST(1), LOWEST("los", 1)));
    expect_ok(save_loss(run, 1, 1));
    const char *warning =
        "no checkpoint of run \"run\" has the metric \"los\", so its keep-best rule "
        "keeps everything until one does (metrics: loss)\n";
    expect_text(take_warnings(store), warning);
    expect_ok(save_loss(run, 2, 2));
    expect_ok(save_loss(run, 3, 3));
    take_warnings(store);
    prune(0);
    expect_text(take_warnings(store), warning);
    expect_text(fixture_steps(store, "run"), "1 2 3");
}

Test(retention, a_bad_policy_is_refused_whole)
{
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(5))));
    static const struct {
        ckpt_rule rule;
        const char *words;
    } cases[] = {
        {LAST(-1), "negative"},
        {RULE(CKPT_KEEP_LOWEST, 1, "acc", -1), "negative"},
        {LOWEST(NULL, 1), "needs a name"},
        {LOWEST("a\nb", 1), "control characters"},
        {HIGHEST("loss", 1), "has a best rule already"},
        {RULE(CKPT_KEEP_EVERY, 2, "loss", 0), "takes no metric"},
        {RULE(CKPT_KEEP_UNMEASURED, 0, "", 0), "needs a name"},
        {RULE(0, 1, NULL, 0), "unknown"},
        {RULE(7, 1, NULL, 0), "unknown"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ckpt_rule rules[] = {LOWEST("loss", 1), cases[i].rule};
        expect_error(ckpt_store_set_policy(store, "run", rules, 2), CKPT_EINVAL, cases[i].words);
        ckpt_run_options options = {.struct_size = sizeof options, .rules = rules, .rule_count = 2};
        expect_error(ckpt_run_open(&run, store, "run", &options), CKPT_EINVAL, "rule 2");
    }
    expect_error(ckpt_store_set_policy(store, "run", &cases[0].rule, CKPT_MAX_RULES + 1),
                 CKPT_ELIMIT, "limit");
    expect_text(policy_text(), "keep-last 5");
}

Test(retention, the_policy_is_stored_with_the_run_and_outlasts_a_restart)
{
    run = open_job(store, "run", RULES(LAST(1), LOWEST("loss", 2)));
    SAVE_LOSSES(3, 1, 4);
    expect_ok(ckpt_run_close(run));
    reopen(&store, "store");
    run = fixture_run(store, "run");
    cr_assert_eq(must_resume(run, NULL), 3);
    cr_assert(would_be_best(NULL, 2, 4) && !would_be_best(NULL, 3, 4));
    expect_ok(save_loss(run, 4, 2));
    expect_ok(save_loss(run, 5, 5));
    expect_text(fixture_steps(store, "run"), "2 4 5");

    expect_ok(ckpt_run_close(run));
    run = fixture_run_with(store, "run", (ckpt_run_options){.flags = CKPT_RUN_SET_POLICY});
    expect_ok(save_step(run, 6));
    expect_text(policy_text(), "");
}

Test(retention, a_policy_changed_beside_a_running_job_holds_for_it)
{
    run = open_job(store, "run", RULES(LOWEST("loss", 1)));
    SAVE_LOSSES(1);
    cr_assert_not(would_be_best(NULL, 2, 2));
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LOWEST("loss", 2))));
    cr_assert(would_be_best(NULL, 2, 2));
    expect_ok(save_loss(run, 2, 2));
    expect_ok(save_loss(run, 3, 3));
    expect_text(fixture_steps(store, "run"), "1 2 3");
}

Test(retention, asking_about_the_best_counts_the_save_in_flight)
{
    run = open_job(store, "run", RULES(LOWEST("loss", 1), HIGHEST("accuracy", 1)));
    ckpt_save *save;
    ckpt_piece w = step_tensor(1);
    ckpt_save_options options = {
        .struct_size = sizeof options, .metrics = &(ckpt_metric){"loss", 1}, .metric_count = 1};
    expect_ok(ckpt_save_begin(&save, run, 1, &options));
    expect_ok(ckpt_save_add(save, &w, 1));
    expect_ok(ckpt_save_submit(NULL, save));
    cr_assert(!would_be_best("loss", 2, 2) && would_be_best("accuracy", 0, 2));
    unsigned best;
    expect_error(ckpt_run_would_be_best(&best, run, "bleu", 1, 2), CKPT_ENOTFOUND,
                 "(metrics: loss)");
}

static void note_commit(void *arg, const ckpt_commit_event *event)
{
    const char **seen = arg;
    *seen = scratch_format("%s%" PRId64 ": ", *seen, event->saved->step);
    if (event->best)
        *seen = scratch_format("%s%s %g at %" PRId64 " of %zu, ", *seen, event->best_metric,
                               event->best_value, event->best->step, event->best_count);
    *seen = scratch_format("%s%zu removed, %s. ", *seen, event->removed_count,
                           fixture_steps(store, "run"));
}

Test(retention, the_commit_callback_reports_the_best_and_may_use_the_store)
{
    const char *seen = "";
    run = fixture_run_with(store, "run",
                           (ckpt_run_options){.rules = &(ckpt_rule)LOWEST("loss", 2),
                                              .rule_count = 1,
                                              .on_commit = note_commit,
                                              .on_commit_arg = &seen});
    SAVE_LOSSES(NAN, 3, 1, 2);
    expect_text(seen, "1: 0 removed, 1. 2: loss 3 at 2 of 1, 1 removed, 2. "
                      "3: loss 1 at 3 of 2, 0 removed, 2 3. 4: loss 1 at 3 of 2, 1 removed, 3 4. ");
}

static void note_times(void *arg, const ckpt_commit_event *event)
{
    *(ckpt_commit_event *)arg = *event;
}

Test(retention, the_commit_callback_tells_the_stall_from_the_whole_save)
{
    ckpt_commit_event seen = {0};
    run = fixture_run_with(store, "run",
                           (ckpt_run_options){.on_commit = note_times, .on_commit_arg = &seen});
    expect_ok(save_step(run, 1));
    cr_assert(seen.elapsed_us > 0 && seen.stall_us == seen.elapsed_us);

    ckpt_op *op;
    ckpt_piece w = step_tensor(2);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .hang = true});
    expect_ok(fixture_submit(&op, run, 2, &w, 1));
    faults_await_hung(1);
    faults_release();
    cr_assert_eq(fixture_progress(op).stall_us, seen.stall_us);
    cr_assert_gt(seen.elapsed_us, seen.stall_us);
}

Test(retention, a_base_stays_for_as_long_as_anything_needs_it)
{
    run = open_job(store, "run", RULES(LAST(1)));
    expect_ok(save_step(run, 1));
    ckpt_run *delta = fixture_run(store, "delta");
    ckpt_save *save;
    ckpt_piece w = step_tensor(7);
    expect_ok(ckpt_save_begin(&save, delta, 7,
                              &(ckpt_save_options){sizeof(ckpt_save_options), .base = "run@1"}));
    expect_ok(ckpt_save_add(save, &w, 1));
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .times = 1, .hang = true});
    expect_ok(ckpt_save_submit(NULL, save));
    faults_await_hung(1);
    expect_ok(save_step(run, 2));
    faults_release();
    expect_ok(ckpt_run_close(delta));

    expect_text(prune(0), "1|keep|base; 2|keep|keep-last 1, latest");
    expect_error(ckpt_store_remove(store, "run@1", CKPT_REMOVE_TAGGED), CKPT_ECONFLICT,
                 "is the base");
    expect_ok(ckpt_store_remove(store, "delta@7", 0));
    expect_text(prune(0), "1|remove|-; 2|keep|keep-last 1, latest");
    expect_error(save_with(run, 3, (ckpt_save_options){.base = "run@1"}), CKPT_ENOTFOUND,
                 "the base: run@1 has been removed");
}

Test(retention, a_damaged_checkpoint_takes_no_slot)
{
    run = open_job(store, "run", RULES(LAST(2)));
    SAVE_LOSSES(1, 2);
    fixture_flip(file_of(store, "store", "run@2", "pack-"), 5);
    expect_error(load_step(store, "run@2", 2), CKPT_ECORRUPT, "run@2 is damaged");
    expect_ok(save_step(run, 3));
    expect_text(fixture_steps(store, "run"), "1 2 3");
    expect_ok(save_step(run, 4));
    expect_text(fixture_steps(store, "run"), "3 4");
}

Test(retention, a_refused_prune_gives_no_table)
{
    ckpt_table *table = (ckpt_table *)&table;
    expect_error(ckpt_store_prune(&table, store, NULL, 1u << 9), CKPT_EUNSUPPORTED, "flags");
    cr_assert_null(table);
}
