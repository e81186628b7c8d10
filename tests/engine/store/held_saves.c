/* Saves with a root and no outcome, and stores that are copied while a job writes.
 *
 * A save that removes nothing takes two records, so step N of a new store commits at record 2N. */
#include "tests/engine/clock.h"
#include "tests/support/upkeep.h"

#include <stdio.h>
#include <unistd.h>

static ckpt_store *store;
static ckpt_run *run, *other;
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
    faults_release();
    ckpt_run_close(run);
    ckpt_run_close(other);
    ckpt_store_close(store);
    run = other = NULL;
    store = NULL;
}

TestSuite(held_saves, .init = save_three_steps, .fini = close_all);

/* An hour passes too, so that their writers have fallen silent. */
static void lose_records_from(uint64_t first)
{
    close_all();
    while (unlink(record_path("store", first++)) == 0)
        continue;
    store = fixture_store("store");
    clock_ahead_ms += 60 * 60 * 1000;
}

static int64_t resume_anew(void)
{
    expect_ok(ckpt_run_close(run));
    run = fixture_run(store, "run");
    return must_resume(run, NULL);
}

static void move(const char *from, const char *to)
{
    cr_assert_eq(rename(scratch_path(from), scratch_path(to)), 0, "%s", from);
}

Test(held_saves, a_resume_recovers_a_save_whose_commit_record_is_lost)
{
    lose_records_from(6);
    cr_assert_eq(resume_anew(), 3);
    cr_assert_not_null(strstr(take_warnings(store), "run@3 was whole, but its commit was missing"));
    reopen(&store, "store");
    expect_text(fixture_steps(store, "run"), "1 2 3");
    expect_whole_and_clean("store");
}

Test(held_saves, a_resume_recovers_every_save_that_the_log_has_never_heard_of)
{
    lose_records_from(3);
    cr_assert_eq(resume_anew(), 3);
    expect_text(fixture_steps(store, "run"), "1 2 3");
}

Test(held_saves, a_resume_at_once_recovers_it_after_a_short_wait)
{
    lose_records_from(6);
    clock_ahead_ms = 0;
    cr_assert_eq(resume_anew(), 3);
}

Test(held_saves, a_read_only_resume_gets_it_too_and_writes_nothing)
{
    lose_records_from(6);
    close_all();
    faults_reset();
    store = fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_READ_ONLY});
    cr_assert_eq(resume_anew(), 3);
    cr_assert_eq(faults_count(FAULT_PUT | FAULT_REMOVE, NULL), 0);
}

Test(held_saves, cleanup_keeps_it_with_the_packs_that_it_reuses)
{
    run = fixture_run(store, "run");
    ckpt_piece same = step_tensor(3);
    expect_ok(ckpt_run_save(run, 4, &same, 1, NULL));
    for (uint64_t first_lost = 8; first_lost >= 7; first_lost--) {
        lose_records_from(first_lost);
        if (first_lost == 8) {
            expect_ok(collect(&report, store, 0));
            expect_text(report, "held");
        } else { /* the background thread finds it before it sweeps */
            expect_ok(ckpt_store_remove(store, "run@3", 0));
        }
    }
    reopen(&store, "store");
    expect_ok(repair(&report, store, NULL));
    expect_text(report, "recovered|4");
    expect_ok(load_step(store, "run@4", 3));
}

Test(held_saves, it_goes_once_its_run_commits_a_higher_step)
{
    lose_records_from(6);
    expect_ok(collect(NULL, store, 0));
    run = fixture_run(store, "run");
    must_resume(run, "2");
    expect_ok(save_step(run, 3));
    expect_ok(collect(&report, store, 0));
    expect_text(report, "held");
    expect_ok(save_step(run, 4));
    close_all();
    cr_assert_eq(fixture_objects("store", "/root").count, 4);
    expect_whole_and_clean("store");
}

Test(held_saves, a_person_can_remove_it)
{
    lose_records_from(6);
    expect_ok(collect(NULL, store, 0));
    expect_ok(ckpt_store_remove(store, "run@3", 0));
    reopen(&store, "store");
    cr_assert_eq(fixture_objects("store", "/root").count, 2);
    cr_assert_eq(resume_anew(), 2);
}

Test(held_saves, one_whose_writer_was_fenced_is_not_recovered)
{
    other = fixture_run(store, "run");
    must_resume(other, NULL);
    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "/root", .times = 1, .after = true, .hang = true});
    ckpt_piece w = step_tensor(9);
    expect_ok(fixture_submit(NULL, other, 9, &w, 1));
    faults_await_hung(1);
    run = fixture_run(store, "run");
    must_resume(run, "3");
    expect_ok(save_step(run, 4));
    clock_ahead_ms = 60 * 60 * 1000;
    cr_assert_eq(resume_anew(), 4);
    faults_release();
    expect_error(ckpt_run_wait(other, CKPT_FOREVER), CKPT_ECONFLICT, "a newer job");
    close_all();
    cr_assert_eq(fixture_objects("store", "/root").count, 4);
}

