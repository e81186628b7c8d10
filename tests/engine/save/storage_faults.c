/* A save on storage that fails: the checkpoint is whole or absent, and the caller is told which. */
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <signal.h>
#include <stdlib.h>

static ckpt_store *store;
static ckpt_run *run;
static ckpt_piece old, next;

/* Leaves step 1 saved, and its background work done. */
static void start(ckpt_store_options options)
{
    old = fixture_tensor("w", 100 * KIB, 1);
    next = fixture_tensor("w", 100 * KIB, 2);
    store = fixture_store("store");
    run = fixture_run(store, "run");
    expect_ok(ckpt_run_save(run, 1, &old, 1, NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    store = fixture_store_with("store", options);
    run = fixture_run(store, "run");
    faults_reset();
}

static void close_all(void)
{
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

/* With the faults gone, the store has these steps and takes another save. */
static void finish(const char *steps)
{
    faults_reset();
    ckpt_store *fresh = fixture_store("store");
    cr_assert_str_eq(fixture_steps(fresh, "run"), steps);
    expect_ok(fixture_compare(fresh, "run@1", &old, 1));
    expect_ok(fixture_compare(fresh, "run", strchr(steps, '2') ? &next : &old, 1));
    expect_ok(ckpt_run_save(run, 3, &next, 1, NULL));
    expect_ok(fixture_compare(fresh, "run@3", &next, 1));
    ckpt_op *op;
    expect_ok(ckpt_store_verify(&op, fresh, NULL));
    expect_ok(fixture_finish(op));
    ckpt_store_close(fresh);
    close_all();
}

static int save_new(void)
{
    return ckpt_run_save(run, 2, &next, 1, NULL);
}

Test(save_faults, passing_errors_are_retried)
{
    start((ckpt_store_options){0});
    const char *keys[] = {"log/", "/pack-", "/part-", "/root"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        faults_add((struct fault){
            .ops = FAULT_PUT, .key = keys[i], .times = 2, .status = CKPT_ETEMPORARY});
    expect_ok(save_new());
    cr_assert_eq(faults_struck(), 8);
    finish("1 2");
}

Test(save_faults, a_full_disk_or_a_failed_write_leaves_nothing_behind)
{
    start((ckpt_store_options){0});
    size_t objects = fixture_objects("store", "saves/").count;
    const char *keys[] = {"/pack-", "/part-", "/root"};
    for (size_t i = 0; i < 2 * COUNT_OF(keys); i++) {
        int status = i % 2 ? CKPT_EIO : CKPT_ENOSPACE;
        faults_reset();
        faults_add((struct fault){.ops = FAULT_PUT, .key = keys[i / 2], .status = status});
        expect_error(save_new(), status, "saving run@2: ");
        cr_assert_eq(fixture_objects("store", "saves/").count, objects);
    }
    faults_reset();
    expect_ok(save_new());
    finish("1 2");
}

Test(save_faults, the_free_space_floor_refuses_a_save_and_removes_nothing)
{
    start((ckpt_store_options){.min_free_bytes = 10 * MIB});
    ckpt_rule last = {.struct_size = sizeof last, .kind = CKPT_KEEP_LAST, .count = 1};
    expect_ok(ckpt_store_set_policy(store, "run", &last, 1));
    faults_set_free_space(9 * MIB);
    expect_error(save_new(), CKPT_ENOSPACE, "below the floor of 10485760");
    faults_set_free_space(10 * MIB + 50 * KIB);
    expect_error(save_new(), CKPT_ENOSPACE, "below the floor");
    cr_assert_eq(faults_count(FAULT_PUT, "saves/"), 0);
    expect_ok(ckpt_store_set_policy(store, "run", NULL, 0));
    finish("1");
}

/* Fails the first operation, then the second, until a save meets no fault. */
static void fail_each_operation(struct fault rule)
{
    fixture_in_memory();
    for (bool struck = true; struck; rule.skip++) {
        scratch_remove(scratch_path("store"));
        start((ckpt_store_options){0});
        faults_add(rule);
        int rc = save_new();
        struck = faults_struck() > 0;
        faults_reset();
        bool saved =
            rc == CKPT_EUNKNOWN ? strchr(fixture_steps(store, "run"), '2') != NULL : rc == CKPT_OK;
        finish(saved ? "1 2" : "1");
    }
    cr_assert_gt(rule.skip, 10);
}

Test(save_faults, any_one_operation_may_fail)
{
    fail_each_operation((struct fault){.times = 1, .status = CKPT_EIO});
}

Test(save_faults, any_one_reply_may_be_lost)
{
    fail_each_operation((struct fault){.times = 1, .after = true, .status = CKPT_EIO});
}

Test(save_faults, storage_may_go_away_at_any_operation)
{
    fail_each_operation((struct fault){.status = CKPT_EIO});
}

Test(save_faults, a_commit_whose_reply_is_lost_succeeds)
{
    start((ckpt_store_options){0});
    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "log/", .after = true, .status = CKPT_EUNKNOWN});
    expect_ok(save_new());
    cr_assert_eq(faults_struck(), 2);
    finish("1 2");
}

static int vanish_after_commit(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op != FAULT_PUT || !event->after || !strstr(event->key, "log/00000000/00/04"))
        return CKPT_OK;
    faults_add((struct fault){.status = CKPT_EIO});
    return CKPT_EIO;
}

Test(save_faults, with_the_log_out_of_reach_the_outcome_is_unknown_and_nothing_is_deleted)
{
    start((ckpt_store_options){0});
    faults_set_hook(vanish_after_commit, NULL);
    expect_error(save_new(), CKPT_EUNKNOWN, "outcome unknown");
    cr_assert_eq(faults_count(FAULT_REMOVE, NULL), 0);
    finish("1 2");
}

Test(save_faults, the_caller_goes_on_while_storage_hangs_and_the_save_times_out)
{
    fixture_in_memory();
    start((ckpt_store_options){.timeout_ms = 3000});
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .hang = true});
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 2, &next, 1));
    expect_error(ckpt_op_wait(op, 0), CKPT_EPENDING, "still running");
    expect_error(ckpt_run_wait(run, 1), CKPT_EPENDING, "still running");
    cr_assert_str_eq(ckpt_op_error(op), "");
    expect_error(ckpt_op_wait(op, CKPT_FOREVER), CKPT_ETIMEDOUT, "did not answer");
    cr_assert_not_null(strstr(ckpt_op_error(op), "saving run@2"));
    ckpt_op_close(op);
    finish("1");
}

