/* What the POSIX backend asks of the kernel, and what it does when the kernel refuses.
 *
 * The test program's own fsync, linkat, pwrite and pread stand in front of the C library's. They
 * pass straight through unless a test here is watching. */
#include "tests/backends/objects.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct storage *io;

static struct {
    bool watching;
    /* The syncs and links within the scratch folder, each followed by a space. */
    struct buffer steps;
    const char *failing_sync;
    int sync_error, link_error;
    bool link_anyway, refuse_direct;
    size_t direct_bytes;
    cancel_flag *cancel_on_write;
} kernel;

static int refuse(int error)
{
    errno = error;
    return -1;
}

/* A path within the scratch folder, "file" for a temporary file, or NULL. */
static const char *step_name(int fd)
{
    char path[PATH_MAX] = "";
    const char *top = scratch_path("");
    if (readlink(scratch_format("/proc/self/fd/%d", fd), path, sizeof path - 1) < 0 ||
        strncmp(path, top, strlen(top)) != 0)
        return NULL;
    return strstr(path, ".ckpt-tmp-") ? "file" : scratch_format(".%s", path + strlen(top));
}

int fsync(int fd)
{
    const char *name = kernel.watching ? step_name(fd) : NULL;
    if (name) {
        buffer_printf(&kernel.steps, "%s ", name);
        if (kernel.failing_sync && strcmp(name, kernel.failing_sync) == 0) {
            kernel.failing_sync = NULL;
            return refuse(kernel.sync_error);
        }
    }
    return (int)syscall(SYS_fsync, fd);
}

int linkat(int fromfd, const char *from, int tofd, const char *to, int flags)
{
    if (kernel.watching)
        buffer_printf(&kernel.steps, "link ");
    if (kernel.link_error && !kernel.link_anyway)
        return refuse(kernel.link_error);
    int rc = (int)syscall(SYS_linkat, fromfd, from, tofd, to, flags);
    return kernel.link_error ? refuse(kernel.link_error) : rc;
}

static ssize_t pass_on(long number, int fd, uintptr_t bytes, size_t size, off_t offset)
{
    bool direct = kernel.watching && (fcntl(fd, F_GETFL) & O_DIRECT);
    if (direct && kernel.refuse_direct)
        return refuse(EINVAL);
    ssize_t moved = syscall(number, fd, bytes, size, offset);
    if (direct && moved > 0)
        kernel.direct_bytes += (size_t)moved;
    return moved;
}

ssize_t pwrite(int fd, const void *buf, size_t nbytes, off_t offset)
{
    if (kernel.cancel_on_write)
        atomic_store(kernel.cancel_on_write, true);
    return pass_on(SYS_pwrite64, fd, (uintptr_t)buf, nbytes, offset);
}

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset)
{
    return pass_on(SYS_pread64, fd, (uintptr_t)buf, nbytes, offset);
}

static void start_watching(void)
{
    io = objects_open(scratch_path("new/store"));
    kernel.watching = true;
}

static void stop_watching(void)
{
    kernel.watching = false;
    buffer_free(&kernel.steps);
    storage_close(io);
}

TestSuite(posix_syscalls, .init = start_watching, .fini = stop_watching);

static void expect_steps(const char *steps)
{
    cr_assert_str_eq(buffer_text(&kernel.steps), steps, "got: %s", buffer_text(&kernel.steps));
    buffer_free(&kernel.steps);
}

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    if (!folder)
        return -1;
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count - 2;
}

static int put_record(const char *key)
{
    return objects_put(io, key, "record", CKPT_PUT_IF_ABSENT);
}

Test(posix_syscalls, manifest_reader_and_folders_are_synced_before_the_name_and_only_once)
{
    expect_ok(put_record("log/0/1"));
    expect_steps("file ./new/store/log ./new/store ./new . link ./new/store/log/0 ");
    expect_ok(put_record("log/0/2"));
    expect_steps("file link ./new/store/log/0 ");
    expect_ok(put_record("log/1/1"));
    expect_steps("file ./new/store/log link ./new/store/log/1 ");
    expect_ok(objects_put(io, "log/1/1", "replaced", 0));
    expect_steps("file ./new/store/log/1 ");
}

Test(posix_syscalls, folders_that_another_writer_made_are_synced_too)
{
    cr_assert(mkdir(scratch_path("new"), 0777) == 0 && mkdir(scratch_path("new/store"), 0777) == 0);
    cr_assert_eq(mkdir(scratch_path("new/store/log"), 0777), 0);
    scratch_write(scratch_path("new/store/log/1"), "x", 1);
    expect_ok(storage_sync(io, "log/1", NULL));
    expect_steps("./new/store/log/1 ./new/store/log ./new/store ./new . ");
}

Test(posix_syscalls, a_folder_that_was_removed_and_made_again_is_synced_again)
{
    expect_ok(put_record("saves/a/1"));
    scratch_remove(scratch_path("new/store/saves/a"));
    cr_assert_eq(mkdir(scratch_path("new/store/saves/a"), 0777), 0);
    buffer_free(&kernel.steps);
    expect_ok(put_record("saves/a/2"));
    expect_steps("file ./new/store/saves link ./new/store/saves/a ");
}

