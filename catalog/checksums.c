/* The file holds the digest, the stamp, and then a checksum for each page, as 64-bit words. */
#include "catalog/checksums.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
#include <xxhash.h>

struct header {
    uint64_t digest, stamp;
};

enum {
    MOST_PAGES = 1 << 25 /* 128 GiB */
};

uint64_t checksum_of_page(const void *page)
{
    return XXH3_64bits(page, PAGE_BYTES);
}

static uint64_t boot;

static void identify_boot(void)
{
    char id[36];
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    if (file_read_fully(fd, id, sizeof id, 0) == 0)
        boot = XXH3_64bits(id, sizeof id);
    close(fd);
}

uint64_t checksum_stamp(const struct stat *file)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, identify_boot);
    uint64_t inputs[] = {boot, file->st_ino, (uint64_t)file->st_size,
                         (uint64_t)file->st_ctim.tv_sec, (uint64_t)file->st_ctim.tv_nsec};
    return XXH3_64bits(inputs, sizeof inputs);
}

static size_t size_of(const struct checksums *checksums)
{
    return checksums->pages.count * sizeof *checksums->pages.items;
}

static uint64_t digest_of(const struct checksums *checksums)
{
    return XXH3_64bits(checksums->pages.items, size_of(checksums)) | 1;
}

static int fail_damaged(void)
{
    return fail(CKPT_ECORRUPT, "the catalog's checksums are missing or damaged");
}

int checksums_read(struct checksums *checksums, int lock)
{
    *checksums = (struct checksums){0};
    struct stat file;
    struct header header;
    if (fstat(lock, &file) != 0 || file_read_fully(lock, &header, sizeof header, 0) != 0)
        return fail_damaged();
    size_t count = ((size_t)file.st_size - sizeof header) / sizeof *checksums->pages.items;
    if (count == 0 || count > MOST_PAGES)
        return fail_damaged();
    TRY(VEC_RESERVE(&checksums->pages, count));
    checksums->pages.count = count;
    if (file_read_fully(lock, checksums->pages.items, size_of(checksums), sizeof header) != 0 ||
        digest_of(checksums) != header.digest)
        return fail_damaged();
    checksums->digest = header.digest;
    checksums->stamp = header.stamp;
    return CKPT_OK;
}

int checksums_write(struct checksums *checksums, int lock)
{
    checksums->digest = digest_of(checksums);
    struct header header = {checksums->digest, checksums->stamp};
    int error = file_write_fully(lock, checksums->pages.items, size_of(checksums), sizeof header);
    if (!error)
        error = file_write_fully(lock, &header, sizeof header, 0);
    if (!error && ftruncate(lock, (off_t)(sizeof header + size_of(checksums))) != 0)
        error = errno;
    return error ? fail_errno(error, "cannot write the catalog's checksums") : CKPT_OK;
}
