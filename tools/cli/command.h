/* What a command is, and what every command uses: its store, its checkpoint and its operation. */
#ifndef TOOLS_CLI_COMMAND_H
#define TOOLS_CLI_COMMAND_H

#include "tools/cli/failure.h"
#include "tools/cli/json.h"
#include "tools/cli/options.h"

#include <chunkpoint/bindings.h>

/* One run of a command. It owns the handles, which main releases, so commands may return early. */
struct invocation {
    const struct command_line *line;
    char **operands; /* an optional one that was not given is NULL */
    size_t operand_count;
    bool json;

    ckpt_store *store, *other_store;
    ckpt_checkpoint *checkpoint, *other_checkpoint;
    ckpt_import *import;
    ckpt_op *op;
    ckpt_table *table;
    ckpt_list *list;
    /* From pin_checkpoint: */
    const ckpt_info *info;
    char address[CKPT_MAX_LABEL_BYTES + 1 + CKPT_ID_SIZE];
};

struct command {
    const char *name;
    const char *operands; /* as help shows them */
    size_t fewest, most;
    option_set options; /* beside COMMON_OPTIONS */
    const char *summary, *details, *example;
    int (*run)(struct invocation *invocation);
};

extern const struct command import_command, export_command, attach_command;
extern const struct command ls_command, show_command, diff_command, du_command, sql_command;
extern const struct command metric_command, tag_command, rm_command, policy_command, prune_command;
extern const struct command gc_command, verify_command, repair_command, sync_command, drain_command,
    report_command;
extern const struct command completion_command, man_command;

/* `flags` and what the command line says about stores; and an existing store opened with those. */
int store_options(ckpt_store_options *options, const struct invocation *invocation, uint32_t flags);
int open_store(ckpt_store **store, const struct invocation *invocation, const char *address,
               uint32_t flags);
int open_or_create_store(struct invocation *invocation, const char *address);

/* Resolves an address into invocation->info, and into invocation->address as "RUN@ID", which goes
 * on naming that checkpoint while "latest" and "best" move. `flags` are those of
 * ckpt_store_resolve. */
int pin_checkpoint(struct invocation *invocation, const char *address, unsigned flags);

/* Opens the pinned checkpoint, or if a name is given that attachment, as invocation->checkpoint. */
int open_pinned(struct invocation *invocation, const char *attachment);

/* Reads the pinned checkpoint again after a change, with its metadata if JSON is wanted. */
int refresh_checkpoint(struct invocation *invocation);

/* Ends a command that changed the pinned checkpoint: prints it as JSON, or else a line of the form
 * "`what` RUN@STEP (ID)". */
int report_change(struct invocation *invocation, const char *what_format, ...)
    __attribute__((format(printf, 2, 3)));

/* Waits for the operation and prints its findings, which matter most when it has failed. */
int await_findings(ckpt_progress *progress, struct invocation *invocation, const char *doing);

/* The first in a dry run, and else the second. */
const char *would_or_did(const struct invocation *invocation, const char *would, const char *did);

const char *state_name(ckpt_state state);

/* Up to `most` of the tensors that hold NaN, or "". The caller frees it. */
char *describe_nans(const ckpt_info *info, size_t most);

/* NULL if the checkpoint lacks it. */
const ckpt_metric *find_metric(const ckpt_info *info, const char *name);

/* The members that describe a checkpoint, into an open object. */
void emit_checkpoint(struct emitter *emitter, const ckpt_info *info);

/* Prints the stores' warnings, closes the handles and waits for background cleanup. */
void invocation_end(struct invocation *invocation);

#endif
