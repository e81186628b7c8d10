/* How the POSIX backend reads addresses, and how it lives among real files. */
#include "tests/backends/objects.h"

#include <fcntl.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

static struct storage *io;

static void open_store(void)
{
    io = objects_open(scratch_path("store"));
}

static void close_store(void)
{
    storage_close(io);
}

TestSuite(posix, .init = open_store, .fini = close_store);

static bool exists(const char *name)
{
    return access(scratch_path(name), F_OK) == 0;
}

static void expect_folder(const char *address, const char *name)
{
    struct storage *other = objects_open(address);
    cr_assert_str_eq(storage_traits(other)->address, scratch_path(name), "%s is %s", address,
                     storage_traits(other)->address);
    storage_close(other);
}

static int try_open(const char *address)
{
    struct storage *other;
    int rc = storage_open(&other, address, 60000);
    storage_close(other);
    return rc;
}

Test(posix, every_spelling_of_a_folder_has_one_address)
{
    cr_assert_eq(chdir(scratch_path("")), 0);
    cr_assert(mkdir("real", 0777) == 0 && mkdir("real/sub", 0777) == 0);
    cr_assert_eq(symlink("real/sub", "link"), 0);
    expect_folder(".", "");
    expect_folder("real//sub/./new/", "real/sub/new");
    expect_folder("link/new", "real/sub/new");
    expect_folder("link/../new", "real/new");
    expect_folder("missing/../link/new", "real/sub/new");
    expect_folder("a%20b", "a%20b");
    expect_folder(scratch_format("file://%s", scratch_path("a%20b+%C3%a9%25")), "a b+\xc3\xa9%");
    expect_folder(scratch_format("FILE://localhost%s", scratch_path("link")), "real/sub");
    cr_assert(!exists("missing") && !exists("real/sub/new"));
}

Test(posix, an_address_that_cannot_be_a_folder_is_explained)
{
    scratch_write(scratch_path("model.bin"), "x", 1);
    cr_assert_eq(symlink("unmounted", scratch_path("link")), 0);
    expect_error(try_open(scratch_path("model.bin")), CKPT_EINVAL, "model.bin is a file");
    expect_error(try_open(scratch_path("model.bin/store")), CKPT_EINVAL, "model.bin is a file");
    expect_error(try_open(scratch_path("link/store")), CKPT_EINVAL, "link to a folder that does");
    expect_error(try_open(scratch_format("%05000d", 0)), CKPT_ELIMIT, "longer than");
    const char *const foreign[] = {"file://", "file://runs/a", "file://localhosts/a"};
    for (size_t i = 0; i < COUNT_OF(foreign); i++)
        expect_error(try_open(foreign[i]), CKPT_EINVAL, "write file:///absolute/path");
    const char *const escapes[] = {"file:///a%", "file:///a%2", "file:///a%zz", "file:///a%00"};
    for (size_t i = 0; i < COUNT_OF(escapes); i++)
        expect_error(try_open(escapes[i]), CKPT_EINVAL, "bad % escape");
}

Test(posix, changing_folder_does_not_move_an_open_store)
{
    cr_assert_eq(chdir(scratch_path("")), 0);
    struct storage *relative = objects_open("store");
    cr_assert(mkdir("elsewhere", 0777) == 0 && chdir("elsewhere") == 0);
    expect_ok(objects_put(relative, "k", "x", 0));
    cr_assert(exists("store/k"));
    storage_close(relative);
}

Test(posix, only_known_local_filesystems_count_as_local)
{
    struct storage *local = objects_open(scratch_path_in("/dev/shm", "not/yet"));
    struct storage *unknown = objects_open("/proc");
    cr_assert_str_eq(storage_traits(local)->local_folder, scratch_path_in("/dev/shm", "not/yet"));
    cr_assert_null(storage_traits(unknown)->local_folder);
    storage_close(local);
    storage_close(unknown);
}

