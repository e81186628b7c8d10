/* Removing a whole run, as pure functions of the log's state. */
#ifndef ENGINE_STATE_ERASURE_H
#define ENGINE_STATE_ERASURE_H

#include "engine/state/state.h"

/* The histories that a run has something of, and the last job that saved there. */
struct run_traces {
    VEC(struct uid) lineages;
    struct uid last_claim;
};

/* Adds to `out`. Free `lineages`, even after a failure. */
int run_traces_add(struct run_traces *out, const struct run_state *run);

/* How the store that has `run` erased one of those histories under that name, or NULL. */
const struct erased_history *erasure_find(const struct run_state *run,
                                          const struct run_traces *traces);

/* Fills in the record that erases a run, and with it the histories of `elsewhere`. */
int erasure_compose(struct record *record, const struct state *state, const struct run_state *run,
                    const struct run_traces *elsewhere);

/* The name of a run that has one of this run's checkpoints as a base, and that is not among the
 * `leaving`; or NULL. */
int erasure_find_dependant(const char **name, struct state *state, const struct run_state *run,
                           const struct label_list *leaving);

#endif