Test(save_faults, a_canceled_save_leaves_nothing_behind)
{
    start((ckpt_store_options){0});
    size_t objects = fixture_objects("store", "saves/").count;
    const char *keys[] = {"log/", "/pack-", "/root"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        faults_reset();
        faults_add((struct fault){.ops = FAULT_PUT, .key = keys[i], .times = 1, .hang = true});
        ckpt_op *op;
        expect_ok(fixture_submit(&op, run, 2, &next, 1));
        faults_await_hung(1);
        ckpt_op_cancel(op);
        expect_error(fixture_finish(op), CKPT_ECANCELED, "canceled");
        cr_assert_eq(fixture_objects("store", "saves/").count, objects);
    }
    finish("1");
}

Test(save_faults, a_cancel_after_the_commit_changes_nothing)
{
    start((ckpt_store_options){0});
    faults_add((struct fault){
        .ops = FAULT_PUT, .key = "log/", .skip = 1, .times = 1, .after = true, .hang = true});
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 2, &next, 1));
    faults_await_hung(1);
    ckpt_op_cancel(op);
    expect_ok(fixture_finish(op));
    finish("1 2");
}

Test(save_faults, a_load_can_be_canceled_and_a_read_error_is_not_damage)
{
    start((ckpt_store_options){0});
    faults_add((struct fault){.ops = FAULT_GET, .key = "/pack-", .times = 1, .status = CKPT_EIO});
    expect_error(fixture_compare(store, "run", &old, 1), CKPT_EIO, "/pack-");
    faults_add((struct fault){.ops = FAULT_GET, .key = "/pack-", .hang = true});
    ckpt_checkpoint *checkpoint;
    ckpt_load *load;
    ckpt_op *op;
    ckpt_piece wanted = fixture_tensor("w", old.size, 0);
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    expect_ok(ckpt_load_begin(&load, checkpoint));
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_load_add(load, &wanted, 1));
    expect_ok(ckpt_load_submit(&op, load));
    faults_await_hung(1);
    ckpt_op_cancel(op);
    expect_error(fixture_finish(op), CKPT_ECANCELED, "canceled");
    finish("1");
}

