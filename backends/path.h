/* Local paths, for the POSIX backend and for those who keep files beside or outside a store.
 * Every `path` that is written to holds PATH_MAX bytes. */
#ifndef BACKENDS_PATH_H
#define BACKENDS_PATH_H

#include <limits.h>

/* Starts the name of everything in a store that is not an object. */
#define HIDDEN_PREFIX ".ckpt-"

/* A temporary file or folder is this, random digits, and the start of its final name. */
#define TEMPORARY_PREFIX HIDDEN_PREFIX "tmp-"

enum {
    TEMPORARY_DIGITS = 16
};

/* The path in an address that is one, or is a file:// URL. */
int path_as_spelled(char *path, const char *address);
int path_join(char *path, const char *folder, const char *name);

/* Copies the folder that holds an absolute path, and returns the name within it. */
const char *path_split(char *folder, const char *path);

/* A fresh name, of up to NAME_MAX bytes, for what is to be called `name` when it is ready. */
int path_name_temporary(char *temporary, const char *name);

/* As fsync(2), but content with a filesystem that has nothing to sync. */
int sync_descriptor(int fd);

#endif
