#include "engine/store/list.h"

#include "base/table.h"
#include "engine/pipeline/manifest_reader.h"

#include <inttypes.h>
#include <stdio.h>

int list_new(ckpt_list **out)
{
    *out = mem_alloc(1, sizeof **out);
    return *out ? CKPT_OK : CKPT_ENOMEM;
}

/* Fills in `info`, apart from its state and time of removal, and adds the item. */
static int publish(ckpt_list *list, struct list_item *one)
{
    const struct summary *facts = &one->said.facts;
    struct arena *memory = &list->memory;
    ckpt_info *info = &one->info;
    info->id = arena_strdup(memory, uid_hex(facts->id).text);
    info->run = one->said.run;
    info->step = facts->step;
    info->generation = facts->generation;
    info->world_size = facts->world_size;
    info->created_ms = facts->created_ms;
    info->logical_bytes = facts->logical_bytes;
    info->new_bytes = facts->new_bytes;
    info->metrics = facts->metrics.items;
    info->metric_count = facts->metrics.count;
    info->tags = one->said.tags.items;
    info->tag_count = one->said.tags.count;
    info->attachments = one->attachments.items;
    info->attachment_count = one->attachments.count;
    if (uid_is_set(facts->parent) &&
        !(info->parent = arena_strdup(memory, uid_hex(facts->parent).text)))
        return CKPT_ENOMEM;
    if (uid_is_set(facts->base) &&
        !(info->base = arena_format(memory, "%s@%s", facts->base_run, uid_hex(facts->base).text)))
        return CKPT_ENOMEM;
    return info->id ? VEC_PUSH(&list->checkpoints, *one) : CKPT_ENOMEM;
}

static int copy_labels(struct list_item *one, const struct run_state *run, struct arena *memory)
{
    struct uid id = one->said.facts.id;
    VEC(const char *) names = {0};
    int rc = CKPT_OK;
    VEC_EACH (each, &run->tags)
        if (rc == CKPT_OK && uid_equal(each->id, id))
            rc = VEC_PUSH(&names, each->name);
    size_t tags = names.count;
    VEC_EACH (each, &run->attachments)
        if (rc == CKPT_OK && checkpoint_exists(each) && uid_equal(each->facts.parent, id))
            rc = VEC_PUSH(&names, each->facts.attachment);
    const char **copies = arena_alloc(memory, names.count, sizeof *copies);
    for (size_t i = 0; copies && i < names.count; i++)
        if (!(copies[i] = arena_strdup(memory, names.items[i])))
            rc = CKPT_ENOMEM;
    if (copies) {
        one->said.tags = (struct label_list){copies, tags};
        one->attachments = (struct label_list){copies + tags, names.count - tags};
    }
    VEC_FREE(&names);
    return copies ? rc : CKPT_ENOMEM;
}

int list_add(ckpt_list *list, const struct run_state *run, const struct checkpoint_state *saved)
{
    struct list_item one = {
        .info = {.state = saved->state, .removed_ms = saved->removed_ms},
        .said = {.run = arena_strdup(&list->memory, run->name), .metadata = ""},
        .save = saved->held.save,
        .root = saved->root,
        .metadata_at = saved->metadata_at,
    };
    if (!one.said.run)
        return CKPT_ENOMEM;
    TRY(summary_copy(&one.said.facts, &saved->facts, &list->memory));
    TRY(copy_labels(&one, run, &list->memory));
    return publish(list, &one);
}

int metadata_read(const char **json, struct storage *io, uint64_t record_number, struct uid id,
                  struct uid save, struct arena *memory)
{
    *json = "";
    if (record_number == 0)
        return CKPT_OK;
    struct record change;
    struct buffer object = {0};
    struct manifest_reader stored = {0};
    int rc = log_read(&change, &object, io, record_number, NULL);
    if (rc == CKPT_OK && change.kind == RECORD_COMMIT && uid_equal(change.said.facts.id, id))
        *json = arena_strdup(memory, change.said.metadata);
    else if ((rc == CKPT_OK || rc == CKPT_ECORRUPT) &&
             (rc = manifest_reader_open(&stored, io, save, NULL, NULL)) == CKPT_OK)
        *json = arena_strdup(memory, stored.top.said.metadata);
    manifest_reader_close(&stored);
    record_free(&change);
    buffer_free(&object);
    return !*json ? CKPT_ENOMEM : rc == CKPT_ECORRUPT ? CKPT_OK : rc;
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
    arena_free(&list->memory);
    mem_free(list);
}

void list_item_encode(struct buffer *out, const struct list_item *one)
{
    struct description said = one->said;
    said.metadata = "";
    description_encode(out, &said);
    labels_encode(out, one->attachments);
    buffer_put_varint(out, one->info.state);
    buffer_put(out, &one->save, sizeof one->save);
    buffer_put(out, &one->root, sizeof one->root);
}

int list_decode(ckpt_list **out, const struct buffer *bytes)
{
    TRY(list_new(out));
    struct cursor in = cursor_over(bytes->data, bytes->size);
    struct list_item one = {0};
    description_decode(&in, &one.said, &(*out)->memory);
    one.attachments = labels_decode(&in, &(*out)->memory);
    one.info.state = (ckpt_state)cursor_varint(&in, CKPT_STATE_REMOVED);
    cursor_get(&in, &one.save, sizeof one.save);
    cursor_get(&in, &one.root, sizeof one.root);
    int rc = cursor_finish(&in);
    if (rc == CKPT_OK)
        rc = publish(*out, &one);
    if (rc != CKPT_OK) {
        ckpt_list_free(*out);
        *out = NULL;
    }
    return rc;
}

int list_item_find(const struct checkpoint_state **saved, struct state *now,
                   const struct list_item *one)
{
    struct run_state *run;
    TRY(state_find_run(&run, now, one->said.run));
    const struct checkpoint_state *found = run ? run_find(run, one->said.facts.id) : NULL;
    bool is_same = found && checkpoint_exists(found) && uid_equal(found->held.save, one->save);
    *saved = is_same ? found : NULL;
    return CKPT_OK;
}

int list_item_fail_gone(const struct list_item *one)
{
    return fail(CKPT_ENOTFOUND, "%s was removed or replaced while it was being read",
                list_item_label(one).text);
}

struct message_text list_item_label(const struct list_item *one)
{
    struct message_text label;
    const char *attachment = one->said.facts.attachment;
    snprintf(label.text, sizeof label.text, "%s%.100s%s%.170s@%" PRId64,
             *attachment ? "attachment \"" : "", attachment, *attachment ? "\" of " : "",
             one->said.run, one->said.facts.step);
    return label;
}

void list_item_add_cells(ckpt_table *table, const struct list_item *one)
{
    table_add_text(table, one->info.run);
    table_add_integer(table, one->info.step);
    table_add_text(table, one->info.id);
}
