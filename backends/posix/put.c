/* Publishing an object: write a hidden file, sync it, give it its name, sync the name.
 *
 * Everything that can fail cleanly comes before the name is given. After that others may have read
 * the object, so it is never taken back. */
#include "backends/posix/internal.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct draft {
    struct posix_store *store;
    const char *key;
    char path[PATH_MAX];
    const char *name; /* the end of `path` */
    char temporary[NAME_MAX + 1];
    int folder, file;
};

/* From a put, "not found" or "exists" would be taken as an answer about the key. */
static int fail_put(const struct draft *draft, int error)
{
    int rc = fail_errno(error, "cannot write %s", draft->path);
    return rc == CKPT_ENOTFOUND || rc == CKPT_EEXISTS ? CKPT_EIO : rc;
}

/* A remove may prune the folder at any moment until our file is in it. */
static int create_temporary(struct draft *draft)
{
    enum {
        MOST_LOST_RACES = 1000 /* a link to nowhere looks the same, for ever */
    };
    char folder[PATH_MAX];
    draft->name = path_split(folder, draft->path);
    TRY(path_name_temporary(draft->temporary, draft->name));
    for (int lost = 0;; lost++) {
        draft->folder = folder_make(draft->store, folder);
        if (draft->folder >= 0)
            draft->file = openat(draft->folder, draft->temporary,
                                 O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (draft->file >= 0) {
            struct sharing sharing = sharing_of(draft->store->root);
            sharing_apply(&sharing, draft->file);
            return CKPT_OK;
        }
        int error = errno;
        if (draft->folder >= 0)
            close(draft->folder);
        if (error != ENOENT || lost == MOST_LOST_RACES)
            return fail_put(draft, error);
    }
}

/* Closes the file. A network filesystem may report a failed write as late as that. */
static int fill(struct draft *draft, const ckpt_bytes *parts, size_t count, const ckpt_call *call)
{
    int rc = transfer_write(draft->file, draft->path, parts, count, call);
    if (rc == CKPT_OK && fsync(draft->file) != 0)
        rc = fail_put(draft, errno);
    if (close(draft->file) != 0 && rc == CKPT_OK)
        rc = fail_put(draft, errno);
    return rc;
}

/* Over NFS, a link whose reply was lost is sent again, and then fails on its own work. */
static bool was_linked(const struct draft *draft)
{
    struct statx info;
    return statx(draft->folder, draft->temporary, AT_STATX_FORCE_SYNC, STATX_NLINK, &info) == 0 &&
           info.stx_nlink == 2;
}

static int name_if_absent(const struct draft *draft)
{
    int folder = draft->folder;
    if (linkat(folder, draft->temporary, folder, draft->name, 0) == 0)
        return CKPT_OK;
    int error = errno;
    if (was_linked(draft))
        return CKPT_OK;
    if (error == EPERM || error == ENOTSUP || error == ENOSYS) { /* no hard links here */
        if (renameat2(folder, draft->temporary, folder, draft->name, RENAME_NOREPLACE) == 0)
            return CKPT_OK;
        error = errno;
        if (error == EINVAL || error == ENOSYS)
            return fail(CKPT_EUNSUPPORTED,
                        "cannot write %s safely: its filesystem has neither hard links nor "
                        "exclusive renames. " WHAT_TO_DO_INSTEAD,
                        draft->path);
    }
    if (error == EEXIST)
        return fail(CKPT_EEXISTS, "%s exists already", draft->path);
    int rc = fail_put(draft, error);
    return rc == CKPT_ETEMPORARY || rc == CKPT_EIO ? CKPT_EUNKNOWN : rc;
}

static int name_replacing(const struct draft *draft)
{
    if (renameat(draft->folder, draft->temporary, draft->folder, draft->name) == 0)
        return CKPT_OK;
    /* The rename may have been done and its reply lost. Putting again settles it either way. */
    bool vanished = errno == ENOENT;
    int rc = fail_put(draft, errno);
    return vanished ? CKPT_ETEMPORARY : rc;
}

static int publish(struct draft *draft, const ckpt_bytes *parts, size_t count, bool if_absent,
                   const ckpt_call *call)
{
    TRY(fill(draft, parts, count, call));
    TRY(folder_sync_parents(draft->store, draft->folder, draft->key));
    TRY(ckpt_call_check(call));
    return if_absent ? name_if_absent(draft) : name_replacing(draft);
}

static int put_once(struct posix_store *store, const char *key, const ckpt_bytes *parts,
                    size_t count, bool if_absent, const ckpt_call *call)
{
    struct draft draft = {.store = store, .key = key, .file = -1};
    TRY(path_join(draft.path, store->root, key));
    TRY(create_temporary(&draft));
    int rc = publish(&draft, parts, count, if_absent, call);
    if (rc != CKPT_OK || if_absent)
        unlinkat(draft.folder, draft.temporary, 0);
    if (rc == CKPT_OK && sync_descriptor(draft.folder) != 0) {
        fail_errno(errno, "cannot sync the folder of %s", draft.path);
        rc = CKPT_EUNKNOWN;
    }
    close(draft.folder);
    return rc;
}

int posix_put(void *self, const char *key, const ckpt_bytes *parts, size_t count, unsigned flags,
              const ckpt_call *call)
{
    struct posix_store *store = self;
    if (text_starts_with(key, HIDDEN_PREFIX) || strstr(key, "/" HIDDEN_PREFIX))
        return fail(CKPT_EINVAL, "cannot write %s: names that start with %s are reserved", key,
                    HIDDEN_PREFIX);
    TRY(filesystem_check_trusted(store));
    bool essential = flags & CKPT_PUT_ESSENTIAL;
    int rc;
    do
        rc = put_once(store, key, parts, count, flags & CKPT_PUT_IF_ABSENT, call);
    while (rc == CKPT_ENOSPACE && essential && reserve_spend(store));
    if (rc != CKPT_OK)
        folder_prune(store, key);
    else if (!essential)
        reserve_refill(store);
    return rc;
}
