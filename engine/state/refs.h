/* Finding the run and checkpoint that an address names. A miss says what there is instead. */
#ifndef ENGINE_STATE_REFS_H
#define ENGINE_STATE_REFS_H

#include "engine/state/state.h"

enum {
    REF_REMOVED_TOO = 1 << 0,   /* a step or an id may name a removed checkpoint */
    REF_FORCE = 1 << 1,         /* answer "latest", "best" and tags from a damaged log */
    REF_HELD_SHARE_TOO = 1 << 2 /* an id may name a share that is held */
};

/* Both last until the state next changes. */
struct resolved_ref {
    struct run_state *run;
    struct checkpoint_state *checkpoint;
    double score;  /* for "best": lower is better, whichever way the rule goes */
    bool in_doubt; /* for a step: the log is damaged, and may hide a later save of it */
};

/* The run that an address names. One that is too long is cut short, and is then still too long. */
struct run_name {
    char text[CKPT_MAX_LABEL_BYTES + 2];
};

struct run_name refs_run_name(const char *address);

/* Whether some run's name fits a shell's pattern. */
bool refs_matches_some(const struct state *state, const char *pattern);

/* CKPT_ENOTFOUND if there is no such run. */
int refs_find_run(struct run_state **run, struct state *state, const char *name);
int refs_resolve(struct resolved_ref *out, struct state *state, const char *address,
                 unsigned flags);

/* The run's held save that an address names by its step or id, or NULL. */
const struct checkpoint_state *refs_find_held(const struct run_state *run, const char *address);
bool refs_names_save(const char *address, const struct summary *summary, struct uid save);

/* Replaces the checkpoint that was resolved by its attachment of this name. */
int refs_find_attachment(struct resolved_ref *resolved, const char *name);

/* The run's lowest or highest rule for a metric, or with NULL its first one. `run` may be NULL. */
int refs_best_rule(const ckpt_rule **rule, const struct run_state *run, struct policy policy,
                   const char *metric);

/* What a ref that starts with "best" ranks a run by. The rule may point into `metric`. */
struct best_ref {
    ckpt_rule rule;
    char metric[CKPT_MAX_LABEL_BYTES + 8];
};

int refs_parse_best(struct best_ref *out, const struct run_state *run, const char *ref);

/* Appends " (metrics: ...)", with those of the runs and those that are `arriving`. */
void refs_list_metrics(struct buffer *out, const struct run_state *const *runs, size_t count,
                       struct metric_set arriving);

/* CKPT_ENOTFOUND, saying "RUN@REF problem" and listing the run's steps and tags. */
int refs_fail_unknown(const struct run_state *run, const char *ref, const char *problem);

/* Appends the warning about a best rule whose metric no checkpoint has. It lists the run's metrics
 * and those that are `arriving` with a commit. */
void refs_explain_unknown_metric(struct buffer *out, const struct run_state *run,
                                 const char *metric, struct metric_set arriving);

/* Whether an address means "latest". */
bool refs_is_latest(const char *address);
bool refs_is_best(const char *address);

#endif
