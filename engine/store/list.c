/* Building, encoding and freeing lists of checkpoints. */
#include "engine/store/list.h"

#include "base/table.h"
#include "engine/store/metadata.h"

#include <inttypes.h>
#include <stdio.h>

int list_new(ckpt_list **out)
{
    *out = mem_alloc(1, sizeof **out);
    return *out ? CKPT_OK : CKPT_ENOMEM;
}

/* Fills in `info`, apart from its state and time of removal, and adds the item. */
static int publish(ckpt_list *list, struct list_item *item)
{
    const struct summary *summary = &item->description.summary;
    struct arena *arena = &list->arena;
    ckpt_info *info = &item->info;
    info->id = arena_strdup(arena, uid_hex(summary->id).text);
    info->run = item->description.run;
    info->step = summary->step;
    info->generation = summary->generation;
    info->world_size = summary->world_size;
    info->created_ms = summary->created_ms;
    info->logical_bytes = summary->logical_bytes;
    info->new_bytes = summary->new_bytes;
    info->share = summary->share.index;
    info->share_count = summary->share.count;
    info->nan_count = summary->nans.is_known ? (int64_t)summary->nans.count : -1;
    info->nan_tensors = summary->nans.names;
    info->nan_tensor_count = summary->nans.name_count;
    info->metrics = summary->metrics.items;
    info->metric_count = summary->metrics.count;
    info->tags = item->description.tags.items;
    info->tag_count = item->description.tags.count;
    info->attachments = item->attachments.items;
    info->attachment_count = item->attachments.count;
    if (uid_is_set(summary->parent) &&
        !(info->parent = arena_strdup(arena, uid_hex(summary->parent).text)))
        return CKPT_ENOMEM;
    if (uid_is_set(summary->base) && !(info->base = arena_format(arena, "%s@%s", summary->base_run,
                                                                 uid_hex(summary->base).text)))
        return CKPT_ENOMEM;
    return info->id ? VEC_PUSH(&list->checkpoints, *item) : CKPT_ENOMEM;
}

static int copy_labels(struct list_item *item, const struct run_state *run, struct arena *arena)
{
    struct uid id = item->description.summary.id;
    VEC(const char *) names = {0};
    int rc = CKPT_OK;
    VEC_EACH (tag, &run->tags)
        if (rc == CKPT_OK && uid_equal(tag->id, id))
            rc = VEC_PUSH(&names, tag->name);
    size_t tags = names.count;
    VEC_EACH (checkpoint, &run->attachments)
        if (rc == CKPT_OK && checkpoint_exists(checkpoint) &&
            !is_hidden_attachment(&checkpoint->summary) &&
            uid_equal(checkpoint->summary.parent, id))
            rc = VEC_PUSH(&names, checkpoint->summary.attachment);
    const char **copies = arena_alloc(arena, names.count, sizeof *copies);
    for (size_t i = 0; copies && i < names.count; i++)
        if (!(copies[i] = arena_strdup(arena, names.items[i])))
            rc = CKPT_ENOMEM;
    if (copies) {
        item->description.tags = (struct label_list){copies, tags};
        item->attachments = (struct label_list){copies + tags, names.count - tags};
    }
    VEC_FREE(&names);
    return copies ? rc : CKPT_ENOMEM;
}

int list_add(ckpt_list *list, const struct run_state *run,
             const struct checkpoint_state *checkpoint)
{
    struct list_item item = {
        .info = {.state = checkpoint->state, .removed_ms = checkpoint->removed_ms},
        .description = {.run = arena_strdup(&list->arena, run->name), .metadata = ""},
        .save = checkpoint->references.save,
        .root = checkpoint->root,
        .metadata_at = checkpoint->metadata_at,
        .is_held = checkpoint->references.since == 0,
        .has_diverged = checkpoint->has_diverged,
    };
    if (checkpoint->metadata)
        item.description.metadata = arena_strdup(&list->arena, checkpoint->metadata);
    if (!item.description.run || !item.description.metadata)
        return CKPT_ENOMEM;
    TRY(summary_copy(&item.description.summary, &checkpoint->summary, &list->arena));
    TRY(copy_labels(&item, run, &list->arena));
    return publish(list, &item);
}

