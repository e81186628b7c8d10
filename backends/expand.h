/* Paths in other tools' settings, expanded as those tools do. These give NULL for no memory. */
#ifndef BACKENDS_EXPAND_H
#define BACKENDS_EXPAND_H

#include "base/memory.h"

/* Replaces $NAME and ${NAME} by the environment's values. One that is not set stays as it is. */
char *expand_variables(struct arena *arena, const char *text);

/* Replaces a leading ~ or ~USER. */
char *expand_home(struct arena *arena, const char *path);

#endif
