/* Counting each checkpoint's shares, and merging what the disks say of its labels and of the run's
 * policy. What one disk has changed since the last census wins over what the others still have. */
#include "engine/nodes/tally.h"

#include <string.h>

struct counted_checkpoint {
    struct history_item item; /* as the history is to have it */
    bool exists, is_committed, is_whole_somewhere;
    bool *found; /* by share */
    uint32_t found_count;
    uint64_t balance, new_bytes, reach;
    struct nan_note nans;
};

/* Who has a tag. Of two moves the later wins, and in any other tie the later checkpoint. */
struct tag_holder {
    struct counted_checkpoint *checkpoint;
    enum {
        TAG_ON_A_DISK,
        TAG_AS_IN_HISTORY,
        TAG_MOVED
    } weight;
    int64_t at_ms; /* 0 for one that a held share came with */
};

struct counting {
    struct tally *tally;
    struct nodes *nodes;
    struct census_save *save;
    const struct run_state *before;
};

static struct counted_checkpoint *find(const struct tally *tally, struct uid id)
{
    return map_get(&tally->by_id, &id, sizeof id);
}

bool tally_has(const struct tally *tally, struct uid id)
{
    const struct counted_checkpoint *counted = find(tally, id);
    return counted && counted->exists;
}

static int count_share(struct tally *tally, struct counted_checkpoint *counted,
                       const struct summary *summary)
{
    struct node_share share = summary->share;
    counted->is_whole_somewhere |= !summary_is_share(summary);
    if (!summary_is_share(summary) || share.count != counted->item.description.summary.share.count)
        return CKPT_OK;
    if (!counted->found &&
        !(counted->found = arena_alloc(&tally->arena, share.count, sizeof(bool))))
        return CKPT_ENOMEM;
    if (counted->found[share.index])
        return CKPT_OK;
    counted->found[share.index] = true;
    counted->found_count++;
    counted->balance += share.balance;
    counted->new_bytes += summary->new_bytes;
    counted->reach = max_u64(counted->reach, summary->reach);
    return nan_note_merge(&counted->nans, &summary->nans, &tally->arena);
}

static int merge_metrics(const struct counting *counting, struct summary *merged,
                         const struct history_item *item)
{
    const struct checkpoint_state *before = run_find(counting->before, merged->id);
    struct metric_set metrics = item->description.summary.metrics;
    for (const ckpt_metric *metric = metrics.items;
         metric && metric < metrics.items + metrics.count; metric++) {
        bool is_news =
            item->is_edited && !(before && metrics_have(before->summary.metrics, metric));
        if (is_news || !metrics_find(merged->metrics, metric->name))
            TRY(metrics_merge(&merged->metrics, (struct metric_set){metric, 1},
                              &counting->tally->arena));
    }
    merged->best_only &= item->description.summary.best_only;
    return CKPT_OK;
}

static bool outweighs(const struct tag_holder *held, const struct tag_holder *claimed)
{
    if (held->weight != claimed->weight)
        return held->weight > claimed->weight;
    if (held->weight == TAG_MOVED && held->at_ms && claimed->at_ms && held->at_ms != claimed->at_ms)
        return held->at_ms > claimed->at_ms;
    return summary_is_after(&held->checkpoint->item.description.summary,
                            &claimed->checkpoint->item.description.summary);
}

static int claim_tag(const struct counting *counting, struct counted_checkpoint *counted,
                     const struct run_tag *tag, bool is_edited)
{
    struct tally *tally = counting->tally;
    const char *name = tag->name;
    const struct run_tag *before = run_find_tag(counting->before, name);
    struct tag_holder claimed = {counted, is_edited ? TAG_MOVED : TAG_ON_A_DISK, tag->at_ms};
    if (before && uid_equal(before->id, tag->id))
        claimed.weight = TAG_AS_IN_HISTORY;
    VEC_EACH (report, &tally->reports)
        if (run_tag_is_deleted(tag, &report->deleted_tags))
            return CKPT_OK;
    const struct tag_holder *held = map_get(&tally->tags, name, strlen(name));
    if (held && outweighs(held, &claimed))
        return CKPT_OK;
    held = arena_copy(&tally->arena, &claimed, sizeof claimed);
    return held ? map_put(&tally->tags, name, strlen(name), held) : CKPT_ENOMEM;
}

static int find_or_add(struct counted_checkpoint **out, const struct counting *counting,
                       const struct history_item *item)
{
    struct tally *tally = counting->tally;
    struct uid id = item->description.summary.id;
    struct counted_checkpoint *counted = *out = find(tally, id);
    if (!counted) {
        counted = *out = arena_alloc(&tally->arena, 1, sizeof *counted);
        TRY(counted ? VEC_PUSH(&tally->checkpoints, counted) : CKPT_ENOMEM);
        TRY(map_put(&tally->by_id, &id, sizeof id, counted));
    }
    if (counted->exists)
        return CKPT_OK;
    const struct checkpoint_state *before = run_find(counting->before, id);
    counted->item = *item;
    counted->item.description.tags = (struct label_list){0};
    if (before)
        counted->item.description.summary.metrics = before->summary.metrics;
    counted->exists = item->state != CKPT_STATE_REMOVED;
    return CKPT_OK;
}

