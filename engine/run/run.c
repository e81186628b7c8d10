/* The life of an open run, and its calls that neither save nor load. */
#include "engine/run/run.h"

#include "engine/run/mirror_status.h"
#include "engine/run/settle.h"
#include "engine/state/refs.h"
#include "engine/state/retention.h"
#include "engine/store/list.h"

#include <chunkpoint/bindings.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int run_check(const ckpt_run *run)
{
    REQUIRE(run);
    TRY(store_check(run->store));
    return run->closed ? fail(CKPT_EINVAL, "the run \"%s\" has been closed", run->name) : CKPT_OK;
}

int run_check_sees(const ckpt_run *run)
{
    TRY(run_check(run));
    return run_is_blind(run)
               ? fail(CKPT_EINVAL, "this rank cannot see the store: leave that call to rank 0")
               : CKPT_OK;
}

ckpt_run *run_retain(ckpt_run *run)
{
    run->references++;
    return run;
}

void run_release(ckpt_run *run)
{
    if (!run || --run->references > 0)
        return;
    read_back_cancel(&run->read_back);
    ckpt_list_free(run->mirrored_base);
    mirror_free(run->mirror);
    ckpt_store_close(run->mirror_store);
    nodes_free(&run->nodes);
    arena_free(&run->unsettled.arena);
    VEC_FREE(&run->signalled);
    map_free(&run->repaired);
    predecessors_free(&run->predecessors);
    arena_free(&run->job_policy.seen_memory);
    from_device_free(&run->from_device);
    workspace_free(&run->workspace);
    gather_state_free(&run->gather);
    replica_map_free(&run->map);
    group_free(&run->group);
    chunk_cache_free(&run->cache);
    arena_free(&run->arena);
    ckpt_store_close(run->store);
    mem_free(run);
}

int run_join(ckpt_run *run)
{
    settle_outcome(run, CKPT_FOREVER);
    if (!run->in_flight || !op_join(run->in_flight, CKPT_FOREVER) || !op_is_stuck(run->in_flight))
        return CKPT_OK;
    return op_take_unseen(run->in_flight);
}

int ckpt_run_wait(ckpt_run *run, int64_t timeout_ms)
{
    TRY(run_check(run));
    /* Once the ranks have heard of the outcome, each one's save is about to end. */
    bool is_collective = run->outcome_pending;
    if (!settle_outcome(run, timeout_ms) ||
        (run->in_flight && !op_join(run->in_flight, is_collective ? CKPT_FOREVER : timeout_ms)))
        return fail(CKPT_EPENDING, "the save is still running");
    if (!run->in_flight)
        return CKPT_OK;
    /* A stuck save still has the workspace, so it stays in flight and keeps the next from starting.
     */
    bool stuck = op_is_stuck(run->in_flight);
    int rc = op_take_unseen(run->in_flight);
    if (stuck)
        return rc == CKPT_OK ? ckpt_run_wait(run, timeout_ms) : rc;
    op_release(run->in_flight);
    run->in_flight = NULL;
    return rc;
}

int ckpt_run_close(ckpt_run *run)
{
    if (!run || run->store->owner != getpid())
        return CKPT_OK;
    struct failure result = {0};
    failure_keep(&result, ckpt_run_wait(run, CKPT_FOREVER));
    /* A node's ranks close an NCCL communicator together, and rank 0 may wait longest for the
     * mirror. Ranks on node-local disks go on talking until that is done. */
    if (!run_has_nodes(run))
        window_close(&run->gather.window);
    failure_keep(&result, mirror_await_at_close(run));
    if (run_has_nodes(run))
        window_close(&run->gather.window);
    mirror_stop(run->mirror);
    run->closed = true;
    if (run->in_flight) {
        op_release(run->in_flight);
    } else { /* a checkpoint that is still open should not keep these */
        read_back_cancel(&run->read_back);
        from_device_close(&run->from_device);
        workspace_free(&run->workspace);
    }
    run_release(run);
    return failure_raise(&result);
}

int ckpt_run_role(ckpt_role *role, ckpt_run *run)
{
    REQUIRE(role);
    TRY(run_check(run));
    const ckpt_comm *comm = &run->group.comm;
    const struct rank_list *writers = &run->gather.writer_set.writers;
    ckpt_role own = {
        .writers = run_gathers(run) ? (uint32_t)writers->count : comm->world_size,
        .blind_ranks = comm->world_size - run->part_count,
        .writes = !run_gathers(run) || rank_list_find(writers, comm->rank) < writers->count,
        .is_blind = run_is_blind(run),
        .nodes = run_has_nodes(run) ? run->nodes.map.count : 1,
        .node = run->nodes.map.index,
    };
    return options_fill(role, &own, sizeof own, "ckpt_role");
}

