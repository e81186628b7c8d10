/* The files that an import reads and an export writes. Nothing else in either knows where they
 * live. Paths are relative, and messages name the file as the user would.
 *
 * Reads and writes may come from many threads, and keep few descriptors open. */
#ifndef ENGINE_FORMATS_FILES_H
#define ENGINE_FORMATS_FILES_H

#include "base/system.h"
#include "engine/formats/paths.h"

typedef struct file_source file_source;

typedef struct source_file {
    file_source *owner;
    const char *path;
    uint64_t size;
    bool executable;
    uint64_t version; /* changes when the file does */
} source_file;

typedef struct source_listing {
    const char *root;       /* what goes before a path to show it: "" or "models/gpt2/" */
    const char *name;       /* of the file or folder that was opened */
    bool is_folder;         /* otherwise the first file is the one that was opened */
    VEC(source_file) files; /* a folder's are sorted by path */
    path_list empty_folders, skipped;
} source_listing;

typedef struct source_options {
    const char *store; /* the address of a store: its folder is skipped */
    bool skip_git;
    const cancel_flag *cancel;
} source_options;

/* Lists a file, or a folder with all below it, following links. */
int source_open(file_source **out, const char *address, const source_options *options);
const source_listing *source_list(const file_source *self);

/* Gives NULL if the file is absent. If the source is one file, this lists a neighbour of it too,
 * and earlier pointers to files become invalid. */
int source_find(const source_file **file, file_source *self, const char *path);

/* Fails if the file is no longer as it was listed. */
int source_read(const source_file *file, uint64_t offset, void *bytes, size_t size);
void source_close(file_source *self);

typedef struct file_destination file_destination;

typedef struct destination_file {
    const char *path; /* "" for the destination itself, which is then the only file */
    uint64_t size;
    bool executable;
    bool is_folder; /* an empty one */
} destination_file;

typedef struct destination_options {
    const destination_file *files; /* must outlive the destination; they appear in this order */
    size_t count;
    bool overwrite;
    /* Whether a file that is there already, in a folder that gets a new one, has to go as well. */
    int (*is_stale)(bool *stale, void *arg, const char *path);
    void *is_stale_arg;
    const cancel_flag *cancel;
} destination_options;

/* Whether the address is a folder already, or is spelled as one. */
bool destination_is_folder(const char *address);

/* Checks that the way is clear, and makes room for the files under temporary names. */
int destination_open(file_destination **out, const char *address,
                     const destination_options *options);
int destination_write(file_destination *self, const destination_file *file, uint64_t offset,
                      const void *bytes, size_t size);

/* Makes the files durable, then gives them their names. */
int destination_commit(file_destination *self);

/* Without a commit, this removes all that was made. */
void destination_close(file_destination *self);

#endif
