/* The checksum of each page of the database, kept in the lock file.
 *
 * One digest covers them all, so a page that was right at another time is as wrong as a rotten one.
 */
#ifndef CATALOG_CHECKSUMS_H
#define CATALOG_CHECKSUMS_H

#include "base/memory.h"

#include <sys/stat.h>

enum {
    PAGE_BYTES = 4096
};

/* Zero is empty. */
struct checksums {
    uint64_t digest; /* names the database's contents */
    uint64_t stamp;  /* of the database when it was last known to match */
    VEC(uint64_t) pages;
};

uint64_t checksum_of_page(const void *page);

/* Changes when a file is written to or replaced, and after a restart, which may lose writes. */
uint64_t checksum_stamp(const struct stat *file);

/* Gives CKPT_ECORRUPT unless the file holds a whole set. Free `checksums->pages` in any case. */
int checksums_read(struct checksums *checksums, int lock);

/* Sets the digest too. */
int checksums_write(struct checksums *checksums, int lock);

#endif