Test(posix, reading_and_removing_create_nothing)
{
    uint64_t size;
    cr_assert_str_eq(objects_keys(io, "", ""), "");
    expect_error(storage_stat(io, "a/b", &size, NULL), CKPT_ENOTFOUND, "store/a/b");
    expect_ok(storage_free_space(io, &size, NULL));
    expect_ok(objects_remove(io, "a/b"));
    cr_assert(!exists("store"));
}

static mode_t permissions(const char *name)
{
    struct stat info;
    cr_assert_eq(stat(scratch_path(name), &info), 0);
    return info.st_mode & 0777;
}

Test(posix, the_umask_decides_who_shares_a_store)
{
    umask(007);
    expect_ok(objects_put(io, "a/k", "x", CKPT_PUT_IF_ABSENT));
    cr_assert_eq(permissions("store"), 0770);
    cr_assert_eq(permissions("store/a"), 0770);
    cr_assert_eq(permissions("store/a/k"), 0660);
    cr_assert_eq(permissions("store/.ckpt-reserve"), 0770);
}

/* Root ignores permissions, so it touches files as an unprivileged user instead. */
static void obey_permissions(bool obey)
{
    if (getuid() == 0)
        setfsuid(obey ? 65534 : 0);
}

Test(posix, a_lack_of_permission_is_never_taken_for_absence)
{
    umask(022);
    objects_make(io, (const char *[]){"open/k", "shut/k", NULL});
    cr_assert(chmod(scratch_path(""), 0711) == 0 && chmod(scratch_path("store/shut"), 0) == 0);
    cr_assert_eq(chmod(scratch_path("store/open"), 0555), 0);
    obey_permissions(true);
    int statuses[] = {objects_put(io, "open/new", "x", 0), objects_remove(io, "open/k"),
                      storage_stat(io, "shut/k", NULL, NULL),
                      storage_list(io, "shut", "", NULL, NULL, NULL)};
    obey_permissions(false);
    chmod(scratch_path("store/open"), 0755);
    chmod(scratch_path("store/shut"), 0755);
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        expect_error(statuses[i], CKPT_EACCESS, "Permission denied");
}

/* Three folders each get a file of this name. Nobody may change the second. */
static void make_stuck_folder(const char *name)
{
    umask(0);
    cr_assert_eq(chmod(scratch_path(""), 0711), 0);
    objects_make(io, (const char *[]){"saves/a/k", "saves/b/k", "saves/c/k", NULL});
    for (const char *folder = "abc"; *folder; folder++)
        scratch_write(scratch_path(scratch_format("store/saves/%c/%s", *folder, name)), "x", 1);
    cr_assert_eq(chmod(scratch_path("store/saves/b"), 0555), 0);
    obey_permissions(true);
}

static void expect_only_stuck_folder_has(const char *name, int status)
{
    obey_permissions(false);
    cr_assert_eq(chmod(scratch_path("store/saves/b"), 0755), 0);
    expect_error(status, CKPT_EACCESS, scratch_format("saves/b/%s", name));
    for (const char *folder = "abc"; *folder; folder++)
        cr_assert_eq(exists(scratch_format("store/saves/%c/%s", *folder, name)), *folder == 'b');
}

Test(posix, a_removal_goes_on_past_what_it_may_not_remove_and_reports_the_first)
{
    make_stuck_folder("pack");
    const char *keys[2500] = {"saves/b/pack", "saves/a/pack", "saves/b/k"};
    for (size_t i = 3; i < COUNT_OF(keys); i++)
        keys[i] = i + 1 < COUNT_OF(keys) ? "saves/absent" : "saves/c/pack";
    expect_only_stuck_folder_has("pack", storage_remove(io, keys, COUNT_OF(keys), NULL));
}

Test(posix, clearing_leftovers_goes_on_past_what_it_may_not_remove)
{
    const char *name = ".ckpt-tmp-0123456789abcdefk";
    make_stuck_folder(name);
    expect_only_stuck_folder_has(name, storage_clear_debris(io, "saves/", 0, NULL));
}

