/* A look at one step's folder in a trainer's output, before it is imported. */
#ifndef ENGINE_IMPORT_FOLDER_H
#define ENGINE_IMPORT_FOLDER_H

#include "engine/files/files.h"

/* The step in a name such as checkpoint-500 or global_step500, or -1. */
int64_t import_folder_step(const char *name);

/* Whether it has the name under which some releases of the Trainer write, before they rename. */
bool import_folder_is_draft(const char *name);

/* Fails if the folder shows that its save did not finish. `before` is given for the last step only:
 * the folder of the step before it. */
int import_folder_check(struct file_source *folder, const struct file_source *before,
                        const cancel_flag *cancel);

#endif
