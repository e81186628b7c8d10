/* Sending one share to a mirror, and making its parts those of the whole checkpoint. */
#include "engine/mirror/delivery.h"

#include "engine/pipeline/manifest_reader.h"
#include "engine/store/damage.h"
#include "engine/sync/missing_objects.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_NAMED = 16
};

int deliveries_list(ckpt_list *list, const struct run_state *run, struct uid checkpoint,
                    uint64_t before)
{
    VEC_EACH (attached, &run->attachments)
        if (attached->state == CKPT_STATE_LIVE && summary_is_share(&attached->summary) &&
            attached->references.since < before &&
            (!uid_is_set(checkpoint) || uid_equal(attached->summary.parent, checkpoint)))
            TRY(list_add(list, run, attached));
    return CKPT_OK;
}

struct run_query {
    const char *run;
    ckpt_list *delivered;
};

static int look_at_run(void *arg, struct state *state)
{
    const struct run_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->run));
    return deliveries_list(query->delivered, run, (struct uid){0}, UINT64_MAX);
}

int deliveries_read(ckpt_list **list, ckpt_store *mirror, const char *run,
                    const cancel_flag *cancel)
{
    ckpt_list_free(*list);
    TRY(list_new(list));
    return log_look(&mirror->log, look_at_run, &(struct run_query){run, *list}, cancel);
}

const struct list_item *deliveries_find(const ckpt_list *list, struct node_share share)
{
    VEC_EACH (item, &list->checkpoints)
        if (item->description.summary.share.index == share.index &&
            item->description.summary.share.count == share.count)
            return item;
    return NULL;
}

/* One that has lost a file is marked, so that its node's next drain sends it again. */
static int check_present(bool *present, ckpt_store *mirror, const struct list_item *delivery,
                         const cancel_flag *cancel)
{
    struct object_inventory inventory = {0};
    int rc = missing_objects_check(present, &inventory, mirror, delivery, cancel);
    object_inventory_free(&inventory);
    if (rc == CKPT_OK && !*present) {
        ckpt_error_set(CKPT_ECORRUPT, "some of its files are missing");
        damage_report(mirror, delivery, NULL, 0, true);
    }
    return rc;
}

/* Only its root has its tags, since an attachment takes none. */
static int check_labels(bool *is_current, ckpt_store *mirror, const struct list_item *delivery,
                        const struct description *share, const cancel_flag *cancel)
{
    struct manifest_reader manifest;
    int rc =
        manifest_reader_open(&manifest, mirror->storage, delivery->save, &delivery->root, cancel);
    struct label_list tags = manifest.root.description.tags;
    *is_current = rc == CKPT_OK && tags.count == share->tags.count &&
                  metrics_include(delivery->description.summary.metrics, share->summary.metrics);
    for (size_t i = 0; *is_current && i < tags.count; i++)
        *is_current = labels_contain(share->tags, tags.items[i]);
    manifest_reader_close(&manifest);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

struct delivery_query {
    const struct list_item *share;
    struct uid id;
    ckpt_list *delivered;
    struct uid earlier_save; /* under that id, whatever became of it */
};

static int look_at_deliveries(void *arg, struct state *state)
{
    struct delivery_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->share->description.run));
    const struct checkpoint_state *earlier = run_find(run, query->id);
    query->earlier_save = earlier ? earlier->references.save : (struct uid){0};
    query->delivered->checkpoints.count = 0;
    return deliveries_list(query->delivered, run, query->share->description.summary.id, UINT64_MAX);
}

/* It has no generation, so it fences nobody. */
static int send_as_attachment(const struct delivery_query *query, struct copier *copier,
                              struct meter *meter)
{
    const struct summary *summary = &query->share->description.summary;
    char name[32];
    snprintf(name, sizeof name, DELIVERED_SHARE "%" PRIu32, summary->share.index);
    struct summary delivered = {.id = query->id,
                                .parent = summary->id,
                                .share = summary->share,
                                .base_run = "",
                                .attachment = name,
                                .step = summary->step,
                                .world_size = summary->world_size,
                                .created_ms = clock_wall_ms(),
                                .metrics = summary->metrics};
    struct copy_options options = {.run = query->share->description.run,
                                   .base_run = "",
                                   .replaced_save = query->earlier_save,
                                   .restores = true,
                                   .as = &delivered};
    return copy_checkpoint(&(bool){false}, copier, query->share, &options, meter);
}

