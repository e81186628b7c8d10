/* Objects that are written in pieces by many threads, and stay unseen until they are finished.
 *
 * Writes fill parts in memory. Threads of its own send the full ones, and a writer waits while too
 * many are unsent. Small objects are held whole, and take a single put. */
#ifndef ENGINE_FILES_UPLOADER_H
#define ENGINE_FILES_UPLOADER_H

#include "backends/storage.h"

struct uploader;
struct pending_object;

int uploader_new(struct uploader **out, struct storage *storage, const cancel_flag *cancel);

/* Aborts what was not finished. */
void uploader_free(struct uploader *uploader);

/* Does no I/O. All are added before the first write. `key` is borrowed. */
int uploader_add(struct pending_object **out, struct uploader *uploader, const char *key,
                 uint64_t size);
bool uploader_is_multipart(const struct pending_object *object);

/* Each byte is written once. */
int uploader_write(struct uploader *uploader, struct pending_object *object, uint64_t offset,
                   const void *bytes, size_t size);

/* Waits until every full part has been sent. */
int uploader_drain(struct uploader *uploader);

/* Makes the object visible, after a drain. `flags` are those of storage_put. */
int uploader_finish(struct uploader *uploader, struct pending_object *object, unsigned flags);

#endif
