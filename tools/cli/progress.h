/* Waiting for an operation: progress on a terminal, and a clean stop on Ctrl-C. */
#ifndef TOOLS_CLI_PROGRESS_H
#define TOOLS_CLI_PROGRESS_H

#include <chunkpoint/chunkpoint.h>

/* Call before starting an operation. From then on the first SIGINT, SIGTERM or SIGHUP cancels it,
 * and a second of the same kind ends the process at once. */
void catch_interrupts(void);

/* Waits until it has ended, and returns an exit status. `progress` gets the final figures. */
int await_operation(ckpt_progress *progress, ckpt_op *op, const char *doing);

#endif