int ckpt_run_fence(ckpt_run *run, void *device_stream)
{
    TRY(run_check(run));
    return from_device_fence(&run->from_device, COPIES_ALL_QUEUED, device_stream);
}

int ckpt_run_agree(ckpt_run *run, int status)
{
    TRY(run_check(run));
    return group_agree(&run->group, status);
}

int ckpt_run_vote(unsigned *wanted, ckpt_run *run, int status)
{
    REQUIRE(wanted);
    TRY(run_check(run));
    uint64_t any = *wanted != 0;
    TRY(group_max(&run->group, status, &any));
    *wanted = (unsigned)any;
    return CKPT_OK;
}

void ckpt_run_request_save(ckpt_run *run)
{
    if (run)
        run->requested = true;
}

int ckpt_run_due(unsigned *due, ckpt_run *run, int64_t step)
{
    REQUIRE(due);
    TRY(run_check(run));
    const ckpt_run_options *cadence = &run->options;
    bool wanted =
        run->requested || (cadence->every_steps > 0 && step % cadence->every_steps == 0) ||
        (cadence->every_ms > 0 && clock_steady_ms() - run->saved_at_ms >= cadence->every_ms);
    TRY(group_any(&run->group, &wanted));
    if (run_has_nodes(run))
        settle_outcome(run, 0);
    *due = wanted;
    return CKPT_OK;
}

struct rank_query {
    const ckpt_run *run;
    const char *metric;
    double value;
    int64_t step;
    bool ranks;
    char ranked_by[CKPT_MAX_LABEL_BYTES + 1];
};

static int look_at_ranking(void *arg, struct state *state)
{
    struct rank_query *query = arg;
    struct run_state *stored;
    TRY(state_find_run(&stored, state, query->run->name));
    struct record next = {0};
    admit_policy(&query->run->job_policy.request, stored, &next);
    struct policy policy = next.sets_policy || !stored ? next.policy : stored->policy;
    const ckpt_rule *rule;
    TRY(refs_best_rule(&rule, stored, policy, query->metric));
    snprintf(query->ranked_by, sizeof query->ranked_by, "%s", rule->metric);
    return retention_would_rank(&query->ranks, stored, rule, query->value, query->step);
}

/* A save in flight can only make the best harder to enter, so only a yes has to wait for it. */
static int rank_on_one_disk(struct rank_query *query, ckpt_run *run)
{
    for (int pass = 0; group_leads(&run->group) && pass < 2; pass++) {
        bool settled = !run->in_flight || op_join(run->in_flight, pass == 0 ? 0 : CKPT_FOREVER);
        TRY(log_look(&run->store->log, look_at_ranking, query, NULL));
        if (settled || !query->ranks)
            break;
    }
    return CKPT_OK;
}

/* Likewise for a metric that only another node's disk has so far. */
static int rank_on_nodes(struct rank_query *query, ckpt_run *run)
{
    bool leads = group_leads(&run->group);
    int rc = leads ? log_look(&run->history->log, look_at_ranking, query, NULL) : CKPT_OK;
    uint64_t ranks = query->ranks;
    TRY(group_max(&run->group, rc, &ranks));
    if (ranks && run->outcome_pending)
        settle_outcome(run, CKPT_FOREVER);
    else if (ranks)
        TRY(settle_edits(run));
    return leads ? log_look(&run->history->log, look_at_ranking, query, NULL) : CKPT_OK;
}

int ckpt_run_would_be_best(unsigned *best, ckpt_run *run, const char *metric, double value,
                           int64_t step)
{
    REQUIRE(best);
    TRY(run_check(run));
    struct rank_query query = {.run = run, .metric = metric, .value = value, .step = step};
    int rc = run_has_nodes(run) ? rank_on_nodes(&query, run) : rank_on_one_disk(&query, run);
    /* After a resume on an empty disk, the best so far are in the mirror alone. */
    if (rc == CKPT_OK && query.ranks && run->mirror)
        query.ranks = mirror_would_rank(run->mirror, query.ranked_by, value, step);
    TRY(group_agree(&run->group, rc));
    TRY(group_any(&run->group, &query.ranks));
    *best = query.ranks;
    return CKPT_OK;
}
