#include "catalog/pagefile.h"

#include "base/file.h"
#include "base/system.h"
#include "catalog/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

void pagefile_open_empty(struct pagefile *pagefile, const struct catalog_files *files)
{
    *pagefile = PAGEFILE_CLOSED;
    pagefile->files = files;
}

static int open_database(struct pagefile *pagefile, const struct catalog_files *files)
{
    pagefile_open_empty(pagefile, files);
    pagefile->fd = descriptor_open(files->database);
    if (pagefile->fd >= 0)
        return CKPT_OK;
    if (errno == ENOENT)
        return fail(CKPT_ENOTFOUND, "catalog %s has not been built", files->database);
    bool is_foreign = errno == EACCES || errno == ELOOP || errno == ENXIO;
    int rc = fail_errno(errno, "cannot open %s", files->database);
    return is_foreign ? CKPT_ECORRUPT : rc;
}

int pagefile_seal(struct pagefile *pagefile, int lock)
{
    struct stat info;
    if (fstat(pagefile->fd, &info) != 0)
        return fail_errno(errno, "cannot examine %s", pagefile->files->database);
    pagefile->checksums.stamp = checksum_stamp(&info);
    return checksums_write(&pagefile->checksums, lock);
}

int pagefile_open(struct pagefile *pagefile, const struct catalog_files *files, int lock)
{
    TRY(open_database(pagefile, files));
    TRY(checksums_read(&pagefile->checksums, lock));
    if (pagefile_is_untouched(pagefile))
        return CKPT_OK;
    /* Other clients have no checksums, so damage must not wait for us to need its page. */
    TRY(pagefile_check(pagefile));
    return pagefile_seal(pagefile, lock);
}

static int hold(struct pagefile *pagefile, const struct catalog_files *files, int64_t deadline_ms)
{
    TRY(open_database(pagefile, files));
    if (!descriptor_lock_to_read(pagefile->fd, deadline_ms))
        return fail(CKPT_ECONFLICT, "catalog %s: a commit has it", files->database);
    pagefile->has_header =
        file_read_fully(pagefile->fd, pagefile->header, sizeof pagefile->header, 0) == 0;
    int lock = open(files->lock, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    int rc = checksums_read(&pagefile->checksums, lock);
    if (lock >= 0)
        close(lock);
    return rc;
}

/* A new file gets the name before its checksums are stored. So if ours still has the name after
 * they were read, they are its own. */
int pagefile_open_and_hold(struct pagefile *pagefile, const struct catalog_files *files,
                           int64_t deadline_ms)
{
    enum {
        MOST_LOST_RACES = 8
    };
    for (int lost = 0; lost < MOST_LOST_RACES; lost++) {
        struct stat named;
        int rc = hold(pagefile, files, deadline_ms);
        if (pagefile->fd < 0 || descriptor_is_at(pagefile->fd, files->database, &named))
            return rc;
        pagefile_close(pagefile);
    }
    return fail(CKPT_ECONFLICT, "catalog %s keeps being replaced", files->database);
}

void pagefile_let_go(struct pagefile *pagefile)
{
    descriptor_unlock(pagefile->fd);
}

void pagefile_close(struct pagefile *pagefile)
{
    if (pagefile->fd >= 0)
        descriptor_park(pagefile->fd, pagefile->files->database);
    if (pagefile->draft >= 0) {
        unlink(pagefile->files->draft);
        close(pagefile->draft);
    }
    VEC_FREE(&pagefile->checksums.pages);
    VEC_FREE(&pagefile->is_drafted);
    *pagefile = PAGEFILE_CLOSED;
}

bool pagefile_is_untouched(const struct pagefile *pagefile)
{
    struct stat named;
    return pagefile->fd >= 0 && descriptor_is_at(pagefile->fd, pagefile->files->database, &named) &&
           checksum_stamp(&named) == pagefile->checksums.stamp;
}

bool pagefile_is_current(const struct pagefile *pagefile, int lock)
{
    struct checksums stored = {0};
    bool is_current = pagefile_is_untouched(pagefile) && checksums_read(&stored, lock) == CKPT_OK &&
                      stored.digest == pagefile->checksums.digest;
    VEC_FREE(&stored.pages);
    return is_current;
}

int pagefile_read(struct pagefile *pagefile, size_t number, void *page)
{
    TRY(failure_raise(&pagefile->fault));
    int fd =
        pagefile->draft >= 0 && pagefile->is_drafted.items[number] ? pagefile->draft : pagefile->fd;
    bool is_read = file_read_fully(fd, page, PAGE_BYTES, number * PAGE_BYTES) == 0;
    if (number == 0 && pagefile->has_header)
        memcpy(page, pagefile->header, sizeof pagefile->header);
    if (is_read && checksum_of_page(page) == pagefile->checksums.pages.items[number])
        return CKPT_OK;
    return failure_keep(&pagefile->fault, fail(CKPT_ECORRUPT, "catalog %s: page %zu is damaged",
                                               pagefile->files->database, number + 1));
}

static int start_draft(struct pagefile *pagefile)
{
    pagefile->is_drafted.count = 0;
    while (pagefile->is_drafted.count < pagefile->checksums.pages.count)
        TRY(VEC_PUSH(&pagefile->is_drafted, false));
    return files_create_draft(pagefile->files, &pagefile->draft);
}

static int write_to_draft(struct pagefile *pagefile, size_t number, const void *page)
{
    static const uint8_t zeros[PAGE_BYTES];
    if (pagefile->draft < 0)
        TRY(start_draft(pagefile));
    while (pagefile->checksums.pages.count <= number) {
        TRY(VEC_PUSH(&pagefile->is_drafted, true));
        TRY(VEC_PUSH(&pagefile->checksums.pages, checksum_of_page(zeros)));
    }
    int error = file_write_fully(pagefile->draft, page, PAGE_BYTES, number * PAGE_BYTES);
    if (error)
        return fail_errno(error, "cannot write %s", pagefile->files->draft);
    pagefile->is_drafted.items[number] = true;
    pagefile->checksums.pages.items[number] = checksum_of_page(page);
    return CKPT_OK;
}

int pagefile_write(struct pagefile *pagefile, size_t number, const void *page)
{
    TRY(failure_raise(&pagefile->fault));
    return failure_keep(&pagefile->fault, write_to_draft(pagefile, number, page));
}

int pagefile_check(struct pagefile *pagefile)
{
    uint8_t page[PAGE_BYTES];
    for (size_t number = 0; number < pagefile->checksums.pages.count; number++)
        TRY(pagefile_read(pagefile, number, page));
    return CKPT_OK;
}
