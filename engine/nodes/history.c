/* Encoding reports, and applying one to the job's history. */
#include "engine/nodes/history.h"

static void encode_item(struct buffer *out, const struct history_item *item)
{
    description_encode(out, &item->description);
    const uint64_t numbers[] = {item->part_count, item->state,        item->is_held,
                                item->is_base,    item->has_diverged, item->is_edited};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        buffer_put_varint(out, numbers[i]);
}

static void decode_item(struct cursor *in, struct history_item *item, struct arena *arena)
{
    description_decode(in, &item->description, arena);
    item->part_count = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
    item->state = (ckpt_state)cursor_varint(in, CKPT_STATE_REMOVED);
    item->is_held = cursor_varint(in, 1);
    item->is_base = cursor_varint(in, 1);
    item->has_diverged = cursor_varint(in, 1);
    item->is_edited = cursor_varint(in, 1);
}

void history_report_encode(struct buffer *out, const struct history_report *report)
{
    const uint64_t numbers[] = {report->generation,         report->has_policy,
                                report->has_job_policy,     report->has_new_policy,
                                report->has_jobs_mirror,    report->repeats,
                                (uint64_t)report->policy_ms};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        buffer_put_varint(out, numbers[i]);
    policy_encode(out, report->policy);
    policy_encode(out, report->job_policy);
    buffer_put_text(out, report->node);
    buffer_put(out, &report->last_claim, sizeof report->last_claim);
    run_tags_encode(out, &report->tags);
    run_tags_encode(out, &report->deleted_tags);
    VEC_EACH (item, &report->items)
        encode_item(out, item);
}

int history_report_decode(struct history_report *out, const struct buffer *bytes)
{
    TRY(buffer_status(bytes));
    struct cursor in = cursor_over(bytes->data, bytes->size);
    out->generation = cursor_varint(&in, INT64_MAX);
    out->has_policy = cursor_varint(&in, 1);
    out->has_job_policy = cursor_varint(&in, 1);
    out->has_new_policy = cursor_varint(&in, 1);
    out->has_jobs_mirror = cursor_varint(&in, 1);
    out->repeats = cursor_varint(&in, 1);
    out->policy_ms = (int64_t)cursor_varint(&in, INT64_MAX);
    out->policy = policy_decode(&in, &out->arena);
    out->job_policy = policy_decode(&in, &out->arena);
    out->node = cursor_text(&in, &out->arena);
    cursor_get(&in, &out->last_claim, sizeof out->last_claim);
    TRY(run_tags_decode(&in, &out->tags, &out->arena));
    TRY(run_tags_decode(&in, &out->deleted_tags, &out->arena));
    while (in.left > 0 && in.status == CKPT_OK) {
        TRY(VEC_RESERVE(&out->items, 1));
        decode_item(&in, &out->items.items[out->items.count++], &out->arena);
    }
    return cursor_finish(&in);
}

void history_report_free(struct history_report *report)
{
    VEC_FREE(&report->items);
    VEC_FREE(&report->tags);
    VEC_FREE(&report->deleted_tags);
    arena_free(&report->arena);
    *report = (struct history_report){0};
}

int history_report_run(struct history_report *report, const struct run_state *run)
{
    report->generation = run->generation;
    report->has_policy = run->has_policy;
    report->has_job_policy = run->job_policy_state == JOB_POLICY_KNOWN;
    if (run->claims.count > 0)
        report->last_claim = run->claims.items[run->claims.count - 1].claim;
    TRY(run_tags_copy(&report->deleted_tags, &run->deleted_tags, &report->arena));
    TRY(policy_copy(&report->policy, run->policy.rules, run->policy.count, &report->arena));
    return policy_copy(&report->job_policy, run->job_policy.rules, run->job_policy.count,
                       &report->arena);
}

int history_report_add(struct history_report *report, const struct state *state,
                       const struct run_state *run, const struct checkpoint_state *checkpoint)
{
    struct history_item item = {.description = {.run = "", .metadata = ""},
                                .part_count = checkpoint->summary.share.part_count,
                                .state = checkpoint->state,
                                .is_held = checkpoint->references.since == 0,
                                .is_base = state_is_base(state, checkpoint->summary.id),
                                .has_diverged = checkpoint->has_diverged};
    TRY(summary_copy(&item.description.summary, &checkpoint->summary, &report->arena));
    TRY(run_tags_of(&item.description.tags, run, checkpoint->summary.id, &report->arena));
    return VEC_PUSH(&report->items, item);
}

/* ---- Adopting ---- */

static int apply(struct state *state, const char *run, struct record record)
{
    record.run = run;
    record.number = ++state->number;
    record.time_ms = record.time_ms ? record.time_ms : clock_wall_ms();
    return state_apply_unlogged(state, &record);
}

