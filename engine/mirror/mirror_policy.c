/* Choosing a mirror's retention policy, and keeping the stored one in step with that choice. */
#include "engine/mirror/mirror_policy.h"

#include "engine/admin/stored_policy.h"

/* Until its first commit, a run on an empty disk has only the job's policy to follow. */
static struct policy followed_rules(const struct mirror_policy *policy,
                                    const struct stored_policy *here)
{
    return here->has_checkpoints || here->policy.count > 0 ? here->policy : policy->job_policy;
}

static const struct policy *job_rules_of(const struct stored_policy *stored)
{
    return stored->has_job_policy ? &stored->job_policy : NULL;
}

/* One that was filled by a sync, or by the first release, does not say. It follows unless it has
 * another policy. Having checkpoints and no rule counts as another: it then keeps everything. */
static bool follows(const struct mirror_policy *policy, const struct stored_policy *here,
                    const struct stored_policy *there)
{
    if (there->source != POLICY_UNSAID)
        return there->source == POLICY_FOLLOWED;
    return (there->policy.count == 0 && !there->has_checkpoints) ||
           policy_equal(there->policy, followed_rules(policy, here));
}

int mirror_policy_choose(struct mirror_policy *policy, const struct policy *given,
                         struct policy job_policy, bool is_current)
{
    struct stored_policy here, there;
    TRY(policy_copy(&policy->job_policy, job_policy.rules, job_policy.count, &policy->arena));
    TRY(stored_policy_read(&there, policy->remote, policy->run, &policy->arena, NULL));
    TRY(stored_policy_read(&here, policy->local, policy->run, &policy->arena, NULL));
    policy->own = there.policy;
    policy->choice = follows(policy, &here, &there) ? MIRROR_POLICY_FOLLOWS : MIRROR_POLICY_STAYS;
    if (given) {
        policy->is_given = true;
        TRY(policy_copy(&policy->given, given->rules, given->count, &policy->arena));
        /* The same script, restarted, leaves a person's change alone. */
        bool repeats = there.source != POLICY_FOLLOWED && there.has_job_policy &&
                       policy_equal(there.job_policy, *given);
        policy->choice = repeats ? MIRROR_POLICY_STAYS : MIRROR_POLICY_GIVEN;
        policy->own = repeats ? there.policy : policy->given;
    }
    /* A mirror that has never heard of a job's policy is behind the disk that has. */
    bool is_behind = here.has_job_policy && !there.has_job_policy;
    if ((is_current && here.has_policy) || is_behind || there.source != POLICY_FOLLOWED ||
        policy_equal(here.policy, there.policy))
        return CKPT_OK;
    return stored_policy_write(policy->local, policy->run, there.policy, job_rules_of(&there),
                               POLICY_UNSAID);
}

static int take_as_own(struct mirror_policy *policy, struct policy stored)
{
    policy->choice = MIRROR_POLICY_STAYS;
    return policy_equal(stored, policy->own)
               ? CKPT_OK
               : policy_copy(&policy->own, stored.rules, stored.count, &policy->arena);
}

static int follow(struct mirror_policy *policy, const struct stored_policy *here,
                  const struct stored_policy *there)
{
    struct policy wanted = followed_rules(policy, here);
    const struct policy *job_rules = job_rules_of(here);
    if (!here->has_policy && wanted.count == 0 && there->source == POLICY_FOLLOWED)
        return CKPT_OK; /* a disk that has been told of none has no word on it */
    if (there->source == POLICY_FOLLOWED && policy_equal(there->policy, wanted) &&
        (!job_rules || policy_equal(there->job_policy, *job_rules)))
        return CKPT_OK;
    return stored_policy_follow(policy->remote, policy->run, wanted, job_rules, there);
}

/* A mirror that has no policy is new or has been wiped: nobody has changed it. */
static int reconcile(struct mirror_policy *policy, const struct stored_policy *here,
                     const struct stored_policy *there, bool is_current)
{
    if (policy->choice == MIRROR_POLICY_FOLLOWS && there->source != POLICY_OWN)
        return is_current ? follow(policy, here, there) : CKPT_OK;
    if (policy->choice != MIRROR_POLICY_GIVEN && (there->has_policy || there->has_checkpoints))
        return take_as_own(policy, there->policy);
    TRY(stored_policy_write(policy->remote, policy->run, policy->own,
                            policy->is_given ? &policy->given : NULL, POLICY_OWN));
    return take_as_own(policy, policy->own);
}

int mirror_policy_update(struct mirror_policy *policy, bool is_current, const cancel_flag *cancel)
{
    struct arena arena = {0};
    struct stored_policy here, there;
    int rc = stored_policy_read(&there, policy->remote, policy->run, &arena, cancel);
    if (rc == CKPT_OK)
        rc = stored_policy_read(&here, policy->local, policy->run, &arena, cancel);
    if (rc == CKPT_OK)
        rc = reconcile(policy, &here, &there, is_current);
    arena_free(&arena);
    return rc;
}
