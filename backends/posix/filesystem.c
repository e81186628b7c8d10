/* What kind of filesystem holds a store, and whether a store may be changed there. */
#include "backends/posix/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TRUST_VARIABLE "CHUNKPOINT_TRUST_FUSE"

static int describe(const struct posix_store *store, char *path, struct statfs *info)
{
    memcpy(path, store->root, PATH_MAX);
    while (statfs(path, info) != 0) {
        if (errno != ENOENT || !path[1])
            return fail_errno(errno, "cannot examine the filesystem of %s", path);
        path_split(path, path);
    }
    return CKPT_OK;
}

int filesystem_describe(const struct posix_store *store, struct statfs *info)
{
    char path[PATH_MAX];
    return describe(store, path, info);
}

/* Whatever is not known to belong to one host is treated as shared, which is always safe. */
static bool is_local(const struct statfs *info)
{
    static const uint32_t types[] = {
        0x0000ef53, /* ext2, ext3, ext4 */
        0x58465342, /* XFS */
        0x9123683e, /* Btrfs */
        0x2fc12fc1, /* ZFS */
        0xf2f52010, /* F2FS */
        0xca451a4e, /* bcachefs */
        0x01021994, /* tmpfs */
        0x794c7630, /* overlay */
    };
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if ((uint32_t)info->f_type == types[i])
            return true;
    return false;
}

static bool is_smb(const struct statfs *info)
{
    return (uint32_t)info->f_type == 0xfe534d42 || (uint32_t)info->f_type == 0xff534d42;
}

/* A FUSE client may answer link(2) from its own cache, so that on two hosts both writers of a log
 * record are told that they won. No probe from one host shows that, since its kernel lets one call
 * through at a time. So only these are trusted, in which one party decides for all. */
static bool has_one_winner(const char *type)
{
    static const char *const types[] = {
        /* A disk, or another filesystem to which each link is passed. */
        "fuseblk", "virtiofs", "fuse.fuse-overlayfs", "fuse.bindfs", "fuse.gocryptfs",
        "fuse.mergerfs",
        /* A server that keeps the names. */
        "fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(type, types[i]) == 0)
            return true;
    const char *trust = secure_getenv(TRUST_VARIABLE);
    return trust && strcmp(trust, "1") == 0;
}

int filesystem_examine(struct posix_store *store)
{
    char path[PATH_MAX];
    struct statfs info;
    TRY(describe(store, path, &info));
    store->local = is_local(&info);
    store->on_smb = is_smb(&info);
    if (store->local)
        return CKPT_OK;
    int folder = open(path, O_PATH | O_CLOEXEC);
    if (folder < 0)
        return fail_errno(errno, "cannot examine the filesystem of %s", path);
    if (mount_find_fuse_type(store->untrusted_type, folder) &&
        has_one_winner(store->untrusted_type))
        *store->untrusted_type = '\0';
    close(folder);
    return CKPT_OK;
}

int filesystem_check_trusted(const struct posix_store *store)
{
    if (!*store->untrusted_type)
        return CKPT_OK;
    return fail(CKPT_EACCESS,
                "cannot write to %s safely: on a %s mount, two hosts may both think that they made "
                "a file. " WHAT_TO_DO_INSTEAD ". If this mount has hard links, and either they are "
                "atomic or no other mount writes to the store, set " TRUST_VARIABLE "=1",
                store->root, store->untrusted_type);
}
