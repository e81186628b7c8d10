/* The log with records lost or spoiled: what goes on, what stops, and what repair brings back.
 *
 * A save that removes nothing takes two records, so step N of a new store commits at record 2N. */
#include "tests/support/upkeep.h"

#include <stdio.h>
#include <unistd.h>

static ckpt_store *store;
static ckpt_run *run;
static const char *report;

static void save_three_steps(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    save_steps(store, "run", 1, 3);
    reopen(&store, "store");
}

static void close_all(void)
{
    faults_release(); /* or a test that failed would wait for its own hung save */
    ckpt_run_close(run);
    ckpt_store_close(store);
    run = NULL;
    store = NULL;
}

TestSuite(log, .init = save_three_steps, .fini = close_all);

static void lose(uint64_t number)
{
    cr_assert_eq(unlink(record_path("store", number)), 0);
}

static uint64_t record_count(void)
{
    return fixture_objects("store", "log/").count;
}

/* Gives step 1 a metric that counts up to the last record's number. */
static void extend_to(uint64_t last)
{
    for (uint64_t number = record_count() + 1; number <= last; number++)
        expect_ok(ckpt_store_set_metrics(store, "run@1", &(ckpt_metric){"n", (double)number}, 1));
    reopen(&store, "store");
}

static void expect_only_loads_and_saves_go_on(void)
{
    const char *words = "must wait for `chunkpoint repair`";
    expect_ok(load_step(store, "run@1", 1));
    expect_error(try_resolve(store, "run"), CKPT_ECORRUPT, words);
    expect_error(try_resolve(store, "run@best:loss:min"), CKPT_ECORRUPT, words);
    expect_error(ckpt_store_remove(store, "run@1", 0), CKPT_ECORRUPT, words);
    expect_error(collect(NULL, store, 1), CKPT_ECORRUPT, words);
    ckpt_table *table;
    expect_error(ckpt_store_prune(&table, store, NULL, 0), CKPT_ECORRUPT, words);
    expect_error(verify(NULL, store, NULL), CKPT_ECORRUPT, "log record");
    run = open_job(store, "run", RULES(LAST(1)));
    int64_t step;
    expect_error(resume_step(&step, run, NULL, CKPT_RESUME_AUTO), CKPT_ECORRUPT, words);
    ckpt_piece stored_already = step_tensor(1);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 4, &stored_already, 1));
    cr_assert_eq(fixture_progress(op).reused_bytes, 0);
    cr_assert_not_null(strstr(take_warnings(store), words));
    close_all();
    cr_assert_eq(fixture_objects("store", "/pack-").count, 4, "nothing is removed");
    store = fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_FORCE});
    cr_assert_eq(step_of(store, "run"), 4);
    reopen(&store, "store");
}

static void expect_repair(const char *actions, const char *steps)
{
    expect_ok(repair(&report, store, NULL));
    expect_text(report, actions);
    for (int i = 0; i < 2; i++) { /* from the snapshot that a repair leaves, then without it */
        reopen(&store, "store");
        expect_text(fixture_steps(store, "run"), steps);
        expect_ok(try_resolve(store, "run"));
        expect_whole_and_clean("store");
        scratch_remove(scratch_path("store/snapshots"));
    }
    expect_text(query_text(store,
                           "SELECT group_concat(step, ' ') FROM (SELECT step FROM checkpoints "
                           "WHERE state = 'live' ORDER BY generation, step)"),
                steps);
}

Test(log, a_gap_stops_what_could_lose_data_until_repair_recovers_the_checkpoint)
{
    lose(4);
    expect_error(try_resolve(store, "run@2"), CKPT_ENOTFOUND, "`chunkpoint repair` may find it");
    expect_only_loads_and_saves_go_on();
    expect_repair("recovered|2; rebuilt|-", "1 2 3 4");
    run = fixture_run(store, "run");
    expect_ok(save_step(run, 5));
    expect_text(fixture_steps(store, "run"), "5");
}

Test(log, a_bad_last_record_is_damage_too)
{
    fixture_flip(record_path("store", 6), 60);
    expect_only_loads_and_saves_go_on();
    expect_repair("recovered|3; rebuilt|-", "1 2 3 4");
}

Test(log, repair_brings_back_every_checkpoint_whichever_record_is_spoiled)
{
    for (uint64_t number = 1; number <= 6; number++) {
        close_all();
        scratch_remove(scratch_path("store"));
        save_three_steps();
        if (number % 3 == 0)
            scratch_write(record_path("store", number), "", 0);
        else
            fixture_flip(record_path("store", number), -1);
        expect_repair(number % 2 ? "rebuilt|-"
                                 : scratch_format("recovered|%d; rebuilt|-", (int)number / 2),
                      "1 2 3");
    }
}

