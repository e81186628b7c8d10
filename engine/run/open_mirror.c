/* Rank 0 checks the run against its mirror and starts copying. The other ranks join in if they all
 * see that mirror, which on node-local disks they must. */
#include "engine/run/open_mirror.h"

#include "engine/admin/mirror_link.h"
#include "engine/admin/remove_run.h"
#include "engine/ranks/signals.h"
#include "engine/sync/run_identity.h"

static bool may_write(const ckpt_run *run)
{
    return !(run->store->options.flags & CKPT_STORE_READ_ONLY);
}

/* A gather to one writer is meant to keep the others away from storage. */
static bool shares_sending(const ckpt_run *run)
{
    return run->group.comm.all_gather && run_is_job(run) &&
           (!run_gathers(run) || run->gather.writer_set.writers.count > 1);
}

static int look_for_hello(const ckpt_run *run)
{
    int rc = run->mirror_store ? signal_find_hello(run->mirror_store, run->token) : CKPT_ENOTFOUND;
    if (rc == CKPT_ENOTFOUND && run_has_nodes(run))
        rc = fail(CKPT_EINVAL,
                  "its mirror is not the one that rank 0 sees: give every rank the same "
                  "s3:// address, or the same path on a shared filesystem");
    return node_blame(run->store, rc);
}

/* The others' failure to find the hello means nothing unless it is still there after they looked.
 */
static int confirm_hello(bool *lost, ckpt_run *run)
{
    *lost = run->group.comm.rank == 0 &&
            signal_find_hello(run->mirror_store, run->token) == CKPT_ENOTFOUND;
    return group_any(&run->group, lost);
}

static int greet(bool *all, bool *hello_lost, ckpt_run *run, int status)
{
    struct group *group = &run->group;
    bool leads = group->comm.rank == 0;
    uint64_t greets =
        leads && status == CKPT_OK && run->mirror_store && may_write(run) && shares_sending(run);
    if (greets && (status = store_prepare_write(run->mirror_store, NULL)) == CKPT_OK)
        status = signal_put_hello(run->mirror_store, run->token);
    if (greets && status != CKPT_OK)
        error_prefix("the mirror");
    TRY(group_max(group, status, &greets));
    if (!greets)
        return CKPT_OK;
    struct failure result = {0};
    int own = leads || run_is_blind(run) ? CKPT_OK : look_for_hello(run);
    *all = failure_keep(&result, group_agree(group, own)) == CKPT_OK;
    if (result.status == CKPT_EINVAL)
        TRY(confirm_hello(hello_lost, run));
    if (leads)
        signal_remove(run->mirror_store, run->token, SIGNAL_HELLO);
    return run_has_nodes(run) || group->broken->status != CKPT_OK ? failure_raise(&result)
                                                                  : CKPT_OK;
}

/* Collective. Sets `*all` if the ranks that see the store are to send together. */
static int find_uploaders(bool *all, ckpt_run *run, int status)
{
    for (int attempt = 0; attempt < MOST_HELLOS; attempt++) {
        bool hello_lost = false;
        int rc = greet(all, &hello_lost, run, status);
        if (!hello_lost)
            return rc;
    }
    return signal_fail_deleted("the mirror");
}

static struct uploaders uploaders_of(const ckpt_run *run, bool all)
{
    const struct node_map *map = &run->nodes.map;
    struct uploaders uploaders = {
        .job = run->token, .rank = run->part_number, .count = all ? run->part_count : 1};
    uploaders.has_nodes = run_has_nodes(run);
    uploaders.place = uploaders.has_nodes ? map->place : uploaders.rank;
    uploaders.peers = uploaders.has_nodes ? node_size(map, map->index) : uploaders.count;
    return uploaders;
}

static int check_node(const ckpt_run *run)
{
    if (!run_has_nodes(run) || !run_leads_store(run) || !run->mirror_store)
        return CKPT_OK;
    int rc = run_identity_check(run->store, run->name, run->mirror_store, run->name, true, NULL);
    if (rc == CKPT_ECONFLICT)
        rc = fail(rc, "%s; or move this folder away, if it is another job's", ckpt_error_message());
    return node_blame(run->store, rc);
}

static int look_for_checkpoints(void *arg, struct state *state)
{
    ckpt_run *run = arg;
    const struct run_state *stored;
    TRY(state_read_run(&stored, state, run->name));
    return stored->checkpoints.count > 0 ? CKPT_EEXISTS : CKPT_OK;
}

/* A job that only finishes the copying must leave the address too, for `rm` and `drain`. */
static int link_if_saved_before(ckpt_run *run)
{
    int rc = log_look_from(&run->store->log, 0, look_for_checkpoints, run, NULL);
    if (rc != CKPT_EEXISTS)
        return rc;
    /* Opening alone must not shut the first release out of its store. */
    if (run->store->format == FORMAT_VERSION)
        mirror_link_write(run->store, run->name, store_address(run->mirror_store), NULL, 0);
    return CKPT_OK;
}

static int start(ckpt_run *run, bool all, const struct policy *policy)
{
    bool leads = run->group.comm.rank == 0;
    if (!run->mirror_store || run_is_blind(run) || !(leads || all))
        return CKPT_OK;
    struct mirror_setup setup = {run->store, run->mirror_store, run->history, run->name,
                                 uploaders_of(run, all)};
    if (may_write(run))
        TRY(mirror_start(&run->mirror, &setup, policy, run->job_policy.request.given));
    if (may_write(run) && run_leads_store(run))
        TRY(link_if_saved_before(run));
    if (!leads || !may_write(run))
        return CKPT_OK;
    TRY(standings_warn(run->history, run->mirror_store, run->name));
    return predecessors_read_mirror(&run->predecessors, run->history, run->mirror_store, run->name);
}

static int read_options(struct policy *policy, bool has_rules, ckpt_run *run,
                        const ckpt_run_options *options)
{
    if (!options->mirror)
        return has_rules ? fail(CKPT_EINVAL, "a mirror's policy was given without a mirror")
                         : CKPT_OK;
    TRY(copy_check_distinct(run->store, options->mirror));
    TRY(policy_copy(policy, options->mirror_rules, options->mirror_rule_count, &run->arena));
    run->mirror_store = store_retain(options->mirror);
    return check_node(run);
}

int run_follow_removal(ckpt_run *run)
{
    bool looks = run->options.mirror && run_leads_store(run) && !run_is_blind(run);
    int rc = looks ? remove_run_after_mirror(&(bool){false}, run->store, run->options.mirror,
                                             run->name, NULL)
                   : CKPT_OK;
    return group_agree(&run->group, rc);
}

int run_open_mirror(ckpt_run *run, const ckpt_run_options *options)
{
    bool has_rules =
        options->mirror_rule_count > 0 || (options->flags & CKPT_RUN_SET_MIRROR_POLICY);
    struct policy policy = {0};
    bool all = false;
    TRY(find_uploaders(&all, run, read_options(&policy, has_rules, run, options)));
    return group_agree(&run->group, start(run, all, has_rules ? &policy : NULL));
}