Test(posix, a_store_may_lie_below_a_folder_that_cannot_be_read)
{
    umask(0);
    cr_assert_eq(mkdir(scratch_path("store"), 0777), 0);
    cr_assert_eq(chmod(scratch_path(""), 0311), 0);
    obey_permissions(true);
    int rc = objects_put(io, "a/k", "x", 0);
    obey_permissions(false);
    chmod(scratch_path(""), 0700);
    expect_ok(rc);
}

Test(posix, a_put_that_is_blocked_by_a_file_says_so)
{
    expect_ok(objects_put(io, "a", "x", 0));
    cr_assert_eq(symlink("nowhere", scratch_path("store/b")), 0);
    expect_error(objects_put(io, "a/k", "x", CKPT_PUT_IF_ABSENT), CKPT_EIO, "Not a directory");
    expect_error(objects_put(io, "b/k", "x", CKPT_PUT_IF_ABSENT), CKPT_EIO, "store/b/k");
    expect_error(objects_put(io, "c/.ckpt-x", "x", 0), CKPT_EINVAL, "reserved");
}

Test(posix, removing_drops_emptied_folders_below_the_top_level)
{
    objects_make(io, (const char *[]){"saves/a/b/1", "saves/a/2", NULL});
    expect_ok(objects_remove(io, "saves/a/b/1"));
    cr_assert(!exists("store/saves/a/b") && exists("store/saves/a"));
    expect_ok(objects_remove(io, "saves/a/2"));
    cr_assert(!exists("store/saves/a") && exists("store/saves"));
}

Test(posix, links_are_followed_and_other_things_are_passed_over)
{
    objects_make(io, (const char *[]){"a/k", NULL});
    cr_assert(chdir(scratch_path("store")) == 0 && mkdir("../other disk", 0777) == 0);
    cr_assert(symlink("a/k", "file") == 0 && symlink("../other disk", "packs") == 0);
    cr_assert(symlink("nowhere", "dangling") == 0 && symlink("self", "self") == 0);
    cr_assert(symlink("..", "a/up") == 0 && mkfifo("pipe", 0666) == 0);
    scratch_write("latin-\xe9", "x", 1);
    expect_ok(objects_put(io, "packs/p", "x", 0));
    cr_assert_str_eq(objects_keys(io, "", ""), "a/k|file|packs/p");
    cr_assert_str_eq(objects_text(io, "file"), "a/k");
    expect_error(storage_stat(io, "pipe", NULL, NULL), CKPT_ENOTFOUND, "not a regular file");
}

static const char *leave_leftovers(const char *folder, const char *name, time_t age_s)
{
    const char *leftovers = scratch_format("store/%s/.ckpt-tmp-0123456789abcdef%s", folder, name);
    scratch_write(scratch_path(leftovers), "half", 4);
    struct timespec then = {.tv_sec = time(NULL) - age_s};
    cr_assert_eq(utimensat(AT_FDCWD, scratch_path(leftovers), (struct timespec[]){then, then}, 0),
                 0);
    return leftovers;
}

Test(posix, leftovers_are_hidden_and_cleared_by_age_and_prefix)
{
    objects_make(io, (const char *[]){"saves/a/k", "saves/b/k", NULL});
    const char *old = leave_leftovers("saves/a", "pack-1", 3600);
    const char *young = leave_leftovers("saves/a", "pack-2", 0);
    const char *part = leave_leftovers("saves/a", "part-1", 3600);
    const char *ahead = leave_leftovers("saves/b", "pack-1", -3600);
    expect_ok(objects_remove(io, "saves/b/k"));
    cr_assert_str_eq(objects_keys(io, "", ""), "saves/a/k");

    expect_ok(storage_clear_debris(io, "saves/a/pack", 60000, NULL));
    cr_assert(!exists(old) && exists(young) && exists(part));
    expect_ok(storage_clear_debris(io, "sav", 60000, NULL));
    cr_assert(!exists(part) && exists(young) && exists(ahead));
    expect_ok(storage_clear_debris(io, "", 0, NULL));
    cr_assert(!exists(young) && !exists("store/saves/b"));
    cr_assert(exists("store/saves/a/k") && exists("store/.ckpt-reserve/0"));
}
