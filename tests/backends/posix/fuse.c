/* The POSIX backend on real FUSE mounts, which only the test can see. Their server has one file,
 * which appears when the test says so, and it lets the kernel remember an absence for an hour. */
#include "tests/backends/objects.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    FILE_NODE = FUSE_ROOT_ID + 1,
    FILE_BYTES = 7,
    HOUR = 3600
};

static struct {
    atomic_bool has_file;
    atomic_int changes; /* that were asked of it; it makes none */
} * server;

static pid_t server_id;
static struct storage *io;

static struct fuse_attr attributes_of(uint64_t node)
{
    return (struct fuse_attr){.ino = node,
                              .size = FILE_BYTES,
                              .nlink = 1,
                              .mode = 0777 | (node == FILE_NODE ? S_IFREG : S_IFDIR)};
}

static void reply(int device, const struct fuse_in_header *request, int error, void *body,
                  size_t size)
{
    struct fuse_out_header header = {(uint32_t)(sizeof header + size), -error, request->unique};
    if (writev(device, (struct iovec[]){{&header, sizeof header}, {body, size}}, 2) < 0)
        _exit(1);
}

#define REPLY(type, ...) reply(device, request, 0, &(struct type){__VA_ARGS__}, sizeof(struct type))

static void answer(int device, const struct fuse_in_header *request)
{
    switch (request->opcode) {
    case FUSE_INIT:
        REPLY(fuse_init_out, .major = FUSE_KERNEL_VERSION, .minor = FUSE_KERNEL_MINOR_VERSION);
        break;
    case FUSE_STATFS:
        REPLY(fuse_statfs_out, .st.namelen = 255);
        break;
    case FUSE_GETATTR:
        REPLY(fuse_attr_out, .attr = attributes_of(request->nodeid));
        break;
    case FUSE_LOOKUP: {
        bool found = server->has_file && strcmp((const char *)(request + 1), "record") == 0;
        REPLY(fuse_entry_out, .nodeid = found ? FILE_NODE : 0, .entry_valid = HOUR,
              .attr = attributes_of(FILE_NODE));
        break;
    }
    case FUSE_OPEN:
    case FUSE_OPENDIR:
        REPLY(fuse_open_out, .fh = 0);
        break;
    case FUSE_CREATE:
    case FUSE_LINK:
    case FUSE_MKDIR:
    case FUSE_UNLINK:
        server->changes++;
        reply(device, request, ENOSPC, NULL, 0);
        break;
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
        break;
    default:
        reply(device, request, ENOSYS, NULL, 0);
    }
}

static void serve(int device)
{
    static uint64_t request[FUSE_MIN_READ_BUFFER];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (read(device, request, sizeof request) > 0)
        answer(device, (const struct fuse_in_header *)request);
    _exit(0);
}

static const char *folder(void)
{
    return scratch_path("a - mount");
}

static void open_on(const char *type, unsigned long flags)
{
    server = mmap(NULL, sizeof *server, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert(server != MAP_FAILED && mkdir(folder(), 0777) == 0);
    int device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    const char *options = scratch_format("fd=%d,rootmode=40000,user_id=0,group_id=0", device);
    if (device < 0 || unshare(CLONE_NEWNS) != 0 ||
        mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("test", folder(), type, flags, options) != 0)
        cr_skip_test("this user may not make a FUSE mount: %s", strerror(errno));
    if ((server_id = fork()) == 0)
        serve(device);
    close(device);
    io = objects_open(folder());
}

static void distrust(void)
{
    unsetenv("CHUNKPOINT_TRUST_FUSE");
}

static void unmount(void)
{
    storage_close(io);
    umount2(folder(), MNT_DETACH);
    if (server_id > 0 && kill(server_id, SIGKILL) == 0)
        waitpid(server_id, NULL, 0);
}

TestSuite(posix_fuse, .init = distrust, .fini = unmount);

static void expect_a_new_file_to_show(void)
{
    const char *path = scratch_format("%s/record", folder());
    uint64_t size = 0;
    expect_error(storage_stat(io, "record", &size, NULL), CKPT_ENOTFOUND, "record");
    cr_assert_neq(access(path, F_OK), 0);
    server->has_file = true;
    cr_assert_neq(access(path, F_OK), 0, "the kernel did not remember the absence");
    expect_ok(storage_stat(io, "record", &size, NULL));
    cr_assert(size == FILE_BYTES && server->changes == 0);
}

Test(posix_fuse, a_remembered_absence_hides_no_object)
{
    open_on("fuse.juicefs", 0);
    expect_a_new_file_to_show();
}

Test(posix_fuse, a_remembered_absence_hides_no_object_on_a_read_only_mount)
{
    open_on("fuse.s3fs", MS_RDONLY);
    expect_a_new_file_to_show();
}

Test(posix_fuse, a_mount_that_may_have_two_winners_is_read_and_never_changed)
{
    open_on("fuse.seaweedfs", 0);
    server->has_file = true;
    expect_ok(storage_stat(io, "record", NULL, NULL));
    expect_error(objects_put(io, "log/1", "x", CKPT_PUT_IF_ABSENT), CKPT_EACCESS, "s3:// address");
    expect_error(objects_put(io, "record", "x", 0), CKPT_EACCESS, "fuse.seaweedfs");
    expect_error(objects_remove(io, "record"), CKPT_EACCESS, "CHUNKPOINT_TRUST_FUSE=1");
    expect_error(storage_clear_debris(io, "", 0, NULL), CKPT_EACCESS, "safely");
    cr_assert_eq(server->changes, 0);
}

Test(posix_fuse, a_store_that_is_yet_to_be_made_is_refused_on_a_mount_of_no_known_kind)
{
    open_on("fuse", 0);
    struct storage *below = objects_open(scratch_format("%s/new/store", folder()));
    expect_error(objects_put(below, "k", "x", 0), CKPT_EACCESS, "on a fuse mount");
    storage_close(below);
    cr_assert_eq(server->changes, 0);
}

Test(posix_fuse, writes_reach_a_mount_of_a_kind_that_has_one_winner)
{
    open_on("fuse.fuse-overlayfs", 0);
    expect_error(objects_put(io, "k", "x", 0), CKPT_ENOSPACE, "No space left");
}

Test(posix_fuse, writes_reach_a_mount_that_the_user_trusts)
{
    setenv("CHUNKPOINT_TRUST_FUSE", "1", 1);
    open_on("fuse.seaweedfs", 0);
    expect_error(objects_put(io, "k", "x", 0), CKPT_ENOSPACE, "No space left");
}
