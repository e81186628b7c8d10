/* The files on disk that the exported checkpoints need as their bases. An export must keep them. */
#ifndef ENGINE_EXPORT_BASE_FILES_H
#define ENGINE_EXPORT_BASE_FILES_H

#include "engine/export/request.h"

/* Zero is empty. Files and folders go by what they are, however their paths are spelled. */
struct base_files {
    struct map paths, files, folders;
    const char *enclosing; /* a base whose folder the destination is in, or NULL */
    const cancel_flag *cancel;
    struct arena arena;
};

/* Finds those of the request's checkpoints and of their bases, if the destination is on disk too.
 * The request need not have been read. Free them after a failure too. */
int base_files_find(struct base_files *files, const struct export_request *request);

/* For destination_options, with the files as `arg`. */
int base_files_check_replace(void *arg, const char *path);

bool base_files_are_in(const struct base_files *files, const char *folder);

/* The digest of a base is of all the weights in its folder, so new ones there change it. */
void base_files_warn_of_additions(const struct base_files *files, ckpt_store *store);
void base_files_free(struct base_files *files);

/* All of that, for a file or a folder of files that is replaced whole. */
int base_files_check_destination(const struct export_request *request);

#endif
