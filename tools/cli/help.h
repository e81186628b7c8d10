/* The table of commands, and the help and the man page that are made from it. */
#ifndef TOOLS_CLI_HELP_H
#define TOOLS_CLI_HELP_H

#include "tools/cli/command.h"

/* In the order that help lists them, and then NULL. */
extern const struct command *const commands[];

/* NULL if there is none, or if `name` is. */
const struct command *command_named(const char *name);

/* With NULL, the overview. */
void help_print(const struct command *command);

#endif
