/* What an export does with the hidden folders of other exports, dead and alive. */
#include "engine/files/files.h"
#include "tests/support/scratch.h"

#include <chunkpoint/bindings.h>
#include <chunkpoint/chunkpoint.h>
#include <glob.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <utime.h>

static const struct destination_file lone = {.path = "", .size = 2},
                                     nested = {.path = "a/b", .size = 2};

static int start(struct file_destination **out, const char *name,
                 const struct destination_file *file)
{
    TRY(destination_open(out, scratch_path(name),
                         &(struct destination_options){.files = file, .count = 1}));
    return destination_write(*out, file, 0, "ok", 2);
}

static void finish(struct file_destination *destination)
{
    expect_ok(destination_commit(destination));
    destination_close(destination);
}

static void export_whole(const char *name, const struct destination_file *file)
{
    struct file_destination *destination;
    expect_ok(start(&destination, name, file));
    finish(destination);
}

static void export_killed(const char *name, const struct destination_file *file)
{
    scratch_path("");
    pid_t child = fork();
    if (child == 0) {
        struct file_destination *destination;
        start(&destination, name, file);
        raise(SIGKILL);
    }
    cr_assert_eq(waitpid(child, NULL, 0), child);
}

static size_t count(const char *pattern)
{
    glob_t found;
    size_t matches = glob(scratch_path(pattern), 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return matches;
}

static void make_folder(const char *name)
{
    cr_assert_eq(mkdir(scratch_path(name), 0777), 0);
}

Test(drafts, the_next_export_clears_a_killed_one)
{
    export_killed("folder", &nested);
    cr_assert_eq(count(".chunkpoint-export-*/new/folder/a/b"), 1);
    export_killed("file", &lone);
    cr_assert_eq(count(".chunkpoint-export-*"), 1);
    export_whole("other", &lone);
    cr_assert_eq(count(".chunkpoint-export-*"), 0);
}

Test(drafts, one_is_found_above_a_folder_that_was_made_since)
{
    export_killed("new/folder", &nested);
    make_folder("new");
    make_folder("new/folder");
    export_whole("new/folder", &nested);
    cr_assert_eq(count(".chunkpoint-export-*"), 0);
}

Test(drafts, a_running_export_is_left_alone)
{
    struct file_destination *running;
    expect_ok(start(&running, "first", &nested));
    export_whole("second", &nested);
    export_killed("third", &nested);
    finish(running);
    cr_assert_eq(count("first/a/b") + count("second/a/b"), 2);
}

static void backdate(const char *name)
{
    cr_assert_eq(utime(scratch_path(name), &(struct utimbuf){1, 1}), 0);
}

#define HIDDEN ".chunkpoint-export-0123456789abcdef"

Test(drafts, one_without_a_lock_goes_once_it_is_old_and_nothing_else_does)
{
    make_folder("mine");
    make_folder(".chunkpoint-export-notes");
    make_folder(HIDDEN);
    scratch_write(scratch_path("mine/file"), "x", 1);
    scratch_write(scratch_path(HIDDEN "/file"), "x", 1);
    cr_assert_eq(symlink("../mine", scratch_path(HIDDEN "/link")), 0);
    cr_assert_eq(symlink("mine", scratch_path(".chunkpoint-export-fedcba9876543210")), 0);
    export_whole("first", &lone);
    cr_assert_eq(count(HIDDEN "/*"), 2);

    backdate("mine");
    backdate(".chunkpoint-export-notes");
    backdate(HIDDEN);
    export_whole("second", &lone);
    cr_assert_eq(count(HIDDEN), 0);
    cr_assert_eq(count(".chunkpoint-export-*"), 2);
    cr_assert_eq(count("mine/*"), 1);
}

Test(drafts, old_files_are_kept_if_the_kill_came_before_they_were_replaced)
{
    for (size_t midway = 0; midway < 2; midway++) {
        make_folder(HIDDEN);
        make_folder(HIDDEN "/old");
        scratch_write(scratch_path(HIDDEN "/lock"), "", 0);
        scratch_write(scratch_path(HIDDEN "/old/0"), "x", 1);
        if (midway) {
            make_folder(HIDDEN "/new");
            scratch_write(scratch_path(HIDDEN "/new/file"), "x", 1);
        }
        backdate(HIDDEN);
        export_whole(midway ? "first" : "second", &lone);
        cr_assert_eq(count(".chunkpoint-*"), midway);
        cr_assert_eq(count(".chunkpoint-replaced-*/old/0"), midway);
        cr_assert_eq(count(".chunkpoint-*/new/*"), 0);
    }
}

Test(drafts, a_callers_folder_replaces_another_only_by_a_commit)
{
    make_folder("out");
    scratch_write(scratch_path("out/old"), "x", 1);
    for (size_t commits = 0; commits < 2; commits++) {
        ckpt_draft *draft;
        expect_ok(ckpt_draft_open(&draft, scratch_path("out/")));
        cr_assert_eq(mkdir(ckpt_draft_path(draft), 0777), 0);
        scratch_write(scratch_format("%s/new", ckpt_draft_path(draft)), "x", 1);
        if (commits)
            expect_ok(ckpt_draft_commit(draft));
        ckpt_draft_close(draft);
        cr_assert_eq(count("out/new"), commits);
        cr_assert_eq(count("out/old"), !commits);
        cr_assert_eq(count(".chunkpoint-*"), 0);
    }
}
