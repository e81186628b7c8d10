/* Rank 0 begins the save in the job's history, and tells the others what it is. */
#include "engine/save/shares.h"

#include "engine/nodes/census.h"
#include "engine/nodes/spread.h"
#include "engine/run/resolve.h"
#include "engine/run/settle.h"

/* One that cannot be put together, or is gone, has nothing to lose, as on one disk. */
static int learn_predecessor(ckpt_run *run, size_t index, struct uid id)
{
    struct spread spread = {0};
    struct root root = {0};
    int rc = spread_open(&spread, &run->nodes, run->name, id, true);
    if (rc == CKPT_OK && spread.places && run->group.comm.rank == 0 &&
        root_decode(&root, &spread.root) == CKPT_OK)
        predecessors_learn(&run->predecessors, index, &root);
    root_free(&root);
    spread_close(&spread);
    return rc == CKPT_ECORRUPT || rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* Later saves know these from the job's own. */
static int catch_up(ckpt_run *run)
{
    struct uid ids[2] = {0};
    TRY(census_take(&run->nodes, CKPT_OK, NULL));
    if (run->group.comm.rank == 0)
        predecessors_list_unknown(ids, &run->predecessors, run->history, run->name);
    TRY(group_announce(&run->group, ids, sizeof ids));
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        TRY(uid_is_set(ids[i]) ? learn_predecessor(run, i, ids[i]) : CKPT_OK);
    return CKPT_OK;
}

/* The mirror may commit this save, and apply the policy, before the next census. */
static int take_in_edits(ckpt_run *run)
{
    bool is_due = false;
    TRY(run->mirror_store ? census_is_due(&is_due, &run->nodes) : CKPT_OK);
    return is_due ? settle_edits(run) : CKPT_OK;
}

static int look_at_admission(void *arg, struct state *state)
{
    struct record unused = {0};
    int rc = admit_begin(arg, state, &unused);
    record_free(&unused);
    return rc;
}

static int compose_begin(void *request, struct state *state, struct record *record)
{
    return admit_begin(request, state, record);
}

/* The mirror may commit the save before the history does, and must have the job's policy by then.
 */
static int compose_policy(void *arg, struct state *state, struct record *record)
{
    const struct save_request *request = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, request->description.run));
    return admit_policy_alone(request, run, record);
}

/* The history may lack a save whose outcome is unknown, and find it whole later. */
static void follow_unsettled(struct summary *summary, const struct summary *before)
{
    if (uid_equal(before->claim, summary->claim) && before->step == summary->step)
        summary->revision = (uint32_t)max_u64(summary->revision, before->revision + 1);
}

/* The begin comes last, since it raises the run's generation. */
static int admit(struct buffer *bytes, ckpt_run *run, struct save_request *request)
{
    request->policy_request = run->job_policy.request;
    TRY(resolve_base_for_nodes(run, request));
    TRY(log_look(&run->history->log, look_at_admission, request, NULL));
    TRY(predecessors_judge(&run->predecessors, run->history, request, &run->nodes.coverage));
    if (request->job.generation == 0)
        TRY(mirror_link(run->mirror, request->job.last));
    TRY(store_append(run->history, compose_policy, request, NULL));
    TRY(store_append(run->history, compose_begin, request, NULL));
    follow_unsettled(&request->description.summary, &run->unsettled.request.description.summary);
    description_encode(bytes, &request->description);
    buffer_put(bytes, &request->same_step, sizeof request->same_step);
    return CKPT_OK;
}

static int take_description(struct save_request *request, const struct buffer *bytes)
{
    struct cursor in = cursor_over(bytes->data, bytes->size);
    description_decode(&in, &request->description, request->arena);
    cursor_get(&in, &request->same_step, sizeof request->same_step);
    request->base_address = NULL;
    request_take_claim(request);
    return cursor_finish(&in);
}

static int remember(ckpt_save *save, const struct buffer *bytes)
{
    ckpt_run *run = save->run;
    struct save_request *request = &save->transaction.request;
    struct unsettled_save *unsettled = &run->unsettled;
    arena_free(&unsettled->arena);
    *unsettled = (struct unsettled_save){.request = *request, .submitted_us = save->submitted_us};
    unsettled->request.arena = &unsettled->arena;
    TRY(take_description(&unsettled->request, bytes));
    return take_description(request, bytes);
}

int shares_admit(ckpt_save *save)
{
    ckpt_run *run = save->run;
    struct group *group = &run->group;
    struct save_request *request = &save->transaction.request;
    TRY(coverage_check(&run->nodes.coverage, group, &save->plan));
    TRY(run->job.generation == 0 ? catch_up(run) : take_in_edits(run));
    struct buffer bytes = {0};
    int rc = group_broadcast(group, group->comm.rank == 0 ? admit(&bytes, run, request) : CKPT_OK,
                             &bytes);
    if (rc == CKPT_OK)
        rc = group_agree(group, remember(save, &bytes));
    buffer_free(&bytes);
    TRY(rc);
    if (run->job.generation == 0 && run->mirror_store) /* it tells every node of the policy */
        TRY(census_take(&run->nodes, CKPT_OK, NULL));
    run->job = request->job;
    mirror_claim(run->mirror, request);
    const struct node_map *map = &run->nodes.map;
    request->purpose = SAVE_FOR_SHARE;
    request->mirrored = (struct mirrored_run){0};
    request->description.summary.share = (struct node_share){
        .index = map->index, .count = map->count, .part_count = run->part_count};
    return CKPT_OK;
}
