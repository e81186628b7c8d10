/* Hands work that needs PyTorch to the Python package, which runs as a child process. The child
 * prints nothing: its progress, warnings, failure and result come back here, so that a command
 * looks the same whichever language did the work. The other end is chunkpoint/_command.py. */
#ifndef TOOLS_CLI_PYTHON_H
#define TOOLS_CLI_PYTHON_H

#include "tools/cli/command.h"

#include <jansson.h>

/* Set the first three members and leave the rest zero. */
struct python_job {
    const char *name;    /* in the table of _command.py */
    const char *doing;   /* for the progress line: "Importing" */
    const char *purpose; /* goes before "needs ...": "reading model.pt" */
    char **arguments;
    size_t count;
    uint64_t elapsed_us; /* once it has run, with the interpreter's start */
    bool is_unavailable; /* it failed for want of a Python that can do it */
};

/* Each adds one named argument, and a name may repeat. A NULL text adds nothing. */
void python_text(struct python_job *job, const char *name, const char *text);
void python_number(struct python_job *job, const char *name, int64_t number);

/* Adds every value of a repeatable flag. */
void python_flag_values(struct python_job *job, const char *name,
                        const struct invocation *invocation, enum option_id id);

/* Runs the job, frees its arguments and returns an exit status. The flags that open_store reads
 * are passed along. On success `*result` is what the job's function returned, for json_decref. */
int python_run(json_t **result, const struct invocation *invocation, struct python_job *job);

#endif