int history_annotate(struct checkpoint_state *checkpoint, const char *metadata, uint32_t part_count)
{
    checkpoint->metadata_at = 0;
    if (part_count > 0)
        checkpoint->summary.share.part_count = part_count;
    if (!*metadata || checkpoint->metadata || !checkpoint_exists(checkpoint))
        return CKPT_OK;
    checkpoint->metadata = mem_strdup(metadata);
    return checkpoint->metadata ? CKPT_OK : CKPT_ENOMEM;
}

static int adopt_labels(struct state *state, struct run_state *run, struct uid id,
                        const struct description *description)
{
    for (size_t i = run->tags.count; i-- > 0;) {
        struct run_tag tag = run->tags.items[i];
        if (uid_equal(tag.id, id) && !labels_contain(description->tags, tag.name))
            TRY(apply(
                state, run->name,
                (struct record){
                    .kind = RECORD_UPDATE, .ids = &id, .id_count = 1, .untags = {&tag.name, 1}}));
    }
    struct record update = {.ids = &id, .id_count = 1};
    return run_compose_labels(&update, run, run_find(run, id), description)
               ? apply(state, run->name, update)
               : CKPT_OK;
}

static int remove_id(struct state *state, const char *run, struct uid id)
{
    return apply(state, run, (struct record){.kind = RECORD_REMOVE, .ids = &id, .id_count = 1});
}

static int adopt_item(struct state *state, struct run_state *run, const struct history_item *item,
                      bool awaits_mirror)
{
    const struct summary *summary = &item->description.summary;
    if (!run_find(run, summary->id))
        TRY(apply(state, run->name,
                  (struct record){.kind = RECORD_COMMIT,
                                  .save = summary->id,
                                  .description = item->description,
                                  .awaits_mirror = awaits_mirror}));
    struct checkpoint_state *checkpoint = run_find(run, summary->id);
    TRY(history_annotate(checkpoint, item->description.metadata, item->part_count));
    if (!checkpoint_exists(checkpoint))
        return CKPT_OK;
    if (item->state == CKPT_STATE_REMOVED)
        return remove_id(state, run->name, summary->id);
    checkpoint->state = item->state;
    checkpoint->has_diverged |= item->has_diverged;
    checkpoint->summary.share.index = summary->share.index;
    checkpoint->summary.share.count = summary->share.count;
    /* It stands for a checkpoint of another run, which the history does not have. */
    for (size_t i = state->bases.count; i-- > 0;)
        if (uid_equal(state->bases.items[i].user, summary->id) &&
            uid_equal(state->bases.items[i].base, summary->id))
            state->bases.items[i] = state->bases.items[--state->bases.count];
    if (item->is_base)
        TRY(VEC_PUSH(&state->bases, (struct base_use){summary->id, summary->id}));
    return adopt_labels(state, run, summary->id, &item->description);
}

static int adopt_items(struct state *state, struct run_state *run,
                       const struct history_report *report, bool awaits_mirror, struct map *listed)
{
    VEC_EACH (item, &report->items) {
        TRY(adopt_item(state, run, item, awaits_mirror));
        TRY(map_mark(listed, &item->description.summary.id, sizeof(struct uid)));
    }
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint_exists(checkpoint) &&
            !map_get(listed, &checkpoint->summary.id, sizeof(struct uid)))
            TRY(remove_id(state, run->name, checkpoint->summary.id));
    return CKPT_OK;
}

/* With their own times, by which the disks and the mirror judge them. */
static int adopt_deletions(struct state *state, struct run_state *run,
                           const struct run_tags *deleted)
{
    VEC_EACH (deletion, deleted) {
        struct uid id = deletion->id;
        if (run_find(run, id) && !run_find_tag(run, deletion->name) &&
            !run_tag_is_deleted(deletion, &run->deleted_tags))
            TRY(apply(state, run->name,
                      (struct record){.kind = RECORD_UPDATE,
                                      .time_ms = deletion->at_ms,
                                      .ids = &id,
                                      .id_count = 1,
                                      .untags = {&deletion->name, 1}}));
    }
    return CKPT_OK;
}

int history_adopt(struct state *state, const char *name, const struct history_report *report,
                  bool awaits_mirror)
{
    const struct run_state *before;
    TRY(state_read_run(&before, state, name));
    struct record policy = {0};
    run_compose_policy(&policy, before, report->has_policy ? &report->policy : NULL,
                       report->has_job_policy ? &report->job_policy : NULL);
    state->swept = state->number; /* it has no objects to clean up */
    TRY(apply(state, name, policy));
    struct run_state *run;
    TRY(state_find_run(&run, state, name));
    run->generation = max_u64(run->generation, report->generation);
    struct map listed = {0};
    int rc = adopt_items(state, run, report, awaits_mirror, &listed);
    map_free(&listed);
    return rc == CKPT_OK ? adopt_deletions(state, run, &report->deleted_tags) : rc;
}
