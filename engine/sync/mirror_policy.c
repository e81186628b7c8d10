#include "engine/sync/mirror_policy.h"

#include "engine/admin/stored_policy.h"

/* Until its first commit, a run on an empty disk has only the job's policy to follow. */
static struct policy followed_rules(const struct mirror_policy *own,
                                    const struct stored_policy *here)
{
    return here->has_checkpoints || here->rules.count > 0 ? here->rules : own->job_rules;
}

/* The mirror follows the run's policy unless it has another. Having checkpoints and no rule counts
 * as another: it is how a mirror keeps everything. */
int mirror_policy_choose(struct mirror_policy *own, const struct policy *given,
                         struct policy job_rules)
{
    struct stored_policy here, there;
    TRY(policy_copy(&own->job_rules, job_rules.rules, job_rules.count, &own->memory));
    TRY(stored_policy_read(&there, own->remote, own->run, &own->memory, NULL));
    TRY(stored_policy_read(&here, own->local, own->run, &own->memory, NULL));
    own->rules = own->stored = there.rules;
    if (given) {
        own->is_given = true;
        TRY(policy_copy(&own->given, given->rules, given->count, &own->memory));
        /* The same script, restarted, leaves a person's change alone. */
        bool repeats = there.has_job_rules && policy_equal(there.job_rules, *given);
        own->source = repeats ? POLICY_STAYS : POLICY_GIVEN;
        own->rules = repeats ? there.rules : own->given;
        return CKPT_OK;
    }
    bool follows = (there.rules.count == 0 && !there.has_checkpoints) ||
                   policy_equal(there.rules, followed_rules(own, &here));
    own->source = follows ? POLICY_FOLLOWS : POLICY_STAYS;
    return CKPT_OK;
}

static int note_stored(struct mirror_policy *own, struct policy stored, bool stays)
{
    if (!policy_equal(stored, own->stored))
        TRY(policy_copy(&own->stored, stored.rules, stored.count, &own->memory));
    if (stays) {
        own->source = POLICY_STAYS;
        own->rules = own->stored;
    }
    return CKPT_OK;
}

/* A mirror that lacks the run is new or has been wiped: nobody has changed its policy. */
static int reconcile(struct mirror_policy *own, const struct stored_policy *here,
                     const struct stored_policy *there)
{
    bool follows = own->source == POLICY_FOLLOWS;
    struct policy wanted = follows ? followed_rules(own, here) : own->rules;
    if (own->source != POLICY_GIVEN && policy_equal(there->rules, wanted))
        return note_stored(own, wanted, !follows);
    if (there->run_exists && own->source != POLICY_GIVEN &&
        !policy_equal(there->rules, own->stored))
        return note_stored(own, there->rules, true);
    TRY(stored_policy_write(own->remote, own->run, wanted, own->is_given ? &own->given : NULL));
    return note_stored(own, wanted, !follows);
}

int mirror_policy_update(struct mirror_policy *own, const cancel_flag *cancel)
{
    struct arena memory = {0};
    struct stored_policy here, there;
    int rc = stored_policy_read(&there, own->remote, own->run, &memory, cancel);
    if (rc == CKPT_OK)
        rc = stored_policy_read(&here, own->local, own->run, &memory, cancel);
    if (rc == CKPT_OK)
        rc = reconcile(own, &here, &there);
    arena_free(&memory);
    return rc;
}
