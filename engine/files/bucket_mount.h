/* Folders that are buckets behind a mount. A file there may have to be written once, from its start
 * to its end, and a folder may not be renamed. So an export is drafted on this host, and copied. */
#ifndef ENGINE_FILES_BUCKET_MOUNT_H
#define ENGINE_FILES_BUCKET_MOUNT_H

#include <stdbool.h>

bool bucket_mount_holds(int folder);

/* Where such drafts are made. */
const char *bucket_mount_draft_folder(void);

/* Copies the file or makes the folder that `path` names below `from`, to the same path below `to`.
 * Returns an errno value, and then has removed what it made. */
int bucket_mount_copy(int from, int to, const char *path);

#endif