static int count_item(const struct counting *counting, const struct history_item *item)
{
    struct counted_checkpoint *counted;
    TRY(find_or_add(&counted, counting, item));
    if (item->state == CKPT_STATE_REMOVED)
        return CKPT_OK;
    struct history_item *merged = &counted->item;
    counted->is_committed |= !item->is_held;
    merged->state = item->state == CKPT_STATE_DAMAGED ? item->state : merged->state;
    merged->is_base |= item->is_base;
    merged->has_diverged |= item->has_diverged;
    merged->part_count = merged->part_count ? merged->part_count : item->part_count;
    if (*item->description.metadata)
        merged->description.metadata = item->description.metadata;
    TRY(count_share(counting->tally, counted, &item->description.summary));
    return merge_metrics(counting, &merged->description.summary, item);
}

static bool has_every_share(const struct counted_checkpoint *counted)
{
    return counted->found && counted->found_count == counted->item.description.summary.share.count;
}

static bool is_whole(const struct counted_checkpoint *counted)
{
    return counted->is_whole_somewhere || (has_every_share(counted) && counted->balance == 0);
}

/* No node has committed it. If all that saved it are here, then it was never whole. */
static bool was_never_whole(const struct tally *tally, const struct counted_checkpoint *counted)
{
    const struct summary *summary = &counted->item.description.summary;
    if (!counted->exists || counted->is_committed || is_whole(counted))
        return false;
    size_t present = 0;
    VEC_EACH (report, &tally->reports)
        present += uid_equal(report->last_claim, summary->claim);
    return present >= summary->share.count || has_every_share(counted);
}

/* To leave out what the history has would remove it, and its job may still be writing it. */
static bool enters_history(const struct counting *counting,
                           const struct counted_checkpoint *counted)
{
    const struct census_save *save = counting->save;
    struct uid id = counted->item.description.summary.id;
    return (run_find(counting->before, id) || !was_never_whole(counting->tally, counted)) &&
           !(save && uid_equal(id, save->description->summary.id));
}

static int count_tags(const struct counting *counting, const struct history_report *report,
                      const struct history_item *item)
{
    struct counted_checkpoint *counted = find(counting->tally, item->description.summary.id);
    struct label_list tags = item->description.tags;
    for (size_t i = 0; i < tags.count && enters_history(counting, counted); i++) {
        struct run_tag tag = {.name = tags.items[i], .id = item->description.summary.id};
        VEC_EACH (timed, &report->tags)
            if (!item->is_held && strcmp(timed->name, tag.name) == 0)
                tag.at_ms = timed->at_ms;
        TRY(claim_tag(counting, counted, &tag, item->is_edited || item->is_held));
    }
    return CKPT_OK;
}

static int give_tags(struct tally *tally, const struct history_item *item)
{
    struct counted_checkpoint *counted = find(tally, item->description.summary.id);
    struct label_list *own = &counted->item.description.tags;
    for (size_t i = 0; i < item->description.tags.count; i++) {
        const char *name = item->description.tags.items[i];
        const struct tag_holder *held = map_get(&tally->tags, name, strlen(name));
        if (!held || held->checkpoint != counted || labels_contain(*own, name))
            continue;
        const char **grown = arena_alloc(&tally->arena, own->count + 1, sizeof *grown);
        TRY(grown ? CKPT_OK : CKPT_ENOMEM);
        for (size_t j = 0; j < own->count; j++)
            grown[j] = own->items[j];
        grown[own->count] = name;
        *own = (struct label_list){grown, own->count + 1};
    }
    return CKPT_OK;
}

static int count_all(const struct counting *counting)
{
    struct tally *tally = counting->tally;
    VEC_EACH (report, &tally->reports)
        VEC_EACH (item, &report->items)
            TRY(count_item(counting, item));
    for (size_t i = 0; i < ckpt_list_count(counting->nodes->delivered); i++) {
        const struct summary *summary =
            &counting->nodes->delivered->checkpoints.items[i].description.summary;
        if (tally_has(tally, summary->parent))
            TRY(count_share(tally, find(tally, summary->parent), summary));
    }
    VEC_EACH (report, &tally->reports)
        VEC_EACH (item, &report->items)
            TRY(count_tags(counting, report, item));
    VEC_EACH (report, &tally->reports)
        VEC_EACH (item, &report->items)
            TRY(give_tags(tally, item));
    return CKPT_OK;
}

static struct uid lineage_of(const struct history_report *report)
{
    struct uid lineage = {0};
    VEC_EACH (item, &report->items)
        if (item->state != CKPT_STATE_REMOVED && !item->is_held)
            lineage = item->description.summary.lineage;
    return lineage;
}

/* A job that never heard how its first save ended begins a second lineage. */
static bool has_lineage(const struct history_report *report, struct uid lineage)
{
    VEC_EACH (item, &report->items)
        if (item->state != CKPT_STATE_REMOVED &&
            uid_equal(item->description.summary.lineage, lineage))
            return true;
    return false;
}

