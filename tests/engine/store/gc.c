/* Cleanup: what it gives back, and what it must leave alone. */
#include "backends/posix/internal.h"
#include "tests/support/upkeep.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

static ckpt_store *store, *cleaner;
static ckpt_run *run;
static const char *report;

static void open_stores(void)
{
    store = fixture_store("store");
    cleaner = fixture_store("store");
}

static void close_all(void)
{
    faults_release(); /* or a test that failed would wait for its own hung save */
    ckpt_run_close(run);
    ckpt_store_close(store);
    ckpt_store_close(cleaner);
    run = NULL;
    store = cleaner = NULL;
}

TestSuite(cleanup, .init = open_stores, .fini = close_all);

static size_t count_objects(const char *part)
{
    return fixture_objects("store", part).count;
}

/* Starts a save of the tensor of step `bytes_of`, which stops before it writes its root. */
static void hang_save(int64_t step, int64_t bytes_of)
{
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .times = 1, .hang = true});
    ckpt_piece w = step_tensor(bytes_of);
    expect_ok(fixture_submit(NULL, run, step, &w, 1));
    faults_await_hung(1);
}

Test(cleanup, space_comes_back_with_no_manual_step)
{
    run = open_job(store, "run", RULES(LAST(2)));
    ckpt_piece pieces[] = {fixture_tensor("frozen", 100 * KIB, 0), {0}};
    pieces[0].flags = CKPT_PIECE_FROZEN;
    for (int step = 1; step <= 6; step++) {
        pieces[1] = fixture_tensor("w", 100 * KIB, (uint64_t)step);
        expect_ok(ckpt_run_save(run, step, pieces, 2, NULL));
    }
    while (count_objects("/pack-") > 3) /* with the store still open */
        usleep(1000);
    expect_ok(fixture_compare(store, "run", pieces, 2));
    close_all();
    expect_whole_and_clean("store");
}

Test(cleanup, an_open_save_pins_what_was_live_when_it_began)
{
    save_steps(store, "old", 1, 1);
    reopen(&store, "store");
    run = fixture_run(store, "new");
    hang_save(5, 1);
    cr_assert_eq(count_objects("/pack-"), 1, "the save should have reused the chunk");
    expect_ok(ckpt_store_remove(cleaner, "old@1", 0));
    expect_ok(collect(&report, cleaner, 0));
    expect_text(report, "open");
    faults_release();
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    expect_ok(load_step(cleaner, "new@5", 1));
    close_all();
    expect_whole_and_clean("store");
}

static int remove_before_begin(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op == FAULT_PUT && !event->after && strstr(event->key, "log/")) {
        faults_set_hook(NULL, NULL);
        TRY(ckpt_store_remove(cleaner, "run@1", 0));
        TRY(collect(NULL, cleaner, 0));
    }
    return CKPT_OK;
}

Test(cleanup, a_save_reuses_nothing_that_died_just_before_it_began)
{
    save_steps(cleaner, "run", 1, 1);
    reopen(&cleaner, "store");
    run = fixture_run(store, "run");
    must_resume(run, NULL);
    faults_set_hook(remove_before_begin, NULL);
    ckpt_piece w = step_tensor(1);
    expect_ok(ckpt_run_save(run, 2, &w, 1, NULL));
    expect_text(fixture_steps(store, "run"), "2");
    expect_ok(load_step(store, "run@2", 1));
}

Test(cleanup, a_slow_collector_takes_nothing_that_was_saved_meanwhile)
{
    save_steps(store, "run", 1, 1);
    reopen(&store, "store");
    faults_add((struct fault){.ops = FAULT_REMOVE, .key = "/root", .times = 1, .hang = true});
    expect_ok(ckpt_store_remove(cleaner, "run@1", 0));
    faults_await_hung(1);
    save_steps(store, "twin", 1, 1);
    faults_release();
    close_all();
    expect_whole_and_clean("store");
}

Test(cleanup, a_silent_writer_is_given_up_on_and_fails_cleanly)
{
    run = fixture_run(store, "run");
    expect_ok(save_step(run, 1));
    hang_save(2, 2);
    usleep(5000);
    expect_ok(collect(&report, cleaner, 1));
    cr_assert(strncmp(report, "aborted", strlen("aborted")) == 0, "%s", report);
    cr_assert_eq(count_objects("/pack-"), 1);
    faults_release();
    expect_error(ckpt_run_wait(run, CKPT_FOREVER), CKPT_ECONFLICT, "aborted by a cleanup");
    expect_ok(save_step(run, 2));
    close_all();
    expect_whole_and_clean("store");
}

