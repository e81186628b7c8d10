/* Closing any descriptor of a file drops every lock that the process holds on it the POSIX way, as
 * SQLite's are, and a client may take one at any moment. So a descriptor that we are done with is
 * parked, to be used again, for as long as its file keeps the name and its catalog is open. */
#include "catalog/descriptor.h"

#include "base/memory.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* The bytes that SQLite's file format sets aside for locks, and the next one, which is ours. */
enum {
    PENDING_BYTE = 0x40000000,
    SQLITE_LOCK_BYTES = 512,
    COMMIT_BYTE = PENDING_BYTE + SQLITE_LOCK_BYTES
};

struct parked_descriptor {
    int fd;
    char *path;
    pid_t owner; /* a forked child would share the locks of one that it inherited */
};

static pthread_mutex_t parking = PTHREAD_MUTEX_INITIALIZER;
static VEC(struct parked_descriptor) lot;

bool descriptor_is_at(int fd, const char *path, struct stat *named)
{
    struct stat opened;
    return lstat(path, named) == 0 && fstat(fd, &opened) == 0 && named->st_dev == opened.st_dev &&
           named->st_ino == opened.st_ino;
}

/* A file that has lost the name is never written again, so its locks guard nothing. */
static bool keeps_the_name(const struct parked_descriptor *descriptor)
{
    struct stat named;
    return descriptor_is_at(descriptor->fd, descriptor->path, &named);
}

static bool is_in_use(const struct parked_descriptor *descriptor)
{
    struct flock range = {.l_type = F_WRLCK, .l_start = PENDING_BYTE, .l_len = SQLITE_LOCK_BYTES};
    return keeps_the_name(descriptor) && fcntl(descriptor->fd, F_OFD_GETLK, &range) == 0 &&
           range.l_type != F_UNLCK;
}

static int unpark(size_t index)
{
    int fd = lot.items[index].fd;
    mem_free(lot.items[index].path);
    lot.items[index] = lot.items[--lot.count];
    return fd;
}

int descriptor_open(const char *path)
{
    int fd = -1;
    struct stat named;
    pthread_mutex_lock(&parking);
    for (size_t i = 0; i < lot.count && fd < 0; i++)
        if (lot.items[i].owner == getpid() && descriptor_is_at(lot.items[i].fd, path, &named))
            fd = unpark(i);
    pthread_mutex_unlock(&parking);
    return fd >= 0 ? fd : open(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

static void close_parked_unless(bool (*must_stay)(const struct parked_descriptor *descriptor))
{
    pthread_mutex_lock(&parking);
    for (size_t i = lot.count; i-- > 0;)
        if (!must_stay(&lot.items[i]))
            close(unpark(i));
    if (lot.count == 0)
        VEC_FREE(&lot);
    pthread_mutex_unlock(&parking);
}

void descriptor_park(int fd, const char *path)
{
    descriptor_unlock(fd);
    struct parked_descriptor descriptor = {fd, mem_strdup(path), getpid()};
    pthread_mutex_lock(&parking);
    if (!descriptor.path || VEC_PUSH(&lot, descriptor) != CKPT_OK) {
        mem_free(descriptor.path);
        close(fd);
    }
    pthread_mutex_unlock(&parking);
    close_parked_unless(keeps_the_name);
}

void descriptor_close_parked(void)
{
    close_parked_unless(is_in_use);
}

/* Returns 0, EAGAIN at the deadline, or the errno value of a filesystem that has no locks. */
static int lock_range(int fd, short type, off_t start, off_t size, int64_t deadline_ms)
{
    struct flock range = {.l_type = type, .l_start = start, .l_len = size};
    for (int64_t delay_ms = 1; fcntl(fd, F_OFD_SETLK, &range) != 0;) {
        if (errno != EAGAIN && errno != EACCES)
            return errno;
        if (clock_steady_ms() >= deadline_ms || backoff_sleep(&delay_ms, 4, NULL) != CKPT_OK)
            return EAGAIN;
    }
    return 0;
}

/* Where there are no locks, no file is changed in place. */
bool descriptor_lock_to_read(int fd, int64_t deadline_ms)
{
    return lock_range(fd, F_RDLCK, COMMIT_BYTE, 1, deadline_ms) != EAGAIN;
}

/* The pending byte keeps new clients out while those that are reading finish. */
bool descriptor_lock_to_write(int fd, int64_t deadline_ms)
{
    if (lock_range(fd, F_WRLCK, PENDING_BYTE, 1, deadline_ms) == 0 &&
        lock_range(fd, F_WRLCK, PENDING_BYTE, SQLITE_LOCK_BYTES + 1, deadline_ms) == 0)
        return true;
    descriptor_unlock(fd);
    return false;
}

void descriptor_unlock(int fd)
{
    lock_range(fd, F_UNLCK, 0, 0, 0);
}
