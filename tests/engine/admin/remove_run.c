/* Removing whole runs: beside jobs, forks and readers, through faults, and on a mirror's disks. */
#include "engine/store/store.h"
#include "tests/engine/nodes/cluster.h"

#include <stdio.h>
#include <string.h>

TestSuite(remove_run, .init = fixture_in_memory);

static int remove_run(ckpt_store *store, const char *run, unsigned flags)
{
    ckpt_op *op;
    TRY(ckpt_store_remove_run(&op, store, run, flags));
    return fixture_finish(op);
}

static void save_noted(ckpt_store *store, const char *name, int64_t last)
{
    ckpt_run *run = open_job(store, name, RULES(LAST(2)));
    for (int64_t step = 1; step <= last; step++)
        expect_ok(save_with(run, step, (ckpt_save_options){.metadata = "{\"lr\": 1}"}));
    expect_ok(ckpt_run_close(run));
}

static const char *runs_of(ckpt_store *store)
{
    return query_text(store, "SELECT name FROM runs");
}

Test(remove_run, a_job_of_the_removed_run_saves_no_more_and_a_new_one_starts_afresh)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *old = open_job(store, "run", RULES(LAST(1)));
    expect_ok(save_step(old, 7));
    expect_ok(remove_run(store, "run", 0));
    expect_error(save_step(old, 8), CKPT_ECONFLICT, "has been removed");
    ckpt_run_close(old);
    take_snapshot(store);
    reopen(&store, "store");
    expect_text(runs_of(store), "");
    expect_error(remove_run(store, "run", 0), CKPT_ENOTFOUND, "removed already");

    save_steps(store, "run", 1, 3);
    expect_text(fixture_steps(store, "run"), "1 2 3");
    expect_text(query_text(store, "SELECT step FROM checkpoints ORDER BY 1"), "1; 2; 3");
    ckpt_store_close(store);
    expect_whole_and_clean("store");
}

Test(remove_run, a_save_in_flight_fails_and_leaves_nothing)
{
    ckpt_store *store = fixture_store("store");
    save_noted(store, "run", 1);
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece piece = step_tensor(2);
    ckpt_save *save;
    ckpt_op *op;
    faults_add((struct fault){.ops = FAULT_PUT, .key = "metadata/", .hang = true});
    expect_ok(ckpt_save_begin(&save, run, 2,
                              &(ckpt_save_options){sizeof(ckpt_save_options), .metadata = "1"}));
    expect_ok(ckpt_save_add(save, &piece, 1));
    expect_ok(ckpt_save_submit(&op, save));
    faults_await_hung(1);
    expect_ok(remove_run(store, "run", 0));
    faults_release();
    expect_error(fixture_finish(op), CKPT_ECONFLICT, "has been removed");
    ckpt_run_close(run);
    expect_text(runs_of(store), "");
    ckpt_store_close(store);
    cr_assert_eq(fixture_objects("store", "metadata/").count, 0);
    cr_assert_eq(fixture_objects("store", "saves/").count, 0);
}

Test(remove_run, a_save_whose_records_are_lost_does_not_bring_the_run_back)
{
    ckpt_store *store = fixture_store("store");
    save_noted(store, "run", 2);
    ckpt_store_close(store);
    cr_assert(remove(record_path("store", 4)) == 0 && remove(record_path("store", 3)) == 0);
    store = fixture_store("store");
    expect_ok(remove_run(store, "run", 0));
    cr_assert_eq(fixture_objects("store", "saves/").count, 0);
    cr_assert_eq(fixture_objects("store", "metadata/").count, 0);
    ckpt_store_close(store);
}

Test(remove_run, an_open_checkpoint_still_loads)
{
    ckpt_store *store = fixture_store("store");
    save_noted(store, "run", 1);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    expect_ok(remove_run(store, "run", 0));
    ckpt_piece wanted = step_tensor(1), got = wanted;
    got.data = fixture_alloc(wanted.size);
    expect_ok(ckpt_checkpoint_load(checkpoint, &got, 1));
    cr_assert_eq(memcmp(got.data, wanted.data, wanted.size), 0);
    ckpt_checkpoint_close(checkpoint);
    expect_ok(collect(NULL, store, 0));
    cr_assert_eq(fixture_objects("store", "saves/").count, 0);
    ckpt_store_close(store);
}

