/* What a sync removes, brings back and refuses. */
#include "tests/support/upkeep.h"

#include <unistd.h>

static ckpt_store *source, *destination;
static const char *report;
static const ckpt_sync_options plain;

static void open_both(void)
{
    fixture_in_memory();
    source = fixture_store("source");
    destination = fixture_store("destination");
    save_steps(source, "run", 1, 3);
}

static void close_both(void)
{
    ckpt_store_close(source);
    ckpt_store_close(destination);
}

TestSuite(sync_store, .init = open_both, .fini = close_both);

Test(sync_store, removes_nothing_unless_it_is_asked_to_prune)
{
    expect_ok(ckpt_store_set_policy(destination, "run", RULES(LAST(1))));
    expect_ok(sync_stores(source, destination, NULL));
    expect_text(fixture_steps(destination, "run"), "1 2 3");
    expect_ok(sync_with(&report, source, destination, NULL,
                        (ckpt_sync_options){.flags = CKPT_SYNC_PRUNE}));
    expect_text(report, "removed|1; removed|2");
    expect_text(fixture_steps(destination, "run"), "3");
}

Test(sync_store, brings_back_a_removed_checkpoint_only_if_it_is_named)
{
    expect_ok(ckpt_store_tag(source, "run@2", "paper"));
    expect_ok(sync_stores(source, destination, NULL));
    expect_ok(ckpt_store_remove(destination, "run@2", CKPT_REMOVE_TAGGED));
    reopen(&destination, "destination");
    expect_ok(sync_with(&report, source, destination, "run", plain));
    expect_text(report, "skipped|2");
    expect_text(take_warnings(destination), "");
    expect_ok(sync_with(&report, source, destination, "run@2", plain));
    expect_text(report, "restored|2");
    expect_ok(load_step(destination, "run@paper", 2));
    expect_text(query_text(destination, "SELECT state, removed_at FROM checkpoints WHERE step = 2"),
                "live|-");
    reopen(&destination, "destination");
    expect_whole_and_clean("destination");
}

Test(sync_store, says_how_to_bring_back_a_latest_that_was_removed)
{
    expect_ok(sync_stores(source, destination, NULL));
    expect_ok(ckpt_store_remove(destination, "run@3", 0));
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_not_null(strstr(take_warnings(destination), "removed run@3: name it"));
}

Test(sync_store, a_mirror_too_refuses_an_unrelated_run)
{
    save_steps(destination, "run", 7, 8);
    ckpt_run *job;
    ckpt_run_options options = {sizeof options, .mirror = destination};
    expect_error(ckpt_run_open(&job, source, "run", &options), CKPT_ECONFLICT, "another mirror");
    expect_text(fixture_steps(destination, "run"), "7 8");
}

static void await_mirror(ckpt_run *run)
{
    ckpt_op *op;
    expect_ok(ckpt_run_await_mirror(&op, run));
    expect_ok(fixture_finish(op));
}

Test(sync_store, a_mirror_too_gets_again_what_it_has_lost)
{
    expect_ok(sync_stores(source, destination, NULL));
    struct fixture_files packs = fixture_objects("destination", "/pack-");
    cr_assert_eq(unlink(packs.paths[0]), 0);
    ckpt_run *job = fixture_run_with(source, "run", (ckpt_run_options){.mirror = destination});
    await_mirror(job);
    expect_ok(verify(NULL, destination, NULL));

    packs = fixture_objects("destination", "/pack-");
    for (size_t i = 0; i < packs.count; i++)
        unlink(packs.paths[i]);
    await_mirror(job);
    expect_ok(verify(NULL, destination, NULL));
    expect_ok(ckpt_run_close(job));
}

Test(sync_store, sends_again_what_the_destination_has_lost)
{
    expect_ok(sync_stores(source, destination, NULL));
    struct fixture_files packs = fixture_objects("destination", "/pack-");
    cr_assert_eq(unlink(packs.paths[0]), 0);
    scratch_remove(scratch_format("%.*s", (int)(strrchr(packs.paths[1], '/') - packs.paths[1]),
                                  packs.paths[1]));
    expect_ok(sync_stores(source, destination, NULL));
    expect_ok(sync_with(&report, source, destination, NULL, plain));
    expect_text(report, "");
    reopen(&destination, "destination");
    expect_whole_and_clean("destination");
}

