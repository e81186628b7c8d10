/* The draft's pages are copied into the database, under the lock that SQLite's clients respect. A
 * client that stays in the way keeps the file as it is: the other pages are then copied into the
 * draft, which takes the database's name. So nobody can hold a writer up, or the catalog back.
 *
 * There is no journal, which a client of a replaced file would take for its own, and nothing is
 * synced. A commit that is cut short fails the checksums, and the log builds the catalog again. */
#include "catalog/publish.h"

#include "base/file.h"
#include "base/system.h"
#include "catalog/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum {
    CLIENT_WAIT_MS = 100
};

static int fail_writing(const struct pagefile *file, int error)
{
    return error ? fail_errno(error, "cannot write %s", file->files->database) : CKPT_OK;
}

/* Copies the pages that are in the draft, or those that are not. The header's goes last. */
static int copy_pages(struct pagefile *file, bool drafted, int to)
{
    uint8_t page[PAGE_BYTES];
    for (size_t number = file->sums.pages.count; number-- > 0;) {
        if (file->is_drafted.items[number] != drafted)
            continue;
        TRY(pagefile_read(file, number, page));
        TRY(fail_writing(file, file_write_fully(to, page, sizeof page, number * PAGE_BYTES)));
    }
    return CKPT_OK;
}

/* A full disk then fails the commit before it has changed anything. */
static int make_room(struct pagefile *file)
{
    off_t had = lseek(file->fd, 0, SEEK_END), size = (off_t)(file->sums.pages.count * PAGE_BYTES);
    return had < size ? fail_writing(file, posix_fallocate(file->fd, had, size - had)) : CKPT_OK;
}

/* Without its header, a file that is half written or out of date is an error to clients, not wrong
 * rows. A transaction that is under way has read it already. */
static int erase_header(struct pagefile *file)
{
    static const uint8_t no_header[HEADER_BYTES];
    return fail_writing(file, file_write_fully(file->fd, no_header, sizeof no_header, 0));
}

/* SQLite rewrites the first page in every commit. */
static int write_in_place(struct pagefile *file, int lock)
{
    TRY(make_room(file));
    TRY(erase_header(file));
    TRY(copy_pages(file, true, file->fd));
    TRY(pagefile_seal(file, lock));
    descriptor_unlock(file->fd);
    unlink(file->files->draft);
    close(file->draft);
    file->draft = -1;
    return CKPT_OK;
}

/* The new file stays locked until it has its checksums and the old one's journals are gone. */
static int replace(struct pagefile *file, int lock)
{
    if (file->fd >= 0)
        descriptor_unlock(file->fd);
    bool was_ours = file->fd >= 0 && pagefile_is_untouched(file);
    TRY(copy_pages(file, false, file->draft));
    descriptor_lock_to_write(file->draft, 0);
    if (rename(file->files->draft, file->files->database) != 0)
        return fail_writing(file, errno);
    if (was_ours)
        erase_header(file);
    if (file->fd >= 0)
        descriptor_park(file->fd, file->files->database);
    file->fd = file->draft;
    file->draft = -1;
    files_remove_journals(file->files);
    TRY(pagefile_seal(file, lock));
    descriptor_unlock(file->fd);
    return CKPT_OK;
}

int publish_draft(struct pagefile *file, int lock)
{
    TRY(failure_raise(&file->fault));
    files_remove_journals(file->files);
    if (file->draft < 0)
        return CKPT_OK;
    bool is_ours = file->fd >= 0 &&
                   descriptor_lock_to_write(file->fd, clock_steady_ms() + CLIENT_WAIT_MS) &&
                   pagefile_is_untouched(file);
    return is_ours ? write_in_place(file, lock) : replace(file, lock);
}
