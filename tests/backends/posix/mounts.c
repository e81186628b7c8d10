/* The POSIX backend on small real filesystems, mounted where only the test can see them. */
#include "tests/backends/objects.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

static struct storage *io;

static void unmount(void)
{
    storage_close(io);
    umount2(scratch_path(""), MNT_DETACH);
}

TestSuite(posix_mounts, .fini = unmount);

static void open_on(const char *type, const char *options)
{
    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount(type, scratch_path(""), type, 0, options) != 0)
        cr_skip_test("this user may not mount a %s: %s", type, strerror(errno));
    io = objects_open(scratch_path("store"));
}

/* As another program would: to the last block, or to the last inode. */
static void fill_disk(void)
{
    static int files;
    static const char block[4096];
    for (bool full = false; !full;) {
        const char *path = scratch_path(scratch_format("filler-%d", files++));
        int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
        full = fd < 0 || write(fd, block, sizeof block) < 0;
        if (fd >= 0)
            close(fd);
    }
}

/* How many records fit, with a new folder for every ten. */
static int append_until_full(const char *log)
{
    for (int count = 0;; count++) {
        const char *key = scratch_format("%s/%d/%d", log, count / 10, count);
        int rc = objects_put(io, key, key, CKPT_PUT_IF_ABSENT | CKPT_PUT_ESSENTIAL);
        if (rc != CKPT_OK) {
            expect_error(rc, CKPT_ENOSPACE, "No space left");
            return count;
        }
        cr_assert_str_eq(objects_text(io, key), key);
    }
}

Test(posix_mounts, essential_records_fit_on_a_full_disk_and_the_reserve_comes_back)
{
    open_on("tmpfs", "size=2m");
    struct pages pack = objects_noise(MIB);
    expect_ok(storage_put(io, "packs/p", &(ckpt_bytes){pack.data, pack.size}, 1, 0, NULL));
    fill_disk();
    uint64_t space;
    expect_ok(storage_free_space(io, &space, NULL));
    cr_assert_eq(space, 0);
    expect_error(objects_put(io, "ordinary", "x", 0), CKPT_ENOSPACE, "store/ordinary");
    int records = 256 * KIB / getpagesize();
    cr_assert_eq(append_until_full("log"), records);

    expect_ok(objects_remove(io, "packs/p"));
    expect_ok(objects_put(io, "ordinary", "x", 0));
    fill_disk();
    cr_assert_eq(append_until_full("later"), records);
    pages_free(&pack);
}

Test(posix_mounts, essential_records_fit_when_inodes_have_run_out)
{
    open_on("tmpfs", "size=8m,nr_inodes=64");
    expect_ok(objects_put(io, "packs/p", "x", 0));
    fill_disk();
    expect_error(objects_put(io, "ordinary", "x", 0), CKPT_ENOSPACE, "No space left");
    cr_assert_geq(append_until_full("log"), 10);
}

Test(posix_mounts, a_pack_that_does_not_fit_gives_its_space_back)
{
    open_on("tmpfs", "size=1m");
    struct pages pack = objects_noise(2 * MIB);
    expect_error(storage_put(io, "packs/a/p", &(ckpt_bytes){pack.data, pack.size}, 1, 0, NULL),
                 CKPT_ENOSPACE, "packs/a/p: No space left");
    uint64_t space;
    expect_ok(storage_free_space(io, &space, NULL));
    cr_assert_eq(space, MIB);
    pages_free(&pack);
}

Test(posix_mounts, a_read_only_disk_can_be_read_and_refuses_writes)
{
    open_on("tmpfs", "size=1m");
    expect_ok(objects_put(io, "k", "text", 0));
    cr_assert_eq(mount("none", scratch_path(""), "none", MS_REMOUNT | MS_RDONLY, NULL), 0);
    cr_assert_str_eq(objects_text(io, "k"), "text");
    expect_ok(storage_sync(io, "k", NULL));
    expect_error(objects_put(io, "a/k", "x", 0), CKPT_EACCESS, "Read-only file system");
}

Test(posix_mounts, a_filesystem_with_no_direct_io_and_no_size_works)
{
    open_on("ramfs", NULL);
    struct pages pack = objects_noise(MIB + 1), back = objects_noise(2 * MIB);
    size_t got;
    expect_ok(storage_put(io, "pack", &(ckpt_bytes){pack.data, pack.size}, 1, 0, NULL));
    expect_ok(storage_get(io, "pack", 0, back.data, back.size, &got, NULL));
    cr_assert(got == pack.size && memcmp(pack.data, back.data, got) == 0);
    uint64_t space;
    expect_ok(storage_free_space(io, &space, NULL));
    cr_assert_eq(space, UINT64_MAX);
    pages_free(&pack);
    pages_free(&back);
}
