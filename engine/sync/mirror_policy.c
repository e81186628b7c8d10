/* Choosing a mirror's retention policy, and keeping the stored one in step with that choice. */
#include "engine/sync/mirror_policy.h"

#include "engine/admin/stored_policy.h"

/* Until its first commit, a run on an empty disk has only the job's policy to follow. */
static struct policy followed_rules(const struct mirror_policy *policy,
                                    const struct stored_policy *here)
{
    return here->has_checkpoints || here->policy.count > 0 ? here->policy : policy->job_policy;
}

/* The mirror follows the run's policy unless it has another. Having checkpoints and no rule counts
 * as another: it is how a mirror keeps everything. */
int mirror_policy_choose(struct mirror_policy *policy, const struct policy *given,
                         struct policy job_policy)
{
    struct stored_policy here, there;
    TRY(policy_copy(&policy->job_policy, job_policy.rules, job_policy.count, &policy->arena));
    TRY(stored_policy_read(&there, policy->remote, policy->run, &policy->arena, NULL));
    TRY(stored_policy_read(&here, policy->local, policy->run, &policy->arena, NULL));
    policy->policy = policy->stored = there.policy;
    if (given) {
        policy->is_given = true;
        TRY(policy_copy(&policy->given, given->rules, given->count, &policy->arena));
        /* The same script, restarted, leaves a person's change alone. */
        bool repeats = there.has_job_policy && policy_equal(there.job_policy, *given);
        policy->source = repeats ? POLICY_STAYS : POLICY_GIVEN;
        policy->policy = repeats ? there.policy : policy->given;
        return CKPT_OK;
    }
    bool follows = (there.policy.count == 0 && !there.has_checkpoints) ||
                   policy_equal(there.policy, followed_rules(policy, &here));
    policy->source = follows ? POLICY_FOLLOWS : POLICY_STAYS;
    return CKPT_OK;
}

static int note_stored(struct mirror_policy *policy, struct policy stored, bool stays)
{
    if (!policy_equal(stored, policy->stored))
        TRY(policy_copy(&policy->stored, stored.rules, stored.count, &policy->arena));
    if (stays) {
        policy->source = POLICY_STAYS;
        policy->policy = policy->stored;
    }
    return CKPT_OK;
}

/* A mirror that lacks the run is new or has been wiped: nobody has changed its policy. */
static int reconcile(struct mirror_policy *policy, const struct stored_policy *here,
                     const struct stored_policy *there)
{
    bool follows = policy->source == POLICY_FOLLOWS;
    struct policy wanted = follows ? followed_rules(policy, here) : policy->policy;
    if (policy->source != POLICY_GIVEN && policy_equal(there->policy, wanted))
        return note_stored(policy, wanted, !follows);
    if (there->run_exists && policy->source != POLICY_GIVEN &&
        !policy_equal(there->policy, policy->stored))
        return note_stored(policy, there->policy, true);
    TRY(stored_policy_write(policy->remote, policy->run, wanted,
                            policy->is_given ? &policy->given : NULL));
    return note_stored(policy, wanted, !follows);
}

int mirror_policy_update(struct mirror_policy *policy, const cancel_flag *cancel)
{
    struct arena arena = {0};
    struct stored_policy here, there;
    int rc = stored_policy_read(&there, policy->remote, policy->run, &arena, cancel);
    if (rc == CKPT_OK)
        rc = stored_policy_read(&here, policy->local, policy->run, &arena, cancel);
    if (rc == CKPT_OK)
        rc = reconcile(policy, &here, &there);
    arena_free(&arena);
    return rc;
}
