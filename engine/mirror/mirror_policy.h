/* Which policy a run has in its mirror: the run's own, one that the job gives, or one that a person
 * has set there. The mirror records whether it follows the run's. Only one thread at a time may use
 * this. */
#ifndef ENGINE_MIRROR_MIRROR_POLICY_H
#define ENGINE_MIRROR_MIRROR_POLICY_H

#include "engine/store/store.h"

struct mirror_policy {
    ckpt_store *local, *remote;
    const char *run;
    enum {
        MIRROR_POLICY_STAYS,   /* as it is stored in the mirror */
        MIRROR_POLICY_FOLLOWS, /* the run's */
        MIRROR_POLICY_GIVEN    /* and not yet stored */
    } choice;
    struct policy own; /* what the mirror is to have again if it is wiped, unless it follows */
    struct policy job_policy;
    struct policy given; /* for the mirror, by the job */
    bool is_given;
    struct arena arena;
};

/* With the stores and the run set, reads both sides and decides. `given` may be NULL. Unless the
 * disk `is_current`, it takes on the policy that the mirror has followed from later jobs. */
int mirror_policy_choose(struct mirror_policy *policy, const struct policy *given,
                         struct policy job_policy, bool is_current);

/* Stores the policy in the mirror, or takes on one that a person has set there meanwhile. Only a
 * disk that `is_current` is followed. */
int mirror_policy_update(struct mirror_policy *policy, bool is_current, const cancel_flag *cancel);

#endif
