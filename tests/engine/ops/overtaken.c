/* Writers that wake up to find that others have ended their saves for them. */
#include "tests/engine/clock.h"
#include "tests/support/upkeep.h"

static ckpt_store *store;
static ckpt_run *slow;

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
    ckpt_store_close(store);
}

TestSuite(overtaken, .init = start_job, .fini = close_all);

/* Saves step 2 as far as its put of `key`, which then ends with `status` once it is released. */
static void stall_after(const char *key, int status, const ckpt_piece *pieces, size_t count)
{
    faults_add((fault){
        .ops = FAULT_PUT, .key = key, .times = 1, .after = true, .hang = true, .status = status});
    expect_ok(fixture_submit(NULL, slow, 2, pieces, count));
    faults_await_hung(1);
    clock_ahead_ms += 60 * 60 * 1000;
}

Test(overtaken, an_aborted_save_takes_no_cleanup_for_damage)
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