int list_item_read_metadata(struct list_item *item, ckpt_store *store, struct arena *arena)
{
    struct description *description = &item->description;
    TRY(metadata_read(&description->metadata, store,
                      (struct metadata_place){description->run, &description->summary, item->save,
                                              item->metadata_at},
                      arena));
    item->info.metadata = *description->metadata ? description->metadata : NULL;
    return CKPT_OK;
}

size_t ckpt_list_count(const ckpt_list *list)
{
    return list ? list->checkpoints.count : 0;
}

const ckpt_info *ckpt_list_get(const ckpt_list *list, size_t index)
{
    return index < ckpt_list_count(list) ? &list->checkpoints.items[index].info : NULL;
}

void ckpt_list_free(ckpt_list *list)
{
    if (!list)
        return;
    ckpt_list_free(list->merged);
    VEC_FREE(&list->checkpoints);
    arena_free(&list->arena);
    mem_free(list);
}

void list_item_encode(struct buffer *out, const struct list_item *item)
{
    struct description description = item->description;
    description.metadata = "";
    description_encode(out, &description);
    labels_encode(out, item->attachments);
    buffer_put_varint(out, item->info.state);
    buffer_put(out, &item->save, sizeof item->save);
    buffer_put(out, &item->root, sizeof item->root);
}

int list_decode(ckpt_list **out, const struct buffer *bytes)
{
    TRY(list_new(out));
    struct cursor in = cursor_over(bytes->data, bytes->size);
    struct list_item item = {0};
    description_decode(&in, &item.description, &(*out)->arena);
    item.attachments = labels_decode(&in, &(*out)->arena);
    item.info.state = (ckpt_state)cursor_varint(&in, CKPT_STATE_REMOVED);
    cursor_get(&in, &item.save, sizeof item.save);
    cursor_get(&in, &item.root, sizeof item.root);
    int rc = cursor_finish(&in);
    if (rc == CKPT_OK)
        rc = publish(*out, &item);
    if (rc != CKPT_OK) {
        ckpt_list_free(*out);
        *out = NULL;
    }
    return rc;
}

int list_item_find(const struct checkpoint_state **checkpoint, struct state *state,
                   const struct list_item *item)
{
    struct run_state *run;
    TRY(state_find_run(&run, state, item->description.run));
    const struct checkpoint_state *found = run ? run_find(run, item->description.summary.id) : NULL;
    bool is_same =
        found && checkpoint_exists(found) && uid_equal(found->references.save, item->save);
    *checkpoint = is_same ? found : NULL;
    return CKPT_OK;
}

int list_item_fail_gone(const struct list_item *item)
{
    return fail(CKPT_ENOTFOUND, "%s was removed or replaced while it was being read",
                list_item_label(item).text);
}

int list_item_fail_share(const struct list_item *item)
{
    return fail(CKPT_EINVAL,
                "%s was saved by %" PRIu32 " nodes, and not all of their shares are here: use the "
                "run's mirror, or resume in a job on all those nodes, or put the shares together "
                "by running "
                "`chunkpoint drain` on each, with --to if there is no mirror",
                list_item_label(item).text, item->description.summary.share.count);
}

struct message_text list_item_label(const struct list_item *item)
{
    struct message_text label;
    const char *attachment = item->description.summary.attachment;
    snprintf(label.text, sizeof label.text, "%s%.100s%s%.170s@%" PRId64,
             *attachment ? "attachment \"" : "", attachment, *attachment ? "\" of " : "",
             item->description.run, item->description.summary.step);
    return label;
}

void list_item_add_cells(ckpt_table *table, const struct list_item *item)
{
    table_add_text(table, item->info.run);
    table_add_integer(table, item->info.step);
    table_add_text(table, item->info.id);
}
