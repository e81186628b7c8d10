/* The database as one connection sees it: the pages of one commit, and those it has written since.
 *
 * Every page that is read is checked, so SQLite sees only bytes that it wrote, whatever happens to
 * the file. Nothing is mapped. Writes go to the draft, a sparse file with the same offsets, until
 * publish_draft. */
#ifndef CATALOG_PAGEFILE_H
#define CATALOG_PAGEFILE_H

#include "catalog/checksums.h"
#include "catalog/files.h"

enum {
    HEADER_BYTES = 28 /* to the end of the change counter, which clients with a cache go by */
};

struct pagefile {
    const struct catalog_files *files;
    int fd;    /* the database, or -1 */
    int draft; /* or -1 */
    /* Of the pages with the draft's; the digest is still the commit's. */
    struct checksums checksums;
    VEC(bool) is_drafted; /* for each page, once there is a draft */
    struct failure fault; /* the first; after it the pages are of no more use */
    /* A reader's copy, since a commit that replaces the file erases the old one's. */
    uint8_t header[HEADER_BYTES];
    bool has_header;
};

#define PAGEFILE_CLOSED ((struct pagefile){.fd = -1, .draft = -1})

/* For a writer, which has the `lock`. A file that anybody else has touched is checked whole. Gives
 * CKPT_ENOTFOUND or CKPT_ECORRUPT if it needs building. Close it after a failure too. */
int pagefile_open(struct pagefile *pagefile, const struct catalog_files *files, int lock);
void pagefile_open_empty(struct pagefile *pagefile, const struct catalog_files *files);

/* For a reader. Commits leave this file alone until it is let go or closed. Gives CKPT_ECONFLICT if
 * one is still under way at the steady time `deadline_ms`. */
int pagefile_open_and_hold(struct pagefile *pagefile, const struct catalog_files *files,
                           int64_t deadline_ms);
void pagefile_let_go(struct pagefile *pagefile);

/* Drops the draft. */
void pagefile_close(struct pagefile *pagefile);

/* Whether the database's name still leads to this file, with the stamp that its checksums have. */
bool pagefile_is_untouched(const struct pagefile *pagefile);

/* Whether that is so, and the checksums in the `lock` are still these. */
bool pagefile_is_current(const struct pagefile *pagefile, int lock);

/* Notes the file's stamp as it is now, and stores the checksums. */
int pagefile_seal(struct pagefile *pagefile, int lock);

/* Pages count from 0. Writing past the end adds pages of zeros before the new one. */
int pagefile_read(struct pagefile *pagefile, size_t number, void *page);
int pagefile_write(struct pagefile *pagefile, size_t number, const void *page);

/* Reads every page. */
int pagefile_check(struct pagefile *pagefile);

#endif
