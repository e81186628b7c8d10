/* What every policy keeps while newer checkpoints look worse. */
#include "tests/support/upkeep.h"

#include <math.h>

static ckpt_store *store;
static ckpt_run *run;

static void start_job(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    run = open_job(store, "run", RULES(LAST(1)));
}

static void close_all(void)
{
    ckpt_run_close(run);
    ckpt_store_close(store);
}

TestSuite(fallback, .init = start_job, .fini = close_all);

static void expect_kept(const char *decisions)
{
    ckpt_table *table;
    expect_ok(ckpt_store_prune(&table, store, "run", CKPT_PRUNE_DRY_RUN));
    expect_text(table_text(table, "step kept_by"), decisions);
    ckpt_table_free(table);
}

static void restart_from(const char *ref)
{
    expect_ok(ckpt_run_close(run));
    run = fixture_run(store, "run");
    must_resume(run, ref);
}

Test(fallback, the_last_before_a_metric_turned_non_finite_stays_until_it_is_finite_again)
{
    expect_ok(save_loss(run, 1, 2));
    expect_ok(save_loss(run, 2, 1));
    expect_ok(save_loss(run, 3, NAN));
    expect_ok(save_step(run, 4));
    expect_ok(save_loss(run, 5, INFINITY));
    expect_kept("2|fallback: last before loss turned non-finite; 5|keep-last 1, latest");
    expect_ok(save_loss(run, 6, 1));
    expect_text(fixture_steps(store, "run"), "6");
}

Test(fallback, a_metric_that_was_never_finite_calls_for_none)
{
    expect_ok(save_step(run, 1));
    expect_ok(save_loss(run, 2, NAN));
    expect_ok(save_loss(run, 3, NAN));
    expect_text(fixture_steps(store, "run"), "3");
}

Test(fallback, no_older_one_takes_the_place_of_one_that_is_removed)
{
    expect_ok(ckpt_run_close(run));
    run = open_job(store, "run", RULES(LAST(3)));
    expect_ok(save_loss(run, 1, 2));
    expect_ok(save_loss(run, 2, 1));
    expect_ok(save_loss(run, 3, NAN));
    expect_ok(ckpt_store_remove(store, "run@2", 0));
    expect_ok(save_loss(run, 4, NAN));
    expect_ok(save_loss(run, 5, NAN));
    expect_text(fixture_steps(store, "run"), "3 4 5");
}

Test(fallback, the_furthest_before_a_rollback_stays_until_the_new_line_passes_it)
{
    expect_ok(save_with(run, 1, (ckpt_save_options){.tags = &(const char *){"a"}, .tag_count = 1}));
    expect_ok(save_step(run, 10));
    restart_from("a");
    expect_ok(save_step(run, 5));
    restart_from("a");
    expect_ok(save_step(run, 2));
    expect_kept("1|tagged; 10|fallback: last before a rollback; 2|keep-last 1, latest");
    restart_from(NULL);
    expect_ok(save_step(run, 10));
    expect_text(fixture_steps(store, "run"), "1 10 10");
    expect_ok(save_step(run, 11));
    expect_text(fixture_steps(store, "run"), "1 11");
}

/* Saves a tensor of each name, which are separated by spaces. */
static void save_parts(int64_t step, const char *names)
{
    ckpt_piece pieces[4];
    size_t count = 0;
    for (const char *at = names; *at; at += strspn(at, " "), count++) {
        size_t size = strcspn(at, " ");
        pieces[count] = fixture_tensor(scratch_format("%.*s", (int)size, at), 10, (uint64_t)step);
        at += size;
    }
    expect_ok(ckpt_run_save(run, step, pieces, count, NULL));
}

Test(fallback, the_last_with_all_its_parts_stays_while_later_saves_lack_some)
{
    save_parts(1, "model.a model.b optimizer/m");
    save_parts(2, "model.a optimizer/m optimizer/v");
    expect_text(fixture_steps(store, "run"), "2");
    save_parts(3, "model.a ema.a");
    expect_ok(ckpt_run_close(run));
    run = fixture_run(store, "run");
    save_parts(4, "model.a");
    expect_kept("2|fallback: has parts that later saves lack; 4|keep-last 1, latest");
    save_parts(5, "model.a optimizer/v");
    expect_text(fixture_steps(store, "run"), "5");

    save_parts(6, "model.a");
    expect_ok(ckpt_store_remove(store, "run@5", 0));
    save_parts(7, "model.a");
    expect_text(fixture_steps(store, "run"), "7");
}

Test(fallback, of_two_drops_the_one_before_the_larger_stays)
{
    save_parts(1, "model.a optimizer.m optimizer.v ema.a");
    save_parts(2, "model.a optimizer.m optimizer.v");
    save_parts(3, "model.a");
    expect_text(fixture_steps(store, "run"), "2 3");
}
