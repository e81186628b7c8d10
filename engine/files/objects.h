/* What remote sources and destinations share: opening, finding and reading plain objects in a
 * backend. */
#ifndef ENGINE_FILES_OBJECTS_H
#define ENGINE_FILES_OBJECTS_H

#include "backends/storage.h"

/* Opens the folder above what `address` names, and gives the name in it. For a bare bucket that is
 * the bucket and "". */
int objects_open_parent(struct storage **storage, const char **name, struct arena *arena,
                        const char *address, int64_t timeout_ms);

int objects_exists(bool *exists, uint64_t *size, struct storage *storage, const char *key,
                   const cancel_flag *cancel);

/* Fails with CKPT_ECONFLICT, for an object that is no longer as it was listed. */
int objects_changed(const struct storage *storage, const char *key);

/* Reads a range inside a listed object. With `must_end`, `bytes` has room for one byte more, and an
 * object that goes on has changed. */
int objects_read(struct storage *storage, const char *key, uint64_t offset, void *bytes,
                 size_t size, bool must_end, const cancel_flag *cancel);

#endif