Test(remove_run, after_a_failure_anywhere_the_run_is_whole_or_gone_and_gc_finishes)
{
    for (unsigned skip = 0, struck = 1; struck; skip++) {
        const char *folder = scratch_format("store-%u", skip);
        ckpt_store *store = fixture_store(folder);
        save_noted(store, "run", 3);
        save_noted(store, "twin", 2); /* which shares its packs */
        reopen(&store, folder);
        faults_reset();
        faults_add((struct fault){.skip = skip, .after = skip % 2, .status = CKPT_EIO});
        int rc = remove_run(store, "run", 0);
        struck = faults_struck();
        faults_reset();
        reopen(&store, folder);
        bool is_there = try_resolve(store, "run") == CKPT_OK;
        cr_assert(!is_there || rc != CKPT_OK);
        if (is_there)
            expect_ok(load_step(store, "run@2", 2));
        if (rc != CKPT_OK)
            expect_ok(is_there ? remove_run(store, "run", 0) : collect(NULL, store, 0));
        expect_text(runs_of(store), "twin");
        expect_ok(load_step(store, "twin@2", 2));
        cr_assert_eq(fixture_objects(folder, "metadata/").count, 2, "fault %u", skip);
        ckpt_store_close(store);
        expect_whole_and_clean(folder);
    }
}

/* ---- On nodes ---- */

static void remove_on_disk(char letter, unsigned flags)
{
    ckpt_store *disk = cluster_disk(letter);
    expect_ok(remove_run(disk, "run", flags));
    ckpt_store_close(disk);
}

Test(remove_run, the_other_disks_of_a_run_that_was_removed_everywhere_follow)
{
    cluster_run((struct job){"abc", train, .last = 3});
    remove_on_disk('a', CKPT_REMOVE_EVERYWHERE);
    expect_text(mirror_steps(), "");
    const char *report;
    expect_ok(disk_drain(&report, 'c'));
    expect_text(report, "");
    expect_text(disk_steps('c'), "");
    cluster_run((struct job){"ba", train, .last = 2});
    expect_text(disk_steps('b'), "1 2");
    expect_text(mirror_steps(), "1 2");
    cluster_run((struct job){"cab", train, .resumes = 2, .last = 3});
    expect_in_mirror("run", 3);
}

Test(remove_run, a_disk_that_has_gone_on_without_the_mirror_is_refused_and_not_emptied)
{
    cluster_run((struct job){"a", train, .last = 2});
    cluster_run((struct job){"b", train, .resumes = 2, .last = 3});
    cluster_run((struct job){"a", train, .resumes = 2, .last = 4, .lacks_mirror = true});
    remove_on_disk('b', CKPT_REMOVE_EVERYWHERE);
    cluster_run((struct job){"a", train, .refusal = CKPT_ECONFLICT, .words = "has removed run"});
    expect_text(disk_steps('a'), "1 2 3 4");
}

Test(remove_run, after_a_local_removal_the_job_resumes_from_the_mirror)
{
    cluster_run((struct job){"ab", train, .last = 2});
    remove_on_disk('a', CKPT_REMOVE_LOCAL_ONLY);
    cluster_run((struct job){"ab", train, .resumes = 2, .last = 3});
    expect_in_mirror("run", 3);
}

static void be_removed_from_another_disk(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    expect_ok(cluster_save(rank, 2, (ckpt_save_options){0}));
    expect_ok(cluster_await_mirror(rank));
    remove_on_disk('a', CKPT_REMOVE_EVERYWHERE);
    int rc = cluster_save(rank, 3, (ckpt_save_options){0});
    expect_error(rc == CKPT_OK ? cluster_await_mirror(rank) : rc, CKPT_ECONFLICT, "removed");
    expect_error(cluster_save(rank, 4, (ckpt_save_options){0}), CKPT_ECONFLICT, "removed");
    cluster_die(rank);
}

Test(remove_run, a_job_on_another_disk_does_not_bring_it_back_to_the_mirror)
{
    cluster_run((struct job){"a", train, .last = 1});
    cluster_run((struct job){"b", be_removed_from_another_disk, .last = 0});
    expect_text(mirror_steps(), "");
}

Test(remove_run, a_dry_drain_reports_what_a_real_one_then_does)
{
    cluster_run((struct job){"ab", train, .last = 2, .lacks_mirror = true,
                             .options.flags = CKPT_RUN_NODE_LOCAL});
    for (const char *letter = "ab"; *letter; letter++) {
        const char *reports[2];
        for (unsigned is_real = 0; is_real < 2; is_real++) {
            ckpt_store *real = cluster_disk(*letter), *disk;
            ckpt_store_options options = {sizeof options,
                                          .flags = is_real ? 0 : CKPT_STORE_DRY_RUN};
            expect_ok(ckpt_store_open(&disk, store_address(real), &options));
            ckpt_store_close(real);
            size_t files = fixture_objects("", "").count;
            ckpt_op *op;
            expect_ok(ckpt_store_drain(&op, disk, scratch_path("archive")));
            expect_ok(finish_report(&reports[is_real], op, "action step"));
            ckpt_store_close(disk);
            cr_assert_eq(fixture_objects("", "").count != files, is_real);
        }
        expect_text(reports[0], reports[1]);
        cr_assert(strstr(reports[0], *letter == 'a' ? "delivered" : "copied"), "%s", reports[0]);
    }
}
