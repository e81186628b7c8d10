/* A run's retention policy: checking, storing and naming its rules. */
#ifndef ENGINE_STATE_POLICY_H
#define ENGINE_STATE_POLICY_H

#include "engine/tensor/entry.h"

/* In its rules, `metric` is "" where there is none. */
struct policy {
    const ckpt_rule *rules;
    size_t count;
};

/* What a store records of its policy for a run, in case it is that run's mirror. */
enum policy_source {
    POLICY_UNSAID,
    POLICY_OWN,     /* a person set it here, or a job gave it for the mirror */
    POLICY_FOLLOWED /* it is the run's own, and changes with that */
};

/* Checks a caller's rules and copies them; one bad rule refuses all. */
int policy_copy(struct policy *out, const ckpt_rule *given, size_t count, struct arena *arena);
bool policy_equal(struct policy a, struct policy b);

bool rule_ranks(const ckpt_rule *rule);

/* The lowest or highest rule for a metric, or with NULL the first such rule; NULL if there is none.
 */
const ckpt_rule *policy_best_rule(struct policy policy, const char *metric);

/* Whether a rule keeps checkpoints until they have this metric. */
bool policy_holds_for(struct policy policy, const char *metric);

const char *rule_kind_name(ckpt_rule_kind kind);

/* As the command line spells it: "keep-last 3". */
struct message_text rule_label(const ckpt_rule *rule);

void policy_encode(struct buffer *out, struct policy policy);
struct policy policy_decode(struct cursor *in, struct arena *arena);

#endif
