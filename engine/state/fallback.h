/* Fallbacks: checkpoints that every retention policy keeps while newer ones look worse, because a
 * metric or a tensor turned NaN, the run was rolled back, later saves lack some of the state, or
 * two jobs went different ways.
 *
 * They are found in the run's whole history, removed checkpoints included. So one that a person
 * removes is still the one that is found, and no older checkpoint takes its place. */
#ifndef ENGINE_STATE_FALLBACK_H
#define ENGINE_STATE_FALLBACK_H

#include "engine/manifest/summary.h"

/* A checkpoint of the history, with the numbers of the records that added and removed it. */
struct past_checkpoint {
    const struct summary *summary;
    uint64_t since, until; /* `until` is 0 while it exists */
    bool has_diverged;
};

/* In the run's order. */
struct run_history {
    VEC_MEMBERS(struct past_checkpoint);
};

/* An id for each cause, or none. */
struct fallbacks {
    struct uid before_non_finite; /* a metric has turned NaN or infinite, and has stayed so */
    struct uid
        before_nan[2]; /* more tensors have held NaN ever since: the first and the last time */
    struct uid before_rollback; /* the run went back, and has yet to pass this step */
    struct uid before_fewer_parts;
    struct uid diverged; /* the end of a line that the mirror has not gone on with */
    const char *metric;  /* the one that is not finite */
};

int fallbacks_find(struct fallbacks *out, const struct run_history *history);

#endif
