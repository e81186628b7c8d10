/* Which policy a run has in its mirror: the run's own, one that the job gives, or one that a person
 * has set there. Only one thread at a time may use it. */
#ifndef ENGINE_SYNC_MIRROR_POLICY_H
#define ENGINE_SYNC_MIRROR_POLICY_H

#include "engine/store/store.h"

struct mirror_policy {
    ckpt_store *local, *remote;
    const char *run;
    enum {
        POLICY_STAYS,   /* as it is stored in the mirror */
        POLICY_FOLLOWS, /* the run's */
        POLICY_GIVEN    /* and not yet stored */
    } source;
    struct policy policy; /* what the mirror is to have, unless it follows */
    struct policy stored; /* what it was last seen to have */
    struct policy job_policy;
    struct policy given; /* for the mirror, by the job */
    bool is_given;
    struct arena arena; /* holds every policy that it has had, so other threads may keep one */
};

/* With the stores and the run set, reads both sides and decides. `given` may be NULL. */
int mirror_policy_choose(struct mirror_policy *policy, const struct policy *given,
                         struct policy job_policy);

/* Stores the policy in the mirror, or takes on one that a person has set there meanwhile. */
int mirror_policy_update(struct mirror_policy *policy, const cancel_flag *cancel);

#endif
