#include "catalog/pagefile.h"

#include "base/file.h"
#include "base/system.h"
#include "catalog/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

void pagefile_open_empty(struct pagefile *file, const struct catalog_files *files)
{
    *file = PAGEFILE_CLOSED;
    file->files = files;
}

static int open_database(struct pagefile *file, const struct catalog_files *files)
{
    pagefile_open_empty(file, files);
    file->fd = descriptor_open(files->database);
    if (file->fd >= 0)
        return CKPT_OK;
    if (errno == ENOENT)
        return fail(CKPT_ENOTFOUND, "catalog %s has not been built", files->database);
    bool is_foreign = errno == EACCES || errno == ELOOP || errno == ENXIO;
    int rc = fail_errno(errno, "cannot open %s", files->database);
    return is_foreign ? CKPT_ECORRUPT : rc;
}

int pagefile_seal(struct pagefile *file, int lock)
{
    struct stat info;
    if (fstat(file->fd, &info) != 0)
        return fail_errno(errno, "cannot examine %s", file->files->database);
    file->sums.stamp = checksum_stamp(&info);
    return checksums_write(&file->sums, lock);
}

int pagefile_open(struct pagefile *file, const struct catalog_files *files, int lock)
{
    TRY(open_database(file, files));
    TRY(checksums_read(&file->sums, lock));
    if (pagefile_is_untouched(file))
        return CKPT_OK;
    /* Other clients have no checksums, so damage must not wait for us to need its page. */
    TRY(pagefile_check(file));
    return pagefile_seal(file, lock);
}

static int hold(struct pagefile *file, const struct catalog_files *files, int64_t deadline_ms)
{
    TRY(open_database(file, files));
    if (!descriptor_lock_to_read(file->fd, deadline_ms))
        return fail(CKPT_ECONFLICT, "catalog %s: a commit has it", files->database);
    file->has_header = file_read_fully(file->fd, file->header, sizeof file->header, 0) == 0;
    int lock = open(files->lock, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    int rc = checksums_read(&file->sums, lock);
    if (lock >= 0)
        close(lock);
    return rc;
}

/* A new file gets the name before its checksums are stored. So if ours still has the name after
 * they were read, they are its own. */
int pagefile_open_and_hold(struct pagefile *file, const struct catalog_files *files,
                           int64_t deadline_ms)
{
    enum {
        MOST_LOST_RACES = 8
    };
    for (int lost = 0; lost < MOST_LOST_RACES; lost++) {
        struct stat named;
        int rc = hold(file, files, deadline_ms);
        if (file->fd < 0 || descriptor_is_at(file->fd, files->database, &named))
            return rc;
        pagefile_close(file);
    }
    return fail(CKPT_ECONFLICT, "catalog %s keeps being replaced", files->database);
}

void pagefile_let_go(struct pagefile *file)
{
    descriptor_unlock(file->fd);
}

void pagefile_close(struct pagefile *file)
{
    if (file->fd >= 0)
        descriptor_park(file->fd, file->files->database);
    if (file->draft >= 0) {
        unlink(file->files->draft);
        close(file->draft);
    }
    VEC_FREE(&file->sums.pages);
    VEC_FREE(&file->is_drafted);
    *file = PAGEFILE_CLOSED;
}

bool pagefile_is_untouched(const struct pagefile *file)
{
    struct stat named;
    return file->fd >= 0 && descriptor_is_at(file->fd, file->files->database, &named) &&
           checksum_stamp(&named) == file->sums.stamp;
}

bool pagefile_is_current(const struct pagefile *file, int lock)
{
    struct checksums stored = {0};
    bool is_current = pagefile_is_untouched(file) && checksums_read(&stored, lock) == CKPT_OK &&
                      stored.digest == file->sums.digest;
    VEC_FREE(&stored.pages);
    return is_current;
}

int pagefile_read(struct pagefile *file, size_t number, void *page)
{
    TRY(failure_raise(&file->fault));
    int fd = file->draft >= 0 && file->is_drafted.items[number] ? file->draft : file->fd;
    bool is_read = file_read_fully(fd, page, PAGE_BYTES, number * PAGE_BYTES) == 0;
    if (number == 0 && file->has_header)
        memcpy(page, file->header, sizeof file->header);
    if (is_read && checksum_of_page(page) == file->sums.pages.items[number])
        return CKPT_OK;
    return failure_keep(&file->fault, fail(CKPT_ECORRUPT, "catalog %s: page %zu is damaged",
                                           file->files->database, number + 1));
}

static int start_draft(struct pagefile *file)
{
    file->is_drafted.count = 0;
    while (file->is_drafted.count < file->sums.pages.count)
        TRY(VEC_PUSH(&file->is_drafted, false));
    return files_create_draft(file->files, &file->draft);
}

static int write_to_draft(struct pagefile *file, size_t number, const void *page)
{
    static const uint8_t zeros[PAGE_BYTES];
    if (file->draft < 0)
        TRY(start_draft(file));
    while (file->sums.pages.count <= number) {
        TRY(VEC_PUSH(&file->is_drafted, true));
        TRY(VEC_PUSH(&file->sums.pages, checksum_of_page(zeros)));
    }
    int error = file_write_fully(file->draft, page, PAGE_BYTES, number * PAGE_BYTES);
    if (error)
        return fail_errno(error, "cannot write %s", file->files->draft);
    file->is_drafted.items[number] = true;
    file->sums.pages.items[number] = checksum_of_page(page);
    return CKPT_OK;
}

int pagefile_write(struct pagefile *file, size_t number, const void *page)
{
    TRY(failure_raise(&file->fault));
    return failure_keep(&file->fault, write_to_draft(file, number, page));
}

int pagefile_check(struct pagefile *file)
{
    uint8_t page[PAGE_BYTES];
    for (size_t number = 0; number < file->sums.pages.count; number++)
        TRY(pagefile_read(file, number, page));
    return CKPT_OK;
}
