/* Published models often hold the same weights several times, for other frameworks and in other
 * precisions. These are variants, and are told from the main safetensors by their names. No I/O. */
#ifndef ENGINE_WEIGHTS_VARIANTS_H
#define ENGINE_WEIGHTS_VARIANTS_H

#include "engine/files/files.h"

/* Takes the variants out of a folder's listing, and appends their paths to `dropped`. A folder
 * without safetensors loses nothing, unless its weights are pickles: then other frameworks' go. */
int variants_drop(struct path_list *dropped, struct file_source *source, bool has_pickles);

#endif
