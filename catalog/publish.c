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

static int fail_writing(const struct pagefile *pagefile, int error)
{
    return error ? fail_errno(error, "cannot write %s", pagefile->files->database) : CKPT_OK;
}

/* Copies the pages that are in the draft, or those that are not. The header's goes last. */
static int copy_pages(struct pagefile *pagefile, bool drafted, int to)
{
    uint8_t page[PAGE_BYTES];
    for (size_t number = pagefile->checksums.pages.count; number-- > 0;) {
        if (pagefile->is_drafted.items[number] != drafted)
            continue;
        TRY(pagefile_read(pagefile, number, page));
        TRY(fail_writing(pagefile, file_write_fully(to, page, sizeof page, number * PAGE_BYTES)));
    }
    return CKPT_OK;
}

/* A full disk then fails the commit before it has changed anything. */
static int make_room(struct pagefile *pagefile)
{
    off_t had = lseek(pagefile->fd, 0, SEEK_END),
          size = (off_t)(pagefile->checksums.pages.count * PAGE_BYTES);
    return had < size ? fail_writing(pagefile, posix_fallocate(pagefile->fd, had, size - had))
                      : CKPT_OK;
}

/* Without its header, a file that is half written or out of date is an error to clients, not wrong
 * rows. A transaction that is under way has read it already. */
static int erase_header(struct pagefile *pagefile)
{
    static const uint8_t no_header[HEADER_BYTES];
    return fail_writing(pagefile, file_write_fully(pagefile->fd, no_header, sizeof no_header, 0));
}

/* SQLite rewrites the first page in every commit. */
static int write_in_place(struct pagefile *pagefile, int lock)
{
    TRY(make_room(pagefile));
    TRY(erase_header(pagefile));
    TRY(copy_pages(pagefile, true, pagefile->fd));
    TRY(pagefile_seal(pagefile, lock));
    descriptor_unlock(pagefile->fd);
    unlink(pagefile->files->draft);
    close(pagefile->draft);
    pagefile->draft = -1;
    return CKPT_OK;
}

/* The new file stays locked until it has its checksums and the old one's journals are gone. */
static int replace(struct pagefile *pagefile, int lock)
{
    if (pagefile->fd >= 0)
        descriptor_unlock(pagefile->fd);
    bool was_ours = pagefile->fd >= 0 && pagefile_is_untouched(pagefile);
    TRY(copy_pages(pagefile, false, pagefile->draft));
    descriptor_lock_to_write(pagefile->draft, 0);
    if (rename(pagefile->files->draft, pagefile->files->database) != 0)
        return fail_writing(pagefile, errno);
    if (was_ours)
        erase_header(pagefile);
    if (pagefile->fd >= 0)
        descriptor_park(pagefile->fd, pagefile->files->database);
    pagefile->fd = pagefile->draft;
    pagefile->draft = -1;
    files_remove_journals(pagefile->files);
    TRY(pagefile_seal(pagefile, lock));
    descriptor_unlock(pagefile->fd);
    return CKPT_OK;
}

int publish_draft(struct pagefile *pagefile, int lock)
{
    TRY(failure_raise(&pagefile->fault));
    files_remove_journals(pagefile->files);
    if (pagefile->draft < 0)
        return CKPT_OK;
    bool is_ours = pagefile->fd >= 0 &&
                   descriptor_lock_to_write(pagefile->fd, clock_steady_ms() + CLIENT_WAIT_MS) &&
                   pagefile_is_untouched(pagefile);
    return is_ours ? write_in_place(pagefile, lock) : replace(pagefile, lock);
}
