/* Records whose checksums are right, and whose numbers are as large as the format allows. */
#include "engine/store/store.h"
#include "tests/support/upkeep.h"

static ckpt_store *store;

static void save_one_step(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    save_steps(store, "run", 1, 1);
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(extremes, .init = save_one_step, .fini = close_store);

static int compose_commit(void *arg, struct state *state, struct record *record)
{
    (void)state;
    record->kind = RECORD_COMMIT;
    record->run = "run";
    record->description.summary = *(const struct summary *)arg;
    return CKPT_OK;
}

static void commit(struct summary summary)
{
    expect_ok(log_append(&store->log, compose_commit, &summary, NULL));
}

Test(extremes, a_record_that_could_not_be_read_back_is_not_written)
{
    commit((struct summary){.id = {{1}}, .step = 2, .generation = INT64_MAX});
    ckpt_run *run = fixture_run(store, "run");
    expect_error(save_step(run, 3), CKPT_ELIMIT, "past what the log can hold");
    ckpt_run_close(run);
    reopen(&store, "store");
    cr_assert_eq(step_of(store, "run"), 2);
}

Test(extremes, history_is_right_again_once_sizes_that_overflow_are_removed)
{
    commit((struct summary){.id = {{1}}, .step = 2, .logical_bytes = INT64_MAX});
    expect_ok(ckpt_store_remove(store, "run@2", 0));
    ckpt_table *table;
    expect_ok(ckpt_store_history(&table, store));
    cr_assert_eq(ckpt_table_get(table, 2, 1)->integer, step_tensor(1).size);
    ckpt_table_free(table);
}