static int commit_before_abort(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op == FAULT_LIST && event->after && strstr(event->key, "alive-")) {
        faults_set_hook(NULL, NULL);
        faults_release();
        return ckpt_run_wait(run, CKPT_FOREVER);
    }
    return CKPT_OK;
}

Test(cleanup, a_save_that_commits_as_it_is_given_up_on_stays)
{
    run = fixture_run(store, "run");
    hang_save(1, 1);
    usleep(5000);
    faults_set_hook(commit_before_abort, NULL);
    expect_ok(collect(&report, cleaner, 1));
    expect_text(report, "");
    expect_ok(load_step(store, "run", 1));
}

static int collect_when_beating(void *arg, const struct fault_event *event)
{
    if (event->op != FAULT_PUT || !event->after || !strstr(event->key, "/part-"))
        return CKPT_OK;
    /* Six beats take half as long again as the lease. */
    while (faults_count(FAULT_PUT, "alive-") < 6)
        usleep(1000);
    return collect(arg, cleaner, 0);
}

Test(cleanup, heartbeats_keep_a_slow_writer_alive_past_its_lease)
{
    fixture_in_memory();
    close_all();
    cleaner = fixture_store("store");
    store = fixture_store_with("store", (ckpt_store_options){.timeout_ms = 2400});
    run = fixture_run(store, "run");
    faults_set_hook(collect_when_beating, &report);
    expect_ok(save_step(run, 1));
    expect_text(report, "open");
    close_all();
    expect_whole_and_clean("store");
}

Test(cleanup, the_half_written_first_file_of_a_dead_writer_goes)
{
    run = fixture_run(store, "run");
    faults_add((struct fault){.ops = FAULT_PUT, .key = "log/", .skip = 1, .status = CKPT_EACCESS});
    expect_error(save_step(run, 1), CKPT_EUNKNOWN, "");
    faults_reset();
    struct fixture_files files = fixture_objects("store", "saves/");
    for (size_t i = 0; i < files.count; i++)
        unlink(files.paths[i]);
    const char *pack = files.paths[0];
    int folder_size = (int)(strrchr(pack, '/') - pack);
    scratch_write(scratch_format("%.*s/" TEMPORARY_PREFIX "%0*dpack-0-0", folder_size, pack,
                                 TEMPORARY_DIGITS, 0),
                  "half", 4);
    usleep(5000);
    expect_ok(collect(&report, cleaner, 1));
    expect_text(report, "aborted");
    expect_whole_and_clean("store");
}

Test(cleanup, objects_that_the_log_never_began_are_reported_and_kept)
{
    save_steps(store, "run", 1, 1);
    const char *stranger = scratch_path(scratch_format("store/saves/%032d", 7));
    cr_assert_eq(mkdir(stranger, 0777), 0);
    scratch_write(scratch_format("%s/pack-0-0", stranger), "theirs", 6);
    scratch_write(scratch_format("%s.bak", file_of(store, "store", "run@1", "root")), "mine", 4);
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    reopen(&store, "store");
    expect_ok(collect(&report, cleaner, 1));
    expect_text(report, "unknown; unknown");
    cr_assert_eq(fixture_objects("store", "saves/").bytes, 10);
}

Test(cleanup, a_failed_sweep_warns_and_the_next_one_finishes_it)
{
    save_steps(store, "run", 1, 3);
    faults_add((struct fault){.ops = FAULT_REMOVE, .key = "/pack-", .status = CKPT_EACCESS});
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    while (!strstr(take_warnings(store), "cleanup left something"))
        usleep(1000);
    reopen(&store, "store");
    faults_reset();
    uint64_t before = fixture_objects("store", "saves/").bytes;
    ckpt_op *op;
    expect_ok(ckpt_store_gc(&op, cleaner, NULL));
    uint64_t freed = fixture_progress(op).freed_bytes;
    cr_assert(freed > 0 && freed == before - fixture_objects("store", "saves/").bytes);
    expect_whole_and_clean("store");
}

