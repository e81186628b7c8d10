/* Storage that ignores its deadline, as a system call on a dead mount does. */
#include "base/system.h"
#include "engine/store/store.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

enum {
    TIMEOUT_MS = 2000 /* which every other call must meet, even on a busy machine */
};

TestSuite(stuck_storage, .init = fixture_in_memory);

static atomic_bool dead;

static int block_packs(void *arg, const struct fault_event *event)
{
    (void)arg;
    while (dead && event->op == FAULT_PUT && strstr(event->key, "/pack-"))
        usleep(1000);
    return CKPT_OK;
}

static void gives_up_and_recovers(uint64_t staging_bytes, size_t size)
{
    ckpt_store *store = fixture_store_with(
        "store", (ckpt_store_options){.timeout_ms = TIMEOUT_MS, .staging_bytes = staging_bytes});
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", size, 1);
    faults_set_hook(block_packs, NULL);
    dead = true;
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, &w, 1));
    expect_error(fixture_finish(op), CKPT_ETIMEDOUT, "has hung");
    expect_error(fixture_submit(NULL, run, 2, &w, 1), CKPT_ETIMEDOUT, "has hung");

    dead = false;
    while (ckpt_run_wait(run, CKPT_FOREVER) != CKPT_OK)
        usleep(1000);
    ckpt_piece small = fixture_tensor("w", KIB, 2);
    expect_ok(ckpt_run_save(run, 3, &small, 1, NULL));
    cr_assert_str_eq(fixture_steps(store, "run"), "3");
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(stuck_storage, a_save_times_out_and_the_run_saves_again_once_storage_returns)
{
    gives_up_and_recovers(0, MIB);
}

Test(stuck_storage, a_capture_that_waits_for_room_is_let_go)
{
    gives_up_and_recovers(16 * MIB, 24 * MIB);
}

Test(stuck_storage, a_rank_without_collectives_starts_no_save_beside_a_stuck_one)
{
    ckpt_store *store = fixture_store_with("store", (ckpt_store_options){.timeout_ms = TIMEOUT_MS});
    ckpt_comm first_of_two = {.struct_size = sizeof first_of_two, .world_size = 2};
    ckpt_run *run =
        fixture_run_with(store, "run", (ckpt_run_options){.comm = &first_of_two, .job = "job"});
    ckpt_piece w = fixture_tensor("w", KIB, 1);
    faults_set_hook(block_packs, NULL);
    dead = true;
    expect_ok(fixture_submit(NULL, run, 1, &w, 1));
    expect_error(fixture_submit(NULL, run, 2, &w, 1), CKPT_ETIMEDOUT, "has hung");
    expect_error(ckpt_run_wait(run, CKPT_FOREVER), CKPT_ETIMEDOUT, "has hung");
    dead = false;
    while (ckpt_run_wait(run, CKPT_FOREVER) != CKPT_OK)
        usleep(1000);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(stuck_storage, the_run_closes_and_the_save_cleans_up_after_itself)
{
    ckpt_store *store = fixture_store_with("store", (ckpt_store_options){.timeout_ms = TIMEOUT_MS});
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", MIB, 1);
    faults_set_hook(block_packs, NULL);
    dead = true;
    expect_ok(fixture_submit(NULL, run, 1, &w, 1));
    expect_error(ckpt_run_close(run), CKPT_ETIMEDOUT, "has hung");
    dead = false;
    /* Its abort is the second record, and the sweep after that the third. */
    while (fixture_objects("store", "log/").count < 3)
        usleep(1000);
    cr_assert_eq(fixture_objects("store", "saves/").count, 0);
    ckpt_store_close(store);
}

Test(stuck_storage, a_run_closes_though_its_mirror_never_answers)
{
    ckpt_store *local;
    expect_ok(ckpt_store_open(&local, scratch_path("disk"), NULL));
    ckpt_store *remote =
        fixture_store_with("mirror", (ckpt_store_options){.timeout_ms = TIMEOUT_MS});
    ckpt_run *run = fixture_run_with(local, "run", (ckpt_run_options){.mirror = remote});
    ckpt_piece w = fixture_tensor("w", KIB, 1);
    faults_set_hook(block_packs, NULL);
    dead = true;
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    expect_error(ckpt_run_close(run), CKPT_ETIMEDOUT, "has hung");
    dead = false;
    /* The thread that was left behind holds the stores until it has cleaned up. */
    while (local->references > 1 || remote->references > 1)
        usleep(1000);
    cr_assert_str_eq(fixture_steps(remote, "run"), "");
    ckpt_store_close(remote);
    ckpt_store_close(local);
}
