/* SQLite is shown a database that is all its own: there is nothing to lock, sync or map, and no
 * journal or WAL is ever found. Temporary files, which have no names, are left to its usual VFS. */
#include "catalog/vfs.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

struct database {
    sqlite3_file base;
    struct pagefile *pagefile; /* NULL until the connection is open, and empty until then */
};

static sqlite3_vfs vfs, *usual;

static sqlite3_int64 size_of(const struct pagefile *pagefile)
{
    return pagefile ? (sqlite3_int64)pagefile->checksums.pages.count * PAGE_BYTES : 0;
}

static int read_bytes(sqlite3_file *base, void *bytes, int size, sqlite3_int64 offset)
{
    struct pagefile *pagefile = ((struct database *)base)->pagefile;
    if (offset >= size_of(pagefile)) {
        memset(bytes, 0, (size_t)size);
        return SQLITE_IOERR_SHORT_READ;
    }
    uint8_t page[PAGE_BYTES];
    sqlite3_int64 start = offset % PAGE_BYTES;
    if (start + size > PAGE_BYTES ||
        pagefile_read(pagefile, (size_t)(offset / PAGE_BYTES), page) != CKPT_OK)
        return SQLITE_IOERR_READ;
    memcpy(bytes, page + start, (size_t)size);
    return SQLITE_OK;
}

static int write_page(sqlite3_file *base, const void *page, int size, sqlite3_int64 offset)
{
    struct pagefile *pagefile = ((struct database *)base)->pagefile;
    if (size != PAGE_BYTES || offset % PAGE_BYTES != 0 ||
        pagefile_write(pagefile, (size_t)(offset / PAGE_BYTES), page) != CKPT_OK)
        return SQLITE_IOERR_WRITE;
    return SQLITE_OK;
}

/* Only a vacuum or a rollback would ask. */
static int refuse_truncation(sqlite3_file *base, sqlite3_int64 size)
{
    (void)base, (void)size;
    return SQLITE_IOERR_TRUNCATE;
}

static int get_size(sqlite3_file *base, sqlite3_int64 *size)
{
    *size = size_of(((struct database *)base)->pagefile);
    return SQLITE_OK;
}

static int do_nothing(sqlite3_file *base)
{
    (void)base;
    return 0;
}

static int do_nothing_with(sqlite3_file *base, int level)
{
    (void)base, (void)level;
    return SQLITE_OK;
}

static int find_no_lock(sqlite3_file *base, int *is_locked)
{
    (void)base;
    *is_locked = 0;
    return SQLITE_OK;
}

static int know_no_control(sqlite3_file *base, int operation, void *arg)
{
    (void)base, (void)operation, (void)arg;
    return SQLITE_NOTFOUND;
}

static int open_file(sqlite3_vfs *self, const char *name, sqlite3_file *base, int flags,
                     int *out_flags)
{
    static const sqlite3_io_methods methods = {.iVersion = 1,
                                               .xClose = do_nothing,
                                               .xRead = read_bytes,
                                               .xWrite = write_page,
                                               .xTruncate = refuse_truncation,
                                               .xSync = do_nothing_with,
                                               .xFileSize = get_size,
                                               .xLock = do_nothing_with,
                                               .xUnlock = do_nothing_with,
                                               .xCheckReservedLock = find_no_lock,
                                               .xFileControl = know_no_control,
                                               .xSectorSize = do_nothing,
                                               .xDeviceCharacteristics = do_nothing};
    (void)self;
    if (!name)
        return usual->xOpen(usual, name, base, flags, out_flags);
    bool is_database = flags & SQLITE_OPEN_MAIN_DB;
    *(struct database *)base = (struct database){.base.pMethods = is_database ? &methods : NULL};
    if (out_flags)
        *out_flags = flags;
    return is_database ? SQLITE_OK : SQLITE_CANTOPEN;
}

static int delete_nothing(sqlite3_vfs *self, const char *name, int syncs)
{
    (void)self, (void)name, (void)syncs;
    return SQLITE_OK;
}

static int find_no_file(sqlite3_vfs *self, const char *name, int flags, int *exists)
{
    (void)self, (void)name, (void)flags;
    *exists = 0;
    return SQLITE_OK;
}

static int keep_name(sqlite3_vfs *self, const char *name, int size, char *full)
{
    (void)self;
    snprintf(full, (size_t)size, "%s", name);
    return SQLITE_OK;
}

static void describe_vfs(void)
{
    static char name[40]; /* a process may hold two copies of this library and one of SQLite */
    snprintf(name, sizeof name, "chunkpoint-%p", (void *)&vfs);
    usual = sqlite3_vfs_find("unix");
    if (!usual)
        return;
    vfs = *usual;
    vfs.zName = name;
    vfs.szOsFile = (int)max_u64(sizeof(struct database), (uint64_t)usual->szOsFile);
    vfs.xOpen = open_file;
    vfs.xDelete = delete_nothing;
    vfs.xAccess = find_no_file;
    vfs.xFullPathname = keep_name;
}

/* SQLite needs the registration only to find the VFS by name. Left in its list, ours would dangle
 * once this library is unloaded. */
static int open_connection(sqlite3 **handle, int flags)
{
    static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&opening);
    if (!usual)
        describe_vfs();
    int code = usual ? sqlite3_vfs_register(&vfs, 0) : SQLITE_CANTOPEN;
    if (code == SQLITE_OK) {
        code = sqlite3_open_v2("catalog", handle, flags, vfs.zName);
        sqlite3_vfs_unregister(&vfs);
    }
    pthread_mutex_unlock(&opening);
    return code;
}

int vfs_open(sqlite3 **handle, struct pagefile *pagefile, int flags)
{
    struct database *database = NULL;
    int code = open_connection(handle, flags);
    if (code == SQLITE_OK)
        code = sqlite3_file_control(*handle, "main", SQLITE_FCNTL_FILE_POINTER, (void *)&database);
    if (code != SQLITE_OK)
        return code;
    database->pagefile = pagefile;
    _Static_assert(PAGE_BYTES == 4096, "the pragma below");
    return sqlite3_exec(*handle, "PRAGMA page_size = 4096; PRAGMA journal_mode = OFF", NULL, NULL,
                        NULL);
}
