/* The runs that a shell's pattern matches. A run's own name always means that run alone. */
#ifndef ENGINE_STATE_RUN_PATTERNS_H
#define ENGINE_STATE_RUN_PATTERNS_H

#include "engine/state/refs.h"

struct matched_runs {
    VEC_MEMBERS(struct run_state *);
};

/* By name. NULL matches every run, even if there is none. Otherwise no match gives CKPT_ENOTFOUND,
 * which lists the runs. Only those that match are opened. Free the result even after a failure. */
int runs_match(struct matched_runs *out, struct state *state, const char *pattern);

/* Refuses a pattern that matches some run, where a name that is no run's would make one. */
int runs_refuse_pattern(struct state *state, const char *name);

struct resolved_refs {
    VEC_MEMBERS(struct resolved_ref);
};

/* As refs_resolve, for each matching run that has the ref. Free the result even after a failure. */
int runs_resolve_each(struct resolved_refs *out, struct state *state, const char *address,
                      unsigned flags);

/* As refs_resolve, but a pattern before "best" gives the best checkpoint of all those runs. */
int runs_resolve(struct resolved_ref *out, struct state *state, const char *address,
                 unsigned flags);

#endif
