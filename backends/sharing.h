/* The permissions of what is made in a store.
 *
 * A store is shared if its folder is setgid and group-writable. New files and folders then take
 * that folder's group and group bits, before they get their names. All else follows the umask. */
#ifndef BACKENDS_SHARING_H
#define BACKENDS_SHARING_H

#include <stdbool.h>
#include <sys/types.h>

struct sharing {
    bool is_shared;
    gid_t group;
    mode_t group_bits;
};

struct sharing sharing_of(const char *store_folder);

/* For a file or folder that the caller has just made. A filesystem may keep its own bits. */
void sharing_apply(const struct sharing *sharing, int fd);

/* Makes an empty S_IFREG or S_IFDIR at an absolute path, unless something is there. As mkdir(2). */
int sharing_create(const struct sharing *sharing, const char *path, mode_t type);

#endif
