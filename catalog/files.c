/* Where a catalog lives, and the lock that lets one writer at a time change or replace it. */
#include "catalog/files.h"

#include "backends/sharing.h"
#include "base/system.h"
#include "base/text.h"
#include "catalog/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>
#include <xxhash.h>

static bool is_absolute(const char *path)
{
    return path && path[0] == '/';
}

static int cache_folder(char folder[PATH_MAX])
{
    const char *cache = secure_getenv("XDG_CACHE_HOME"), *home = secure_getenv("HOME");
    if (!is_absolute(cache) && !is_absolute(home))
        return fail(CKPT_ENOTFOUND, "no folder for the catalog: set XDG_CACHE_HOME or HOME");
    int size = is_absolute(cache) ? snprintf(folder, PATH_MAX, "%s/chunkpoint/", cache)
                                  : snprintf(folder, PATH_MAX, "%s/.cache/chunkpoint/", home);
    return size < PATH_MAX ? CKPT_OK : fail(CKPT_ELIMIT, "the cache folder's path is too long");
}

/* What does not exist yet will be ours once the first save has made it. */
static bool may_write(const char *path)
{
    return faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0 || errno == ENOENT;
}

int catalog_locate(char **path, const char *local_folder, const char *address)
{
    *path = NULL;
    if (local_folder && may_write(local_folder)) {
        *path = mem_format("%s/" CATALOG_FILE, local_folder);
        if (!*path || may_write(*path) || sharing_of(local_folder).is_shared)
            return *path ? CKPT_OK : CKPT_ENOMEM;
        mem_free(*path); /* another user's own */
        *path = NULL;
    }
    /* Hosts may share a home folder, and locks may not reach from one to another. */
    char folder[PATH_MAX];
    TRY(cache_folder(folder));
    struct utsname host = {0};
    uname(&host);
    XXH64_hash_t seed = XXH3_64bits(host.nodename, strlen(host.nodename));
    unsigned long long name = XXH3_64bits_withSeed(address, strlen(address), seed);
    *path = mem_format("%s%016llx.db", folder, name);
    return *path ? CKPT_OK : CKPT_ENOMEM;
}

int files_name(struct catalog_files *files, const char *path)
{
    char here[PATH_MAX] = "";
    if (!is_absolute(path) && !getcwd(here, sizeof here))
        return fail_errno(errno, "catalog %s: cannot find the current folder", path);
    files->database = arena_format(&files->arena, "%s%s%s", here, *here ? "/" : "", path);
    if (!files->database)
        return CKPT_ENOMEM;
    int folder_size = (int)(strrchr(files->database, '/') - files->database);
    files->folder = arena_format(&files->arena, "%.*s/", folder_size, files->database);
    files->lock = arena_format(&files->arena, "%s-lock", files->database);
    files->draft = arena_format(&files->arena, "%s-draft", files->database);
    return files->folder && files->lock && files->draft ? CKPT_OK : CKPT_ENOMEM;
}

/* Only the cache folder is ours to make: a catalog must never bring a store into being. */
static void make_cache_folder_for(const char *path)
{
    char folder[PATH_MAX];
    if (cache_folder(folder) != CKPT_OK || !text_starts_with(path, folder))
        return;
    for (char *slash = folder; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(folder, 0700);
        *slash = '/';
    }
}

static int open_lock(const struct catalog_files *files)
{
    int flags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, lock = open(files->lock, flags);
    if (lock >= 0)
        return lock;
    int error = errno;
    struct sharing sharing = sharing_of(files->folder);
    /* In a shared store, one that keeps a teammate out is older than the sharing. */
    if (error == EACCES && sharing.is_shared)
        unlink(files->lock);
    if (error == ENOENT)
        make_cache_folder_for(files->lock);
    if (sharing_create(&sharing, files->lock, S_IFREG) != 0 && errno != EEXIST)
        return -1;
    return open(files->lock, flags);
}

static int wait_for_lock(const struct catalog_files *files, int lock, int64_t deadline_ms)
{
    for (int64_t delay_ms = 1; flock(lock, LOCK_EX | LOCK_NB) != 0;) {
        /* Where there are no locks, writers that collide fail each other's checksums. */
        if (errno != EWOULDBLOCK)
            return CKPT_OK;
        if (clock_steady_ms() >= deadline_ms)
            return fail(CKPT_ECONFLICT, "catalog %s: another writer has it", files->database);
        TRY(backoff_sleep(&delay_ms, 8, NULL));
    }
    return CKPT_OK;
}

/* The file is opened for each turn. A descriptor kept open would be shared with forked workers,
 * which would then keep the lock of a parent that was killed. */
int files_lock(const struct catalog_files *files, int *lock, int64_t deadline_ms)
{
    *lock = open_lock(files);
    if (*lock < 0)
        return fail_errno(errno, "cannot open %s", files->lock);
    int rc = wait_for_lock(files, *lock, deadline_ms);
    if (rc != CKPT_OK) {
        close(*lock);
        *lock = -1;
    }
    return rc;
}

void files_unlock(int lock)
{
    flock(lock, LOCK_UN); /* closing is not enough if a child was forked meanwhile */
    close(lock);
}

int files_create_draft(const struct catalog_files *files, int *draft)
{
    unlink(files->draft);
    *draft = open(files->draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (*draft < 0)
        return fail_errno(errno, "cannot create %s", files->draft);
    struct sharing sharing = sharing_of(files->folder);
    sharing_apply(&sharing, *draft);
    return CKPT_OK;
}

void files_remove_journals(const struct catalog_files *files)
{
    static const char *const endings[] = {"-wal", "-shm", "-journal"};
    char path[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (snprintf(path, sizeof path, "%s%s", files->database, endings[i]) < PATH_MAX &&
            access(path, F_OK) == 0)
            unlink(path);
}