static int send_if_needed(struct delivery_query *query, struct copier *copier, struct meter *meter)
{
    struct store_log *log = &copier->to->log;
    TRY(log_look(log, look_at_deliveries, query, &meter->cancel));
    const struct list_item *own =
        deliveries_find(query->delivered, query->share->description.summary.share);
    bool present = false;
    TRY(own ? check_present(&present, copier->to, own, &meter->cancel) : CKPT_OK);
    TRY(present
            ? check_labels(&present, copier->to, own, &query->share->description, &meter->cancel)
            : CKPT_OK);
    TRY(present ? CKPT_OK : send_as_attachment(query, copier, meter));
    /* Of two nodes that finish together, at least one must see the other's. */
    TRY(log_confirm_end(log, &meter->cancel));
    return log_look_from(log, 0, look_at_deliveries, query, &meter->cancel);
}

int delivery_send(struct buffer *missing, struct copier *copier, const struct list_item *share,
                  struct meter *meter)
{
    const struct summary *summary = &share->description.summary;
    struct {
        struct uid checkpoint;
        uint64_t index;
    } seed = {summary->id, summary->share.index};
    struct checksum sum = checksum_of(&seed, sizeof seed);
    struct delivery_query query = {.share = share};
    memcpy(&query.id, &sum, sizeof query.id);
    TRY(list_new(&query.delivered));
    int rc = send_if_needed(&query, copier, meter);
    struct node_share other = {.count = summary->share.count};
    for (size_t named = 0; rc == CKPT_OK && other.index < other.count; other.index++) {
        if (deliveries_find(query.delivered, other) || named++ > MOST_NAMED)
            continue;
        buffer_printf(missing, "%s", named > 1 ? ", " : "");
        if (named > MOST_NAMED)
            buffer_printf(missing, "...");
        else
            buffer_printf(missing, "%" PRIu32, other.index + 1);
    }
    ckpt_list_free(query.delivered);
    return rc == CKPT_OK ? buffer_status(missing) : rc;
}

struct tag_merge {
    struct save_request *request;
    struct label_list delivered;
};

/* One that the mirror has on a later checkpoint stays there. */
static int merge_tags(void *arg, struct state *state)
{
    const struct tag_merge *merge = arg;
    struct description *description = &merge->request->description;
    const struct run_state *run;
    TRY(state_read_run(&run, state, description->run));
    const char **names =
        arena_alloc(merge->request->arena, description->tags.count + merge->delivered.count,
                    sizeof(const char *));
    TRY(names ? CKPT_OK : CKPT_ENOMEM);
    struct label_list all = {names, 0};
    for (size_t i = 0; i < description->tags.count; i++)
        names[all.count++] = description->tags.items[i];
    for (size_t i = 0; i < merge->delivered.count; i++) {
        const struct run_tag *there = run_find_tag(run, merge->delivered.items[i]);
        const struct checkpoint_state *holder = there ? run_find(run, there->id) : NULL;
        if (!labels_contain(all, merge->delivered.items[i]) &&
            !(holder && summary_is_after(&holder->summary, &description->summary)) &&
            !(names[all.count++] = arena_strdup(merge->request->arena, merge->delivered.items[i])))
            return CKPT_ENOMEM;
    }
    description->tags = all;
    return CKPT_OK;
}

int delivery_adopt(struct transaction *transaction, const struct list_item *delivery,
                   int lost_status)
{
    const cancel_flag *cancel = &transaction->meter->cancel;
    struct metric_set *metrics = &transaction->request.description.summary.metrics;
    struct metric_set merged = delivery->description.summary.metrics;
    TRY(metrics_merge(&merged, *metrics, transaction->request.arena));
    *metrics = merged;
    bool present;
    TRY(check_present(&present, transaction->store, delivery, cancel));
    if (!present)
        return fail(lost_status, "share %" PRIu32 " has lost files there: drain its node again",
                    delivery->description.summary.share.index + 1);
    struct manifest_reader manifest;
    int rc = manifest_reader_open_whole(&manifest, transaction->store->storage, delivery->save,
                                        &delivery->root, cancel);
    if (rc == CKPT_OK)
        rc = log_look_from(
            &transaction->store->log, 0, merge_tags,
            &(struct tag_merge){&transaction->request, manifest.root.description.tags}, cancel);
    for (size_t rank = 0; rc == CKPT_OK && rank < manifest.root.part_count; rank++)
        if (manifest.parts[rank])
            rc = transaction_offer_part(transaction, manifest.parts[rank]);
    manifest_reader_close(&manifest);
    return rc == CKPT_ECORRUPT ? damage_report(transaction->store, delivery, NULL, 0, true) : rc;
}
