/* Which of a folder's safetensors from_pretrained would open. */
#ifndef ENGINE_WEIGHTS_PRECEDENCE_H
#define ENGINE_WEIGHTS_PRECEDENCE_H

#include "engine/weights/scan.h"

/* Sets the scan's `named`, from the folder's config. */
int import_usual_read_config(struct import_scan *scan);

/* A file's place in the order in which from_pretrained looks, or SIZE_MAX. `named` is the scan's.
 */
size_t import_usual_precedence(const char *named, const char *path);

/* The file or index that it opens in the folder of `path`, or NULL. "" is in the top folder. */
const struct source_file *import_usual_beside(const struct import_scan *scan, const char *path);

/* Whether it would open this file or index, were it not for another one. */
bool import_usual_is_superseded(const struct import_scan *scan, const char *path);

/* Whether `file` is the one at `path`, or is named as transformers names a shard of that index. */
bool import_usual_is_part(const void *path, const struct source_file *file);

#endif
