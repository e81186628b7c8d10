/* Making each node's report, and passing the reports and their result between the ranks. */
#include "engine/nodes/census.h"

#include "engine/mirror/delivery.h"
#include "engine/nodes/tally.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/store/damage_recheck.h"
#include "engine/store/lookup.h"

#include <string.h>

enum {
    MOST_REMOVED = 256 /* that a first census reports, for tracing descent and fallbacks */
};

struct census {
    struct nodes *nodes;
    struct census_save *save;
    struct history_report own;

    struct map known; /* the ids that the history had */
    struct history_report result;
};

static int look_at_history(void *arg, struct state *state)
{
    struct census *census = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, census->nodes->run));
    VEC_EACH (checkpoint, &run->checkpoints)
        TRY(map_mark(&census->known, &checkpoint->summary.id, sizeof(struct uid)));
    return CKPT_OK;
}

static bool is_known(const struct census *census, const struct history_item *item)
{
    return map_get(&census->known, &item->description.summary.id, sizeof(struct uid)) != NULL;
}

/* ---- One node's report ---- */

static int report_checkpoint(struct census *census, const struct state *state,
                             const struct run_state *run, const struct checkpoint_state *checkpoint)
{
    TRY(history_report_add(&census->own, state, run, checkpoint));
    census->own.items.items[census->own.items.count - 1].is_edited =
        nodes_see_edit(census->nodes, checkpoint);
    return CKPT_OK;
}

static int look_at_disk(void *arg, struct state *state)
{
    struct census *census = arg;
    struct nodes *nodes = census->nodes;
    struct history_report *own = &census->own;
    if (!census->save && !(store_ref_flags(nodes->disk, 0) & REF_FORCE))
        TRY(state_require_undamaged(state, "a job on several nodes, unless forced,"));
    const struct run_state *run;
    TRY(state_read_run(&run, state, nodes->run));
    TRY(history_report_run(own, run));
    TRY(run_tags_copy(&own->tags, &run->tags, &own->arena));
    own->policy_ms = run->policy_ms;
    own->has_new_policy = nodes_see_new_policy(nodes, run);
    own->has_jobs_mirror =
        nodes->mirror && run->mirror && strcmp(run->mirror, store_address(nodes->mirror)) == 0;
    size_t later = run->checkpoints.count;
    VEC_EACH (checkpoint, &run->checkpoints)
        if ((later-- <= MOST_REMOVED && !nodes->has_census) || checkpoint_exists(checkpoint))
            TRY(report_checkpoint(census, state, run, checkpoint));
    VEC_EACH (held, &run->held_saves)
        if (summary_is_share(&held->summary))
            TRY(report_checkpoint(census, state, run, held));
    nodes->counted_at = state->number;
    return CKPT_OK;
}

/* The log has neither the metadata, nor the number of a whole checkpoint's parts, nor the tags of a
 * held share. */
