/* Writers that wake up to find that others have ended their saves for them. */
#include "engine/store/store.h"
#include "tests/engine/clock.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

static ckpt_store *store;
static ckpt_run *slow, *heir;

static void start_job(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    save_steps(store, "run", 1, 1);
    slow = open_job(store, "run", RULES(LAST(7)));
    must_resume(slow, NULL);
}

static void close_all(void)
{
    faults_release();
    ckpt_run_close(slow);
    ckpt_run_close(heir);
    ckpt_store_close(store);
}

TestSuite(ended_by_others, .init = start_job, .fini = close_all);

/* Saves step 2 as far as its put of `key`, which then ends with `status` once it is released. */
static void stall_after(const char *key, int status, const ckpt_piece *pieces, size_t count)
{
    faults_add((struct fault){
        .ops = FAULT_PUT, .key = key, .times = 1, .after = true, .hang = true, .status = status});
    expect_ok(fixture_submit(NULL, slow, 2, pieces, count));
    faults_await_hung(1);
    clock_ahead_ms += 60 * 60 * 1000;
}

Test(ended_by_others, an_aborted_save_takes_no_cleanup_for_damage)
{
    ckpt_piece pieces[] = {step_tensor(1), fixture_tensor("new", KIB, 2)};
    stall_after("/pack-", CKPT_OK, pieces, 2);
    ckpt_store *other = fixture_store("store");
    expect_ok(ckpt_store_remove(other, "run@1", 0));
    expect_ok(collect(NULL, other, 0));
    ckpt_store_close(other);
    faults_release();
    expect_error(ckpt_run_wait(slow, CKPT_FOREVER), CKPT_ECONFLICT, "aborted by a cleanup");
}

static void let_heir_recover(int status)
{
    ckpt_piece w = step_tensor(2);
    stall_after("/root", status, &w, 1);
    heir = open_job(store, "run", RULES(LAST(9)));
    cr_assert_eq(must_resume(heir, NULL), 2);
}

static const char *rules_after_waking(void)
{
    faults_release();
    expect_ok(ckpt_run_wait(slow, CKPT_FOREVER));
    return query_text(store, "SELECT rule FROM policies");
}

Test(ended_by_others, a_recovered_save_stores_its_policy_although_its_own_commit_failed)
{
    let_heir_recover(CKPT_EIO);
    expect_text(rules_after_waking(), "keep-last 7");
}

Test(ended_by_others, a_recovered_save_leaves_the_policy_of_a_newer_job_alone)
{
    let_heir_recover(CKPT_OK);
    expect_ok(save_step(heir, 3));
    expect_text(rules_after_waking(), "keep-last 9");
}

/* Ranks that wait for one another learn of the end from this record. */
Test(ended_by_others, the_abort_of_a_fenced_save_says_that_it_was_fenced)
{
    ckpt_piece w = step_tensor(9);
    stall_after("/pack-", CKPT_OK, &w, 1);
    ckpt_store *other = fixture_store("store");
    clock_ahead_ms = 0;
    save_steps(other, "run", 2, 2);
    ckpt_store_close(other);
    struct record end;
    struct buffer object = {0};
    expect_ok(log_read(&end, &object, store->storage, 6, NULL));
    cr_assert(end.kind == RECORD_ABORT && end.status == CKPT_ECONFLICT, "%s", end.message);
    record_free(&end);
    buffer_free(&object);
}

Test(ended_by_others, a_repeat_that_was_replaced_and_swept_is_not_reported_as_failed)
{
    faults_add((struct fault){.ops = FAULT_PUT,
                              .key = "log/",
                              .skip = 1,
                              .times = 1,
                              .after = true,
                              .hang = true,
                              .status = CKPT_EIO});
    ckpt_piece w = step_tensor(1);
    expect_ok(fixture_submit(NULL, slow, 1, &w, 1));
    faults_await_hung(1);
    ckpt_store *other = fixture_store("store");
    save_steps(other, "run", 1, 1);
    ckpt_store_close(other);
    faults_add((struct fault){.ops = FAULT_GET, .key = "log/", .times = 1, .status = CKPT_EIO});
    faults_release();
    expect_error(ckpt_run_wait(slow, CKPT_FOREVER), CKPT_EUNKNOWN, "outcome unknown");
}

Test(ended_by_others, a_save_that_cannot_read_the_log_takes_no_missing_pack_for_damage)
{
    const char *reused = file_of(store, "store", "run@1", "pack-");
    ckpt_piece pieces[] = {step_tensor(1), fixture_tensor("new", KIB, 2)};
    stall_after("/pack-", CKPT_OK, pieces, 2);
    cr_assert_eq(unlink(reused), 0);
    faults_add((struct fault){.ops = FAULT_LIST, .key = "log/", .status = CKPT_EIO});
    faults_release();
    expect_error(ckpt_run_wait(slow, CKPT_FOREVER), CKPT_EIO, "is missing");
}