Test(held_saves, a_repeat_does_not_bring_back_what_a_person_has_removed)
{
    run = fixture_run(store, "run");
    must_resume(run, NULL);
    expect_ok(save_step(run, 3));
    lose_records_from(8);
    expect_ok(ckpt_store_remove(store, "run@3", 0));
    cr_assert_eq(resume_anew(), 2);
}

Test(held_saves, a_writer_that_was_taken_for_dead_still_commits)
{
    for (int recovers = 0; recovers < 2; recovers++) {
        expect_ok(ckpt_run_close(other));
        other = fixture_run(store, "run");
        must_resume(other, NULL);
        faults_add((struct fault){
            .ops = FAULT_PUT, .key = "/root", .times = 1, .after = true, .hang = true});
        ckpt_piece w = step_tensor(4 + recovers);
        expect_ok(fixture_submit(NULL, other, 4 + recovers, &w, 1));
        faults_await_hung(1);
        clock_ahead_ms += 60 * 60 * 1000;
        expect_ok(collect(&report, store, 0));
        expect_text(report, "held");
        if (recovers)
            cr_assert_eq(resume_anew(), 5);
        faults_release();
        expect_ok(ckpt_run_wait(other, CKPT_FOREVER));
    }
    expect_text(fixture_steps(store, "run"), "1 2 3 4 5");
    close_all();
    expect_whole_and_clean("store");
}

Test(held_saves, one_that_does_not_verify_is_passed_over_aloud_and_is_never_a_fresh_start)
{
    const char *pack = file_of(store, "store", "run@3", "pack-");
    fixture_flip(pack, 10);
    lose_records_from(6);
    cr_assert_eq(resume_anew(), 2);
    cr_assert_not_null(strstr(take_warnings(store), "run@3 has no commit and does not verify"));
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    expect_ok(ckpt_store_remove(store, "run@2", 0));
    int64_t step;
    expect_error(resume_step(&step, run, NULL, CKPT_RESUME_AUTO), CKPT_ECORRUPT, "repair");
    fixture_flip(pack, 10);
    cr_assert_eq(resume_anew(), 3);
}

Test(held_saves, a_job_recovers_its_own_save_from_a_log_that_has_forked)
{
    run = fixture_run(store, "run");
    must_resume(run, NULL);
    expect_ok(
        save_with(run, 4, (ckpt_save_options){.tags = &(const char *){"paper"}, .tag_count = 1}));
    /* Where link() is not exclusive, another writer's record takes the place of the commit. */
    cr_assert_eq(unlink(record_path("store", 8)), 0);
    ckpt_store *rival = fixture_store("store");
    expect_ok(ckpt_store_tag(rival, "run@1", "first"));
    ckpt_store_close(rival);
    expect_ok(save_step(run, 5));
    expect_text(fixture_steps(store, "run"), "1 2 3 4 5");
    expect_ok(load_step(store, "run@paper", 4));
}

Test(held_saves, a_store_that_is_half_copied_is_not_a_fresh_start)
{
    close_all();
    move("store/log", "log");
    move("store/saves", "saves");
    const char *const missing[] = {"lacks its log", "lacks its saves"};
    for (int arrived = 0; arrived < 2; arrived++) {
        store = fixture_store("store");
        run = fixture_run(store, "new");
        int64_t step;
        expect_error(resume_step(&step, run, NULL, CKPT_RESUME_AUTO), CKPT_ECORRUPT,
                     missing[arrived]);
        close_all();
        move(arrived ? "saves" : "log", arrived ? "store/saves" : "store/log");
    }
    store = fixture_store("store");
    cr_assert_eq(resume_anew(), 3);
}

Test(held_saves, after_a_repair_a_store_that_has_lost_everything_starts_afresh)
{
    close_all();
    scratch_remove(scratch_path("store/log"));
    scratch_remove(scratch_path("store/saves"));
    store = fixture_store("store");
    expect_ok(repair(&report, store, NULL));
    expect_text(report, "rebuilt|-");
    cr_assert_eq(resume_anew(), -1);
}

Test(held_saves, marks_of_damage_clear_when_the_copy_is_complete)
{
    const char *folders[2];
    for (int i = 0; i < 2; i++) {
        folders[i] = scratch_format("store/saves/%s", id_of(store, i ? "run@3" : "run@2"));
        move(folders[i], scratch_format("%d", i));
    }
    cr_assert_eq(resume_anew(), 1);
    for (int i = 0; i < 2; i++)
        move(scratch_format("%d", i), folders[i]);

    ckpt_store *reader =
        fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_READ_ONLY});
    cr_assert_eq(step_of(reader, "run"), 3);
    expect_ok(load_step(reader, "run", 3));
    ckpt_store_close(reader);
    const char *states = "SELECT state FROM checkpoints ORDER BY step";
    expect_text(query_text(store, states), "live; damaged; damaged");
    cr_assert_eq(resume_anew(), 3);
    expect_text(query_text(store, states), "live; damaged; live");
    expect_ok(verify(NULL, store, NULL));
    expect_text(query_text(store, states), "live; live; live");
}