Test(log, a_recovered_checkpoint_has_what_its_save_said)
{
    run = fixture_run(store, "run");
    expect_ok(save_with(run, 4,
                        (ckpt_save_options){.metrics = &(ckpt_metric){"loss", 0.5},
                                            .metric_count = 1,
                                            .tags = &(const char *){"paper"},
                                            .tag_count = 1,
                                            .metadata = "[4]",
                                            .base = "run@1"}));
    expect_ok(save_step(run, 5));
    close_all();
    lose(8);
    store = fixture_store("store");
    expect_repair("recovered|4; rebuilt|-", "1 2 3 4 5");
    expect_text(query_text(store,
                           "SELECT tags.name, value, metadata FROM tags JOIN metrics USING (id) "
                           "JOIN checkpoints USING (id)"),
                "paper|0.5|[4]");
    expect_error(ckpt_store_remove(store, "run@1", 0), CKPT_ECONFLICT, "is the base");
}

Test(log, a_recovered_checkpoint_has_the_metrics_and_tags_that_it_was_given_later)
{
    expect_ok(ckpt_store_tag(store, "run@1", "paper"));
    expect_ok(ckpt_store_tag(store, "run@2", "paper"));
    expect_ok(ckpt_store_tag(store, "run@2", "moved"));
    expect_ok(ckpt_store_tag(store, "run@3", "moved"));
    expect_ok(ckpt_store_set_metrics(store, "run@2", &(ckpt_metric){"loss", 0.5}, 1));
    expect_ok(ckpt_store_remove(store, "run@3", CKPT_REMOVE_TAGGED));
    reopen(&store, "store");
    lose(4);
    expect_repair("recovered|2; rebuilt|-", "1 2");
    expect_text(query_text(store, "SELECT name, step FROM tags"), "paper|2");
    expect_text(query_text(store, "SELECT step, value FROM metrics"), "2|0.5");
}

Test(log, a_checkpoint_survives_the_loss_of_the_commit_that_repaired_it)
{
    fixture_flip(file_of(store, "store", "run@2", "pack-"), -10);
    expect_ok(repair(&report, store, NULL));
    expect_text(report, "mended|2");
    reopen(&store, "store");
    lose(9); /* after the note of damage and the repair's begin record */
    expect_repair("recovered|2; rebuilt|-", "1 2 3");
    expect_ok(load_step(store, "run@2", 2));
}

Test(log, a_checkpoint_whose_removal_was_lost_is_dropped_once_it_has_been_swept)
{
    expect_ok(ckpt_store_remove(store, "run@2", 0));
    reopen(&store, "store");
    lose(7);
    expect_repair("dropped|2; rebuilt|-", "1 3");
}

Test(log, a_lost_last_commit_is_pointed_out_and_recovered)
{
    lose(6);
    expect_text(fixture_steps(store, "run"), "1 2");
    expect_ok(verify(NULL, store, NULL));
    cr_assert_not_null(strstr(take_warnings(store), "run@3 is written but not committed"));
    expect_repair("recovered|3", "1 2 3");
}

Test(log, a_save_that_was_lost_whole_from_the_end_fails_verify_and_is_kept)
{
    expect_text(fixture_steps(store, "run"), "1 2 3");
    lose(5);
    lose(6);
    expect_error(verify(&report, store, NULL), CKPT_ECORRUPT, "lost its record of run@3");
    expect_text(report, "run|3|-");
    expect_ok(collect(&report, store, 1));
    expect_text(report, "held");
    expect_repair("recovered|3", "1 2 3");
}

Test(log, a_store_without_its_log_does_not_pass_for_a_new_one)
{
    scratch_remove(scratch_path("store/log"));
    run = fixture_run(store, "run");
    int64_t step;
    expect_error(resume_step(&step, run, NULL, CKPT_RESUME_AUTO), CKPT_ECORRUPT, "log is damaged");
    expect_ok(repair(NULL, store, NULL));
    cr_assert_eq(must_resume(run, NULL), 3);
    expect_whole_and_clean("store");
}

