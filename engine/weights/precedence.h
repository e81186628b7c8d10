/* Which of a folder's safetensors from_pretrained would open. */
#ifndef ENGINE_WEIGHTS_PRECEDENCE_H
#define ENGINE_WEIGHTS_PRECEDENCE_H

#include "engine/weights/scan.h"

/* Sets the scan's `named`, from the folder's config. */
int precedence_read_config(struct weights_scan *scan);

/* A file's place in the order in which from_pretrained looks, or SIZE_MAX. `named` is the scan's.
 */
size_t precedence_of(const char *named, const char *path);

/* The file or index that it opens in the folder of `path`, or NULL. "" is in the top folder. */
const struct source_file *precedence_first_beside(const struct weights_scan *scan,
                                                  const char *path);

/* Whether it would open this file or index, were it not for another one. */
bool precedence_is_superseded(const struct weights_scan *scan, const char *path);

/* Whether `file` is the one at `path`, or is named as transformers names a shard of that index. */
bool precedence_is_part(const void *path, const struct source_file *file);

#endif