static int describe_from_root(struct history_item *item, struct census *census,
                              const struct list_item *stored)
{
    struct arena *arena = &census->own.arena;
    struct manifest_reader manifest;
    int rc = manifest_reader_open(&manifest, census->nodes->disk->storage, stored->save,
                                  &stored->root, NULL);
    const struct description *description = &manifest.root.description;
    item->part_count = rc == CKPT_OK ? (uint32_t)manifest.root.part_count : item->part_count;
    if (rc == CKPT_OK && !(item->description.metadata = arena_strdup(arena, description->metadata)))
        rc = CKPT_ENOMEM;
    if (rc == CKPT_OK && item->is_held)
        rc = tags_copy(&item->description.tags, description->tags.items, description->tags.count,
                       arena);
    manifest_reader_close(&manifest);
    item->state = rc == CKPT_ECORRUPT ? CKPT_STATE_DAMAGED : item->state;
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

static int complete_item(struct history_item *item, struct census *census)
{
    struct uid id = item->description.summary.id;
    if (item->state == CKPT_STATE_REMOVED || (is_known(census, item) && !item->is_held) ||
        (census->save && uid_equal(id, census->save->description->summary.id)))
        return CKPT_OK;
    ckpt_list *stored;
    int rc = list_stored(&stored, census->nodes->disk, census->nodes->run, id, NULL);
    if (rc == CKPT_OK && stored->checkpoints.count > 0)
        rc = describe_from_root(item, census, stored->checkpoints.items);
    ckpt_list_free(stored);
    return rc;
}

static int make_report(struct buffer *bytes, struct census *census)
{
    struct nodes *nodes = census->nodes;
    TRY(log_look(&nodes->history->log, look_at_history, census, NULL));
    if (nodes->map.place != 0)
        return CKPT_OK;
    TRY(log_look(&nodes->disk->log, look_at_disk, census, NULL));
    VEC_EACH (item, &census->own.items)
        TRY(complete_item(item, census));
    struct message_text node = node_label(nodes->disk);
    census->own.node = node.text;
    census->own.repeats = census->save && census->save->repeats;
    history_report_encode(bytes, &census->own);
    census->own.node = NULL;
    return CKPT_OK;
}

/* ---- Rank 0 ---- */

struct announcement {
    struct census *census;
    const struct tally *tally;
};

/* What is removed is named only while some disk has it. */
static int look_at_result(void *arg, struct state *state)
{
    const struct announcement *announcement = arg;
    struct census *census = announcement->census;
    struct history_report *result = &census->result;
    const struct run_state *run;
    TRY(state_read_run(&run, state, census->nodes->run));
    TRY(history_report_run(result, run));
    VEC_EACH (checkpoint, &run->checkpoints) {
        if (!checkpoint_exists(checkpoint) &&
            !tally_has(announcement->tally, checkpoint->summary.id))
            continue;
        TRY(history_report_add(result, state, run, checkpoint));
        struct history_item *item = &result->items.items[result->items.count - 1];
        if (checkpoint->metadata && !is_known(census, item) &&
            !(item->description.metadata = arena_strdup(&result->arena, checkpoint->metadata)))
            return CKPT_ENOMEM;
    }
    return CKPT_OK;
}

static int decide(struct buffer *bytes, struct census *census, struct tally *tally,
                  const struct buffer *by_rank)
{
    struct nodes *nodes = census->nodes;
    TRY(tally_reports(tally, nodes, by_rank, census->save));
    TRY(census->save ? census->save->decide(census->save->arg, census->save) : CKPT_OK);
    TRY(log_look(&nodes->history->log, look_at_result, &(struct announcement){census, tally},
                 NULL));
    history_report_encode(bytes, &census->result);
    return CKPT_OK;
}

/* ---- Together ---- */

static int adopt_result(void *arg, struct state *state)
{
    const struct census *census = arg;
    return history_adopt(state, census->nodes->run, &census->result, false);
}

static int take(struct census *census, int status, struct buffer *bytes)
{
    struct nodes *nodes = census->nodes;
    struct group *group = nodes->group;
    struct buffer *by_rank;
    struct tally tally = {0};
    status = status == CKPT_OK ? node_blame(nodes->disk, make_report(bytes, census)) : status;
    int rc = group_gather(&by_rank, group, status, bytes);
    bytes->size = 0;
    if (rc == CKPT_OK)
        rc = group_broadcast(group, by_rank ? decide(bytes, census, &tally, by_rank) : CKPT_OK,
                             bytes);
    tally_free(&tally);
    group_free_gathered(by_rank, group);
    TRY(rc);
    if (group->comm.rank != 0 && (rc = history_report_decode(&census->result, bytes)) == CKPT_OK)
        rc = log_look(&nodes->history->log, adopt_result, census, NULL);
    TRY(group_agree(group, rc));
    nodes->has_census = true;
    return CKPT_OK;
}

int census_take(struct nodes *nodes, int status, struct census_save *save)
{
    struct census census = {.nodes = nodes, .save = save};
    struct buffer bytes = {0};
    int rc = take(&census, status, &bytes);
    buffer_free(&bytes);
    history_report_free(&census.own);

    history_report_free(&census.result);
    map_free(&census.known);
    return rc;
}

struct edit_query {
    const struct nodes *nodes;
    uint64_t any;
};

static int look_for_edits(void *arg, struct state *state)
{
    struct edit_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->nodes->run));
    query->any = nodes_see_any_edit(query->nodes, run);
    return CKPT_OK;
}

int census_is_due(bool *is_due, struct nodes *nodes)
{
    struct edit_query query = {.nodes = nodes};
    int rc =
        nodes->map.place == 0 ? log_look(&nodes->disk->log, look_for_edits, &query, NULL) : CKPT_OK;
    TRY(group_max(nodes->group, node_blame(nodes->disk, rc), &query.any));
    *is_due = query.any;
    return CKPT_OK;
}

static int look_afresh(struct nodes *nodes)
{
    if (nodes->map.place == 0)
        TRY(node_blame(nodes->disk, damage_recheck_for(nodes->disk, nodes->run)));
    if (!nodes->mirror || nodes->group->comm.rank != 0)
        return CKPT_OK;
    int rc = deliveries_read(&nodes->delivered, nodes->mirror, nodes->run, NULL);
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror cannot be read");
}

int census_take_afresh(struct nodes *nodes)
{
    return census_take(nodes, look_afresh(nodes), NULL);
}