Test(log, a_record_that_is_put_back_repairs_open_handles_and_the_catalog)
{
    unlink(scratch_path("store/catalog.db"));
    cr_assert_eq(rename(record_path("store", 4), scratch_path("kept")), 0);
    expect_text(query_text(store, "SELECT step FROM checkpoints ORDER BY 1"), "1; 3");
    cr_assert_eq(rename(scratch_path("kept"), record_path("store", 4)), 0);
    cr_assert_eq(step_of(store, "run"), 3);
    expect_text(query_text(store, "SELECT step FROM checkpoints ORDER BY 1"), "1; 2; 3");
}

Test(log, a_record_that_fails_to_read_once_is_not_damage)
{
    faults_add(
        (struct fault){.ops = FAULT_GET, .key = "/00/06", .times = 1, .status = CKPT_ENOTFOUND});
    expect_ok(ckpt_store_tag(store, "run@1", "paper"));
    cr_assert_eq(faults_struck(), 1);
    expect_whole_and_clean("store");
}

Test(log, damage_behind_a_snapshot_stops_nothing_and_verify_finds_it)
{
    extend_to(130);
    lose(4);
    fixture_flip(record_path("store", 9), 50);
    expect_ok(load_step(store, "run@2", 2));
    expect_ok(collect(NULL, store, 0));
    expect_error(verify(NULL, store, NULL), CKPT_ECORRUPT, "2 log records");
    expect_repair("rebuilt|-", "1 2 3");
}

Test(log, a_snapshot_shows_that_the_end_of_the_log_is_lost)
{
    extend_to(129);
    for (uint64_t number = 100; number <= 129; number++)
        lose(number);
    expect_error(try_resolve(store, "run"), CKPT_ECORRUPT, "damaged at record 128");
    expect_repair("rebuilt|-", "1 2 3");
    expect_text(query_text(store, "SELECT value FROM metrics"), "128");
}

Test(log, a_snapshot_spares_reading_and_a_bad_one_costs_only_that)
{
    extend_to(390);
    struct fixture_files snapshots = fixture_objects("store", "snapshots/");
    cr_assert_eq(snapshots.count, 2);
    static const uint64_t reads[] = {390 - 383, 390 - 255, 390};
    for (size_t i = 0; i < COUNT_OF(reads); i++) {
        if (i > 0)
            fixture_flip(snapshots.paths[2 - i], 40);
        reopen(&store, "store");
        faults_reset();
        cr_assert_eq(step_of(store, "run@best:n:max"), 1);
        cr_assert_eq(faults_count(FAULT_GET, "log/"), reads[i]);
    }
}

Test(log, it_goes_on_into_the_next_folder_and_a_gap_there_shows)
{
    ckpt_store *behind = fixture_store("store");
    extend_to(998);
    cr_assert_eq(step_of(behind, "run"), 3);
    faults_reset();
    save_steps(store, "run", 4, 5);
    cr_assert_geq(faults_count(FAULT_SYNC, "/09/99"), 1, "a folder is durable before it is left");
    expect_ok(load_step(behind, "run", 5));
    ckpt_store_close(behind);
    reopen(&store, "store");
    lose(1000);
    expect_error(try_resolve(store, "run"), CKPT_ECORRUPT, "damaged at record 1000");
    expect_repair("recovered|4; rebuilt|-", "1 2 3 4 5");
}

Test(log, a_save_that_repair_commits_under_its_writer_succeeds_with_its_policy)
{
    run = open_job(store, "run", RULES(LAST(9)));
    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "/root", .times = 1, .after = true, .hang = true});
    ckpt_piece w = step_tensor(4);
    expect_ok(fixture_submit(NULL, run, 4, &w, 1));
    faults_await_hung(1);
    ckpt_store *other = fixture_store("store");
    expect_ok(repair(&report, other, NULL));
    ckpt_store_close(other);
    faults_release();
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    expect_text(fixture_steps(store, "run"), "1 2 3 4");
    expect_text(query_text(store, "SELECT rule FROM policies"), "keep-last 9");
}

static int tag_first(void *other, const struct fault_event *event)
{
    if (event->op != FAULT_PUT || event->after)
        return CKPT_OK;
    faults_set_hook(NULL, NULL);
    return ckpt_store_tag(other, "run@1", "paper");
}

Test(log, a_writer_that_loses_the_race_decides_again)
{
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(1))));
    ckpt_store *other = fixture_store("store");
    faults_set_hook(tag_first, other);
    ckpt_table *table;
    expect_ok(ckpt_store_prune(&table, store, "run", 0));
    expect_text(table_text(table, "step action"), "1|keep; 2|remove; 3|keep");
    ckpt_table_free(table);
    ckpt_store_close(other);
    expect_text(fixture_steps(store, "run"), "1 3");
}
