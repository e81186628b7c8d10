/* Waiting for an operation: progress on a terminal, and a clean stop on Ctrl-C. */
#ifndef TOOLS_CLI_PROGRESS_H
#define TOOLS_CLI_PROGRESS_H

#include <chunkpoint/chunkpoint.h>

/* Call before starting an operation. From then on the first SIGINT, SIGTERM or SIGHUP cancels it,
 * and a second of the same kind ends the process at once. */
void catch_interrupts(void);

/* Waits until it has ended, and returns an exit status. `progress` gets the final figures. */
int await_operation(ckpt_progress *progress, ckpt_op *op, const char *doing);

/* Its two halves: the first returns the library's result, and the second the exit status for it. */
int follow_operation(ckpt_progress *progress, ckpt_op *op, const char *doing);
int check_outcome(int result);

double seconds_taken(const ckpt_progress *progress);

/* For waits of other kinds: */

enum {
    PROGRESS_POLL_MS = 100
};

/* The signal that was caught, or 0. */
int interrupting_signal(void);

/* `drawn` starts at 0. These do nothing unless standard error is a terminal. */
void progress_draw(int *drawn, const ckpt_progress *progress, const char *doing);
void progress_erase(int *drawn);

#endif