Test(cleanup, goes_on_past_a_folder_that_it_may_not_touch)
{
    save_steps(store, "run", 1, 4);
    reopen(&store, "store");
    faults_add((struct fault){.ops = FAULT_REMOVE, .status = CKPT_EIO});
    for (int step = 1; step <= 3; step++)
        expect_ok(ckpt_store_remove(store, scratch_format("run@%d", step), 0));
    reopen(&store, "store");
    faults_reset();
    /* The first in the order of names, which is the order of a cleanup. */
    const char *theirs = id_of(store, "run@1");
    for (int step = 2; step <= 3; step++) {
        const char *id = id_of(store, scratch_format("run@%d", step));
        theirs = strcmp(id, theirs) < 0 ? id : theirs;
    }
    faults_add((struct fault){.ops = FAULT_REMOVE, .key = theirs, .status = CKPT_EACCESS});
    expect_error(collect(&report, cleaner, 0), CKPT_EACCESS, theirs);
    expect_text(report, "failed; deleted; deleted");
    faults_reset();
    expect_ok(collect(&report, cleaner, 0));
    expect_text(report, "deleted");
    expect_whole_and_clean("store");
}

Test(cleanup, nothing_is_deleted_until_the_removal_is_known_to_be_durable)
{
    save_steps(store, "run", 1, 2);
    reopen(&store, "store");
    faults_add((struct fault){.ops = FAULT_SYNC, .key = "log/", .status = CKPT_EACCESS});
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    reopen(&store, "store");
    expect_error(collect(NULL, cleaner, 0), CKPT_EACCESS, "");
    cr_assert_eq(count_objects("/root"), 2);
}

Test(cleanup, a_reader_without_a_lease_whose_checkpoint_goes_is_told_so_and_records_no_damage)
{
    save_steps(store, "run", 1, 2);
    ckpt_checkpoint *opened;
    faults_add((struct fault){.ops = FAULT_PUT, .key = "leases/", .status = CKPT_EACCESS});
    expect_ok(ckpt_checkpoint_open(&opened, store, "run@1"));
    expect_ok(ckpt_store_remove(cleaner, "run@1", 0));
    reopen(&cleaner, "store");
    ckpt_piece w = step_tensor(0);
    expect_error(ckpt_checkpoint_load(opened, &w, 1), CKPT_ENOTFOUND, "removed or replaced while");
    ckpt_checkpoint_close(opened);
    expect_text(query_text(store, "SELECT state FROM checkpoints ORDER BY step"), "removed; live");
}

static void fill_disk(void)
{
    static const char block[4096];
    int fd = open(scratch_path("filler"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    while (write(fd, block, sizeof block) > 0)
        continue;
    cr_assert_eq(errno, ENOSPC);
    close(fd);
}

static void unmount(void)
{
    close_all();
    umount2(scratch_path(""), MNT_DETACH);
}

Test(cleanup_on_a_full_disk, removing_and_pruning_make_room_for_the_next_save, .fini = unmount)
{
    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("tmpfs", scratch_path(""), "tmpfs", 0, "size=8m") != 0)
        cr_skip_test("this user may not mount a tmpfs: %s", strerror(errno));
    ckpt_piece large[5];
    for (int i = 0; i < 5; i++)
        large[i] = fixture_tensor("w", MIB, (uint64_t)i);
    store = fixture_store("store");
    run = fixture_run(store, "run");
    for (int i = 0; i < 4; i++)
        expect_ok(ckpt_run_save(run, i, &large[i], 1, NULL));
    close_all();

    fill_disk();
    store = fixture_store("store");
    expect_ok(ckpt_store_remove(store, "run@0", 0));
    close_all();
    cr_assert_eq(count_objects("/pack-"), 3);

    fill_disk();
    store = fixture_store("store");
    run = fixture_run(store, "run");
    expect_error(ckpt_run_save(run, 4, &large[4], 1, NULL), CKPT_ENOSPACE, "No space left");
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(1))));
    ckpt_table *table;
    expect_ok(ckpt_store_prune(&table, store, NULL, 0));
    ckpt_table_free(table);
    expect_ok(collect(NULL, store, 0));
    expect_ok(ckpt_run_save(run, 4, &large[4], 1, NULL));
    close_all();
    expect_whole_and_clean("store");
}
