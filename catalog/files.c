/* Where a catalog lives, and the lock that lets one writer at a time change or replace it. */
#include "catalog/files.h"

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
        *path = mem_format("%s/catalog.db", local_folder);
        if (!*path || may_write(*path))
            return *path ? CKPT_OK : CKPT_ENOMEM;
        mem_free(*path); /* another user's, in a shared store */
        *path = NULL;
    }
    /* Hosts may share a home folder, and a WAL works on one host only. */
    char folder[PATH_MAX];
    TRY(cache_folder(folder));
    struct utsname host = {0};
    uname(&host);
    XXH64_hash_t seed = XXH3_64bits(host.nodename, strlen(host.nodename));
    unsigned long long name = XXH3_64bits_withSeed(address, strlen(address), seed);
    *path = mem_format("%s%016llx.db", folder, name);
    return *path ? CKPT_OK : CKPT_ENOMEM;
}

int files_name(catalog_files *files, const char *path)
{
    char here[PATH_MAX] = "";
    if (!is_absolute(path) && !getcwd(here, sizeof here))
        return fail_errno(errno, "catalog %s: cannot find the current folder", path);
    files->database = arena_format(&files->memory, "%s%s%s", here, *here ? "/" : "", path);
    if (!files->database)
        return CKPT_ENOMEM;
    files->wal = arena_format(&files->memory, "%s-wal", files->database);
    files->shm = arena_format(&files->memory, "%s-shm", files->database);
    files->lock = arena_format(&files->memory, "%s-lock", files->database);
    return files->wal && files->shm && files->lock ? CKPT_OK : CKPT_ENOMEM;
}

file_stamp files_stamp(const char *path)
{
    struct stat file;
    if (stat(path, &file) != 0)
        return (file_stamp){0};
    return (file_stamp){.inode = file.st_ino,
                        .size = (uint64_t)file.st_size,
                        .modified_ns = file.st_mtim.tv_sec * 1000000000LL + file.st_mtim.tv_nsec};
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

static int open_lock(const catalog_files *files)
{
    return open(files->lock, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
}

static int wait_for_lock(const catalog_files *files, int lock, int64_t deadline_ms)
{
    for (int64_t delay_ms = 1; flock(lock, LOCK_EX | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK)
            return fail_errno(errno, "cannot lock %s", files->lock);
        if (clock_steady_ms() >= deadline_ms)
            return fail(CKPT_ECONFLICT, "catalog %s: another writer has it", files->database);
        TRY(backoff_sleep(&delay_ms, 8, NULL));
    }
    return CKPT_OK;
}

/* The file is opened for each turn. A descriptor kept open would be shared with forked workers,
 * which would then keep the lock of a parent that was killed. */
int files_lock(const catalog_files *files, int *lock, int64_t deadline_ms)
{
    *lock = open_lock(files);
    if (*lock < 0 && errno == ENOENT) {
        make_cache_folder_for(files->lock);
        *lock = open_lock(files);
    }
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

/* What the lock file holds. */
typedef struct note {
    file_stamp database;
    uint64_t has_wal; /* with changes that may not be in the database yet */
} note;

static note observe(const catalog_files *files)
{
    return (note){files_stamp(files->database), files_stamp(files->wal).size > 0};
}

static note recall(int lock)
{
    note left;
    return pread(lock, &left, sizeof left, 0) == sizeof left ? left : (note){0};
}

bool files_are_ours(const catalog_files *files, int lock)
{
    uint64_t inode = files_stamp(files->database).inode;
    return inode && inode == recall(lock).database.inode;
}

bool files_are_as_left(const catalog_files *files, int lock)
{
    note now = observe(files), left = recall(lock);
    /* Another client that is the last to close moves the WAL into the database, though it only
     * read. */
    if (left.has_wal && !now.has_wal)
        return now.database.inode == left.database.inode;
    return memcmp(&left.database, &now.database, sizeof now.database) == 0;
}

void files_note_as_left(const catalog_files *files, int lock)
{
    note now = observe(files), left = recall(lock);
    if (memcmp(&left, &now, sizeof now) == 0)
        return;
    ssize_t written = pwrite(lock, &now, sizeof now, 0);
    (void)written; /* a failure costs a rebuild and no more */
}

int files_remove(const catalog_files *files)
{
    /* The database goes first, so that nobody can open it and start a second WAL for it. */
    const char *paths[] = {files->database, files->wal, files->shm};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (unlink(paths[i]) != 0 && errno != ENOENT)
            return fail_errno(errno, "cannot replace %s", paths[i]);
    return CKPT_OK;
}