/* Between disks that were saved for the job's mirror, that one's log decides. */
static int check_one_history(const struct tally *tally, const char *run)
{
    const struct history_report *first = NULL;
    VEC_EACH (report, &tally->reports)
        if (uid_is_set(lineage_of(report)) &&
            (!first || first->has_jobs_mirror > report->has_jobs_mirror))
            first = report;
    VEC_EACH (report, &tally->reports) {
        struct uid lineage = lineage_of(report);
        if (first && !first->has_jobs_mirror && uid_is_set(lineage) &&
            !has_lineage(first, lineage) && !has_lineage(report, lineage_of(first)))
            return fail(CKPT_ECONFLICT,
                        "%s and %s have runs \"%s\" that share no history: move away the folder "
                        "that is not this job's, or give the job a folder or a run name of its own",
                        first->node, report->node, run);
    }
    return CKPT_OK;
}

/* At first it is the policy of a disk that the latest job used. A person's later change,
 * on any disk, wins over that. */
static void choose_policy(struct history_report *merged, const struct counting *counting)
{
    const struct history_report *chosen = NULL;
    VEC_EACH (report, &counting->tally->reports) {
        merged->generation = max_u64(merged->generation, report->generation);
        if (!counting->nodes->has_census && report->has_policy &&
            (!chosen || report->generation > chosen->generation))
            chosen = report;
    }
    VEC_EACH (report, &counting->tally->reports)
        if (report->has_new_policy && (!chosen || report->policy_ms >= chosen->policy_ms))
            chosen = report;
    if (!chosen)
        return;
    merged->has_policy = true;
    merged->policy = chosen->policy;
    merged->has_job_policy = chosen->has_job_policy;
    merged->job_policy = chosen->job_policy;
}

static int compare_items(const void *a, const void *b)
{
    return summary_compare(&((const struct history_item *)a)->description.summary,
                           &((const struct history_item *)b)->description.summary);
}

static int list_merged(struct history_report *merged, const struct counting *counting)
{
    choose_policy(merged, counting);
    VEC_EACH (report, &counting->tally->reports)
        TRY(run_tags_copy(&merged->deleted_tags, &report->deleted_tags, &merged->arena));
    VEC_EACH (counted, &counting->tally->checkpoints) {
        struct history_item item = (*counted)->item;
        struct summary *summary = &item.description.summary;
        if (!enters_history(counting, *counted))
            continue;
        summary->new_bytes = (*counted)->found ? (*counted)->new_bytes : summary->new_bytes;
        summary->reach = max_u64(summary->reach, (*counted)->reach);
        summary->nans = (*counted)->found ? (*counted)->nans : summary->nans;
        if (is_whole(*counted) || !(*counted)->exists)
            summary->share = (struct node_share){0};
        TRY(VEC_PUSH(&merged->items, item));
    }
    VEC_SORT(&merged->items, compare_items);
    return CKPT_OK;
}

static void describe_save(struct census_save *save, const struct tally *tally)
{
    const struct counted_checkpoint *counted = find(tally, save->description->summary.id);
    VEC_EACH (report, &tally->reports)
        save->repeats &= report->repeats;
    if (!counted)
        return;
    save->is_whole = has_every_share(counted);
    save->is_balanced = counted->balance == 0;
    save->new_bytes = counted->new_bytes;
    save->reach = counted->reach;
    save->nans = counted->nans;
    save->metrics = counted->item.description.summary.metrics;
}

static int count_into_history(void *arg, struct state *state)
{
    struct counting *counting = arg;
    struct nodes *nodes = counting->nodes;
    TRY(state_read_run(&counting->before, state, nodes->run));
    TRY(count_all(counting));
    if (counting->save)
        describe_save(counting->save, counting->tally);
    struct history_report merged = {0};
    int rc = list_merged(&merged, counting);
    if (rc == CKPT_OK)
        rc = history_adopt(state, nodes->run, &merged, nodes->mirror != NULL);
    history_report_free(&merged);
    return rc;
}

int tally_reports(struct tally *tally, struct nodes *nodes, const struct buffer *by_rank,
                  struct census_save *save)
{
    for (uint32_t node = 0; node < nodes->map.count; node++) {
        TRY(VEC_PUSH(&tally->reports, (struct history_report){0}));
        TRY(history_report_decode(&tally->reports.items[node],
                                  &by_rank[*node_ranks(&nodes->map, node)]));
    }
    TRY(nodes->has_census ? CKPT_OK : check_one_history(tally, nodes->run));
    return log_look(&nodes->history->log, count_into_history,
                    &(struct counting){tally, nodes, save, NULL}, NULL);
}

void tally_free(struct tally *tally)
{
    VEC_EACH (report, &tally->reports)
        history_report_free(report);
    VEC_FREE(&tally->reports);
    VEC_FREE(&tally->checkpoints);
    map_free(&tally->by_id);
    map_free(&tally->tags);
    arena_free(&tally->arena);
}
