/* The local and the remote implementation of a file destination. Each keeps the contracts of
 * files.h. Only they and destination.c include this. */
#ifndef ENGINE_FILES_DESTINATION_H
#define ENGINE_FILES_DESTINATION_H

#include "engine/files/files.h"

static inline bool destination_is_lone_file(const struct destination_options *options)
{
    return options->count == 1 && !*options->files[0].path;
}

struct local_destination;

int local_destination_open(struct local_destination **out, const char *address,
                           const struct destination_options *options);
int local_destination_write(struct local_destination *destination,
                            const struct destination_file *file, uint64_t offset, const void *bytes,
                            size_t size);
int local_destination_commit(struct local_destination *destination);
void local_destination_close(struct local_destination *destination);

struct remote_destination;

enum {
    REMOTE_WINDOW_BYTES = 128 << 20
};

/* Close it after a failure too. */
int remote_destination_open(struct remote_destination **out, const char *address,
                            const struct destination_options *options);
int remote_destination_write(struct remote_destination *destination,
                             const struct destination_file *file, uint64_t offset,
                             const void *bytes, size_t size);
int remote_destination_commit(struct remote_destination *destination);
void remote_destination_close(struct remote_destination *destination);

#endif