static void save_past_a_failure(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *own = ranks_run(comm, 0);
    ckpt_piece shard = ranks_shard(comm, fixture_tensor("w", MIB, 1));
    ckpt_op *op;
    expect_ok(fixture_submit(&op, own, 1, &shard, 1));
    if (comm->rank == 1) /* so that it has nothing of its own to report */
        expect_error(ckpt_op_wait(op, CKPT_FOREVER), CKPT_EACCESS, "saving run@1");
    ckpt_op_close(op);
    expect_error(fixture_submit(NULL, own, 2, &shard, 1), CKPT_EACCESS, "submitted all the same");
    expect_ok(ckpt_run_close(own));
}

Test(save_faults, a_background_failure_does_not_cost_the_next_save)
{
    for (uint32_t world_size = 1; world_size <= 3; world_size++) {
        faults_add(
            (struct fault){.ops = FAULT_PUT, .key = "/part-0", .times = 1, .status = CKPT_EACCESS});
        ranks_as_threads(world_size, save_past_a_failure, NULL);
        ckpt_store *saved = fixture_store("store");
        cr_assert_str_eq(fixture_steps(saved, "run"), "2");
        ckpt_piece w = fixture_tensor("w", MIB, 1);
        expect_ok(fixture_compare(saved, "run@2", &w, 1));
        ckpt_store_close(saved);
        scratch_remove(scratch_path("store"));
    }
}

Test(save_faults, a_background_failure_comes_back_exactly_once)
{
    start((ckpt_store_options){0});
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_EIO});
    expect_ok(fixture_submit(NULL, run, 2, &next, 1));
    expect_error(fixture_submit(NULL, run, 3, &next, 1), CKPT_EIO,
                 "previous save failed: saving run@2");

    expect_error(ckpt_run_wait(run, CKPT_FOREVER), CKPT_EIO, "saving run@3");

    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 4, &next, 1));
    ckpt_op_close(op);
    expect_error(ckpt_run_wait(run, CKPT_FOREVER), CKPT_EIO, "run@4");
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));

    expect_ok(fixture_submit(&op, run, 5, &next, 1));
    expect_error(fixture_finish(op), CKPT_EIO, "run@5");
    expect_ok(fixture_submit(NULL, run, 6, &next, 1));
    expect_error(ckpt_run_close(run), CKPT_EIO, "run@6");
    ckpt_store_close(store);
}

static int die_at_put(void *arg, const struct fault_event *event)
{
    if (event->op == FAULT_PUT && event->after && --*(unsigned *)arg == 0)
        raise(SIGKILL);
    return CKPT_OK;
}

static void save_and_die(const ckpt_comm *comm, void *arg)
{
    ckpt_run *own = ranks_run(comm, 0);
    faults_set_hook(die_at_put, arg);
    expect_ok(ckpt_run_save(own, 2, &next, 1, NULL));
}

/* A save makes five puts: its begin, a pack, its part, its root and its commit. */
Test(save_faults, what_a_killed_save_leaves_never_breaks_the_next)
{
    start((ckpt_store_options){0});
    close_all();
    for (unsigned puts = 1; puts <= 5; puts++)
        cr_assert_eq(ranks_as_processes(1, save_and_die, &puts), 1);
    store = fixture_store("store");
    run = fixture_run(store, "run");
    finish("1 2");
}

static size_t allocations_left = SIZE_MAX;
static _Atomic size_t allocations;

static void *scarce_resize(void *memory, size_t size)
{
    return allocations++ == allocations_left ? NULL : realloc(memory, size);
}

Test(save_faults, any_one_allocation_of_a_save_or_a_load_may_fail)
{
    ckpt_allocator_set(scarce_resize, free);
    next = fixture_tensor("w", 100 * KIB, 2);
    fixture_in_memory();
    size_t n = 0;
    for (bool struck = true; struck; n++) {
        store = fixture_store("store");
        run = fixture_run(store, "run");
        allocations = 0;
        allocations_left = n;
        int saved = save_new();
        int loaded = saved == CKPT_OK ? fixture_compare(store, "run@2", &next, 1) : CKPT_OK;
        close_all();
        struck = allocations > n;
        allocations_left = SIZE_MAX;
        cr_assert(saved == CKPT_OK || saved == CKPT_ENOMEM, "%zu: save gave %d", n, saved);
        cr_assert(loaded == CKPT_OK || loaded == CKPT_ENOMEM, "%zu: load gave %d", n, loaded);
        store = fixture_store("store");
        expect_error(fixture_compare(store, "run@2", &next, 1),
                     saved == CKPT_OK ? CKPT_OK : CKPT_ENOTFOUND, "");
        ckpt_store_close(store);
        scratch_remove(scratch_path("store"));
    }
    cr_assert_gt(n, 50);
}
