/* The local and the remote implementation of a file source, and what they share. Only the source*.c
 * files include this. */
#ifndef ENGINE_FILES_SOURCE_H
#define ENGINE_FILES_SOURCE_H

#include "engine/files/files.h"

/* One of `local` and `remote` is set. */
struct file_source {
    struct source_listing listing;
    struct source_options options;
    struct local_source *local;
    struct remote_source *remote;
    struct path_list copies; /* that source_fetch made */
    struct arena arena;
};

/* Opening fills the listing, in any order. Finding is for the neighbours of a single file. */

int local_source_open(struct file_source *source, const char *address);
int local_source_find(const struct source_file **file, struct file_source *source,
                      const char *path);
int local_source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                      const cancel_flag *cancel);
int local_source_check(const struct source_file *file,
                       const cancel_flag *cancel); /* as a read would */
void local_source_close(struct local_source *source);

int remote_source_open(struct file_source *source, const char *address);
int remote_source_find(const struct source_file **file, struct file_source *source,
                       const char *path);
int remote_source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                       const cancel_flag *cancel);
int remote_source_note_version(const struct source_file *file);   /* for source_confirm */
const char *remote_source_cached(const struct source_file *file); /* after source_download */
void remote_source_close(struct remote_source *source);

#endif