Test(sync_store, an_interrupted_first_one_has_brought_the_policy)
{
    expect_ok(ckpt_store_set_policy(source, "run", RULES(LAST(5))));
    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "/pack-", .skip = 1, .status = CKPT_EACCESS});
    expect_error(sync_stores(source, destination, NULL), CKPT_EACCESS, "copying run@2");
    faults_reset();
    expect_ok(sync_stores(source, destination, NULL));
    expect_text(query_text(destination, "SELECT rule FROM policies"), "keep-last 5");
}

Test(sync_store, refuses_to_merge_unrelated_runs_before_it_writes_anything)
{
    save_steps(source, "another", 1, 1);
    save_steps(destination, "run", 7, 8);
    size_t records = fixture_objects("destination", "log/").count;
    expect_error(sync_stores(source, destination, NULL), CKPT_ECONFLICT, "shares no history");
    expect_error(sync_stores(source, destination, "run@1"), CKPT_ECONFLICT, "--as");
    cr_assert_eq(fixture_objects("destination", "log/").count, records);
}

Test(sync_store, forks_of_one_model_are_unrelated)
{
    expect_ok(sync_stores(source, destination, NULL));
    ckpt_store *both[] = {source, destination};
    for (int i = 0; i < 2; i++) {
        ckpt_run *fork = fixture_run(both[i], "tuned");
        must_resume(fork, "run@1");
        expect_ok(save_step(fork, 10 + i));
        expect_ok(ckpt_run_close(fork));
    }
    expect_error(sync_stores(source, destination, "tuned"), CKPT_ECONFLICT, "shares no history");
}

Test(sync_store, a_run_that_went_on_in_two_places_is_one_run)
{
    ckpt_store *laptop = fixture_store("laptop");
    expect_ok(sync_stores(source, destination, "run@1"));
    expect_ok(sync_stores(source, laptop, "run@3"));
    save_steps(laptop, "run", 4, 5);
    expect_ok(sync_stores(laptop, destination, "run@5"));
    expect_text(fixture_steps(destination, "run"), "1 5");
    ckpt_store_close(laptop);
}

Test(sync_store, gives_a_run_another_name_with_its_bases_and_its_later_changes)
{
    const ckpt_sync_options renamed = {.as = "laptop"};
    save_steps(destination, "run", 7, 8);
    ckpt_run *job = fixture_run(source, "run"), *tuned = fixture_run(source, "tuned");
    expect_ok(save_with(job, 4, (ckpt_save_options){.base = "run@1"}));
    expect_ok(save_with(tuned, 9, (ckpt_save_options){.base = "run@2"}));
    expect_ok(ckpt_run_close(job));
    expect_ok(ckpt_run_close(tuned));
    expect_error(sync_with(NULL, source, destination, NULL, renamed), CKPT_EINVAL, "only one run");
    expect_error(sync_stores(source, destination, "tuned"), CKPT_ECONFLICT, "shares no history");

    expect_ok(sync_with(NULL, source, destination, "run", renamed));
    expect_ok(ckpt_store_tag(source, "run@3", "paper"));
    expect_ok(sync_with(NULL, source, destination, "run", renamed));
    expect_ok(sync_stores(source, destination, "tuned"));
    expect_text(fixture_steps(destination, "run"), "7 8");
    expect_text(fixture_steps(destination, "laptop"), "1 2 3 4");
    expect_ok(load_step(destination, "laptop@paper", 3));
    for (int step = 1; step <= 2; step++) {
        ckpt_list *list;
        expect_ok(ckpt_store_resolve(&list, destination, step == 1 ? "laptop@4" : "tuned", 0));
        expect_ok(load_step(destination, ckpt_list_get(list, 0)->base, step));
        ckpt_list_free(list);
    }
    expect_error(sync_stores(source, destination, "run"), CKPT_ECONFLICT,
                 "under the name \"laptop\"");
}

static void attach(ckpt_store *store, const char *text)
{
    ckpt_op *op;
    scratch_write(scratch_path("results.txt"), text, strlen(text));
    expect_ok(ckpt_store_attach(&op, store, "run@1", scratch_path("results.txt"), NULL));
    expect_ok(fixture_finish(op));
    usleep(2000); /* so that the next is later by the clock */
}

Test(sync_store, an_older_attachment_does_not_replace_a_newer_one)
{
    expect_ok(sync_stores(source, destination, NULL));
    attach(source, "old");
    attach(destination, "newer");
    expect_ok(sync_with(&report, source, destination, NULL, plain));
    expect_text(report, "skipped|1");
    attach(source, "the newest");
    expect_ok(sync_with(&report, source, destination, NULL, plain));
    expect_text(report, "copied|1");
}
