/* What a shell asks when Tab is pressed. */
#ifndef TOOLS_CLI_COMPLETION_H
#define TOOLS_CLI_COMPLETION_H

#include <stddef.h>

/* The shells' scripts give this as the first argument, and then the words up to the cursor. */
#define COMPLETION_FLAG "--complete"

/* Prints what the last of one or more words may become, a line each. With nothing printed, the
 * shell offers files. */
void completion_print(char **words, size_t count);

#endif