Test(posix_syscalls, descriptors_stay_few_and_are_all_closed)
{
    int before = count_entries("/proc/self/fd");
    for (int i = 0; i < 40; i++)
        expect_ok(put_record(scratch_format("saves/%d/k", i)));
    cr_assert_not_null(strstr(objects_keys(io, "", ""), "saves/39/k"));
    cr_assert_leq(count_entries("/proc/self/fd"), before + 12);
    storage_close(io);
    io = NULL;
    cr_assert_eq(count_entries("/proc/self/fd"), before);
}

Test(posix_syscalls, a_failed_sync_is_answered_by_writing_again)
{
    expect_ok(put_record("log/1"));
    buffer_free(&kernel.steps);
    kernel.failing_sync = "file";
    kernel.sync_error = EIO;
    expect_ok(put_record("log/2"));
    expect_steps("file file link ./new/store/log ");
    cr_assert_eq(count_entries(scratch_path("new/store/log")), 2);
}

Test(posix_syscalls, a_failed_put_leaves_nothing)
{
    const char *const steps[] = {"file", "./new/store/saves", "."};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        kernel.failing_sync = steps[i];
        kernel.sync_error = EDQUOT;
        expect_error(put_record("saves/a/k"), CKPT_ENOSPACE, "quota");
        cr_assert_eq(count_entries(scratch_path("new/store/saves")), 0);
    }
}

Test(posix_syscalls, a_name_that_could_not_be_synced_is_neither_promised_nor_taken_back)
{
    kernel.failing_sync = "./new/store/log";
    kernel.sync_error = ENOSPC;
    expect_error(put_record("log/1"), CKPT_EEXISTS, "exists");
    cr_assert_str_eq(objects_text(io, "log/1"), "record");
}

Test(posix_syscalls, a_link_that_was_made_counts_whatever_it_reported)
{
    kernel.link_error = EEXIST;
    kernel.link_anyway = true;
    expect_ok(put_record("log/1"));
    expect_error(put_record("log/1"), CKPT_EEXISTS, "exists");
    cr_assert_eq(count_entries(scratch_path("new/store/log")), 1);
}

Test(posix_syscalls, a_filesystem_without_hard_links_still_has_one_winner)
{
    kernel.link_error = EPERM;
    expect_ok(put_record("log/1"));
    expect_error(objects_put(io, "log/1", "late", CKPT_PUT_IF_ABSENT), CKPT_EEXISTS, "exists");
    cr_assert_str_eq(objects_text(io, "log/1"), "record");
    cr_assert_eq(count_entries(scratch_path("new/store/log")), 1);
}

static void write_and_read_a_pack(size_t size)
{
    struct pages pack = objects_noise(size), back = objects_noise(2 * size);
    size_t got;
    expect_ok(storage_put(io, "pack", &(ckpt_bytes){pack.data, size}, 1, 0, NULL));
    expect_ok(storage_get(io, "pack", 0, back.data, round_up(size, MIB), &got, NULL));
    cr_assert(got == size && memcmp(pack.data, back.data, size) == 0);
    pages_free(&pack);
    pages_free(&back);
}

Test(posix_syscalls, large_aligned_transfers_bypass_the_page_cache)
{
    int probe = open(scratch_path("probe"), O_WRONLY | O_CREAT | O_DIRECT | O_CLOEXEC, 0666);
    if (probe < 0)
        cr_skip_test("the filesystem of the temporary folder has no direct I/O");
    close(probe);
    expect_ok(put_record("small"));
    cr_assert_eq(kernel.direct_bytes, 0);
    write_and_read_a_pack(MIB + 100);
    /* On tmpfs everything counts as cached, so only the write is direct. */
    cr_assert(kernel.direct_bytes == 2 * MIB + 100 || kernel.direct_bytes == MIB);
}

Test(posix_syscalls, refused_direct_transfers_go_through_the_page_cache)
{
    kernel.refuse_direct = true;
    write_and_read_a_pack(MIB + 100);
    cr_assert_eq(kernel.direct_bytes, 0);
}

Test(posix_syscalls, a_put_canceled_midway_stops_and_leaves_nothing)
{
    struct pages pack = {0};
    expect_ok(pages_reserve(&pack, 64 * MIB));
    cancel_flag cancel = false;
    kernel.cancel_on_write = &cancel;
    expect_error(storage_put(io, "packs/p", &(ckpt_bytes){pack.data, pack.size}, 1, 0, &cancel),
                 CKPT_ECANCELED, "canceled");
    kernel.cancel_on_write = NULL;
    cr_assert_lt(kernel.direct_bytes, pack.size);
    expect_steps("");
    cr_assert_eq(count_entries(scratch_path("new/store/packs")), 0);
    pages_free(&pack);
}
