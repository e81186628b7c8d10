/* Space set aside so that checkpoints can still be removed when the disk is full.
 *
 * Removing one means writing a log record first. The reserve is several small files, so that
 * giving up one frees an inode as well as blocks, and takes no more than the right to remove a
 * file. They are made in rising order and spent in falling order: the last stands for them all. */
#include "backends/posix/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define RESERVE_FOLDER HIDDEN_PREFIX "reserve"

enum {
    PIECES = 16,
    PIECE_BYTES = 16 * KIB
};

static bool piece_path(char *path, const struct posix_store *store, int piece)
{
    return snprintf(path, PATH_MAX, "%s/" RESERVE_FOLDER "/%d", store->root, piece) < PATH_MAX;
}

static bool make_piece(const struct sharing *sharing, const char *path)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno == EEXIST;
    sharing_apply(sharing, fd); /* late will do, since a piece is only ever removed */
    bool made = posix_fallocate(fd, 0, PIECE_BYTES) == 0;
    if (close(fd) == 0 && made)
        return true;
    unlink(path);
    return false;
}

/* Leaves as much again to the objects. A filesystem that reports no size has room. */
static bool has_room(const struct posix_store *store)
{
    struct statvfs space;
    return statvfs(store->root, &space) == 0 &&
           (space.f_blocks == 0 || space.f_bavail * space.f_frsize >= 2ULL * PIECES * PIECE_BYTES);
}

void reserve_refill(const struct posix_store *store)
{
    char path[PATH_MAX];
    if (!piece_path(path, store, PIECES - 1) || access(path, F_OK) == 0 || !has_room(store))
        return;
    path_split(path, path);
    int folder = folder_make(store, path);
    if (folder < 0)
        return;
    close(folder);
    struct sharing sharing = sharing_of(store->root);
    for (int piece = 0; piece < PIECES; piece++)
        if (!piece_path(path, store, piece) || !make_piece(&sharing, path))
            return;
}

bool reserve_spend(const struct posix_store *store)
{
    char path[PATH_MAX];
    for (int piece = PIECES - 1; piece >= 0; piece--)
        if (piece_path(path, store, piece) && unlink(path) == 0)
            return true;
    return false;
}
