/* Which checkpoints a policy keeps, and which are best. Pure functions of the log's state. */
#ifndef ENGINE_STATE_RETENTION_H
#define ENGINE_STATE_RETENTION_H

#include "engine/state/state.h"

struct ranked_checkpoint {
    const struct summary *summary;
    double value;
    double score; /* the value, negated if higher is better */
};

struct ranking {
    VEC_MEMBERS(struct ranked_checkpoint);
};

/* The run's whole checkpoints that a lowest or highest rule can rank, best first; ties go to the
 * earlier step. It holds at most the rule's count, unless that is 0. */
int retention_rank(struct ranking *out, const struct run_state *run, const ckpt_rule *rule);

/* Whether a new checkpoint with this value would be among those. */
int retention_would_rank(bool *would, const struct run_state *run, const ckpt_rule *rule,
                         double value, int64_t step);

enum keep_reason {
    KEPT_WITHOUT_POLICY = 1 << 0,
    KEPT_AS_LATEST = 1 << 1,
    KEPT_AS_TAGGED = 1 << 2,
    KEPT_AS_BASE = 1 << 3,
    KEPT_FOR_MIRROR = 1 << 4,
    KEPT_BEFORE_ROLLBACK = 1 << 5,
    KEPT_BEFORE_FEWER_PARTS = 1 << 6,
    KEPT_AS_DIVERGED = 1 << 7,
    KEPT_AS_SHARE = 1 << 8, /* until a whole checkpoint has passed its step */
    KEPT_AS_SPARE = 1 << 9,
    KEPT_AS_NEXT_SPARE = 1 << 10,
    KEPT_BEFORE_NAN = 1 << 11,
    KEPT_BEFORE_NON_FINITE = 1 << 12,
    KEPT_BY_RULE = 1 << 13
};

struct retention_decision {
    const struct summary *summary;
    bool takes_no_slot, awaits_mirror;
    unsigned reasons;                    /* none means remove */
    uint64_t rules[CKPT_MAX_RULES / 64]; /* a bit for each rule that keeps it */
};

struct retention_result {
    struct policy policy;
    VEC(struct retention_decision) decisions; /* oldest first */
    /* A metric that a best rule names and no checkpoint has ever had. It is probably a typing
     * mistake, so that rule keeps all that it might have ranked. One that a hold rule awaits is
     * merely late, and is not reported. */
    const char *unknown_metric;
    const char *non_finite_metric; /* for KEPT_BEFORE_NON_FINITE */
};

/* Evaluates the policy on the run as it is, or as it would be after `commit` if that is not NULL.
 * The result points into both. Free `decisions`, even after a failure. */
int retention_evaluate(struct retention_result *out, const struct state *state,
                       const struct run_state *run, const struct record *commit, int64_t now_ms);

/* Likewise, as if every share were whole. */
int retention_evaluate_shares(struct retention_result *out, const struct state *state,
                              const struct run_state *run, int64_t now_ms);

/* Whether no number of later saves would make the policy remove a checkpoint. */
bool retention_is_lasting(const struct state *state, const struct run_state *run,
                          const struct summary *summary);

/* Appends what keeps a checkpoint: "latest, keep-last 3". */
void retention_explain(struct buffer *out, const struct retention_result *result,
                       const struct retention_decision *decision);

#endif
