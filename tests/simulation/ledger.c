#include "tests/simulation/ledger.h"

#include <string.h>

static struct {
    struct manifest items[MOST_MANIFESTS];
    size_t count;
} manifests;

void ledger_begin(void)
{
    manifests.count = 0;
}

const struct manifest *ledger_at(size_t index)
{
    return index < manifests.count ? &manifests.items[index] : NULL;
}

const struct manifest *ledger_of_save(struct uid save)
{
    VEC_EACH (each, &manifests)
        if (uid_equal(each->save, save))
            return each;
    return NULL;
}

const struct manifest *ledger_of_request(const struct request *asked)
{
    VEC_EACH (each, &manifests)
        if (each->asked == asked)
            return each;
    return NULL;
}

const struct manifest *ledger_live(enum site where, struct uid id)
{
    VEC_EACH (each, &manifests)
        if (each->live && each->where == where && uid_equal(each->id, id))
            return each;
    return NULL;
}

static struct manifest *first_of(struct uid id)
{
    VEC_EACH (each, &manifests)
        if (uid_equal(each->id, id))
            return each;
    violation("the checkpoint %s was never saved", uid_hex(id).text);
}

const struct manifest *ledger_identify(const ckpt_info *info)
{
    const struct request *scored = request_with(info->metrics, info->metric_count);
    require(strcmp(uid_hex(scored->checkpoint).text, info->id) == 0,
            "%s has the metrics of other contents", info->id);
    const struct manifest *first = first_of(scored->checkpoint);
    require(info->step == first->asked->target.value &&
                run_number(info->run) == first->asked->target.run,
            "%s has another step than it was saved with", info->id);
    for (size_t i = 0; i < info->tag_count; i++)
        require(first->was_tagged[tag_number(info->tags[i])], "%s has the tag of other contents",
                info->id);
    return first;
}

static void add_chunks(struct manifest *added, const struct buffer *object)
{
    struct part listed;
    require(part_decode(&listed, object) == CKPT_OK, "%s", ckpt_error_message());
    for (const struct stored_piece *piece = listed.pieces;
         piece < listed.pieces + listed.piece_count; piece++) {
        for (const struct chunk *row = piece->chunks; row < piece->chunks + piece->chunk_count;
             row++) {
            require(added->chunk_count < COUNT_OF(added->chunks), "there are too many chunks");
            added->chunks[added->chunk_count++] =
                (struct extent){chunk_location(row), row->stored_size};
            added->reuses |= !uid_equal(row->pack.id.save, added->save);
        }
    }
    part_free(&listed);
}

/* A save takes the id of an earlier one only if it repeats it. */
static void claim(struct request *asked, struct manifest *added)
{
    const struct request *first = added->first->asked;
    require(memcmp(&asked->bytes, &first->bytes, sizeof first->bytes) == 0 &&
                asked->target.value == first->target.value && asked->base == first->base,
            "a save was taken for a repeat of other contents");
    asked->checkpoint = added->id;
    if (asked->tag >= 0)
        added->first->was_tagged[asked->tag] = true;
}

static void add_manifest(enum site where, const struct root *top, const struct process *sender)
{
    require(manifests.count < MOST_MANIFESTS, "there are too many manifests");
    const struct summary *facts = &top->said.facts;
    struct request *asked = request_with(facts->metrics.items, facts->metrics.count);
    struct manifest *added = &manifests.items[manifests.count++];
    *added = (struct manifest){.save = top->save,
                               .id = facts->id,
                               .asked = asked,
                               .order = {.generation = facts->generation,
                                         .step = facts->step,
                                         .revision = facts->revision},
                               .world_size = facts->world_size,
                               .part_count = (uint32_t)top->part_count,
                               .is_import = sender->job && sender->job->imports,
                               .where = where};
    added->first = first_of(facts->id);
    if (asked->kind == ASK_SAVE && !uid_is_set(asked->checkpoint))
        claim(asked, added);
    require(uid_equal(asked->checkpoint, added->id),
            "a manifest has the metrics of other contents");
    for (uint32_t rank = 0; rank < added->part_count; rank++) {
        const struct file *stored = site_find(where, key_of_part(top->save, rank).text);
        if (stored) /* a root that was delayed may arrive after its save is cleaned away */
            add_chunks(added, &stored->bytes);
    }
}

void ledger_see_root(enum site where, const struct buffer *object, const struct process *sender)
{
    struct root top;
    require(root_decode(&top, object) == CKPT_OK, "%s", ckpt_error_message());
    if (!ledger_of_save(top.save))
        add_manifest(where, &top, sender);
    root_free(&top);
}

void ledger_see_record(enum site where, const struct record *change)
{
    bool commits = change->kind == RECORD_COMMIT;
    VEC_EACH (each, &manifests) {
        if (commits && each->where == where && uid_equal(each->id, change->said.facts.id)) {
            each->live = uid_equal(each->save, change->save);
            each->committed_at = each->live ? change->number : each->committed_at;
        }
        for (size_t i = 0; each->where == where && i < change->id_count; i++) {
            if (!uid_equal(each->id, change->ids[i]))
                continue;
            if (commits || change->kind == RECORD_REMOVE) {
                each->live = false;
                each->first->was_removed[where] = true;
            }
            /* The model sees to it that somebody asked for these. */
            for (size_t j = 0; where == HOME && j < change->tags.count; j++)
                each->first->was_tagged[tag_number(change->tags.items[j])] = true;
        }
    }
}

bool manifest_needs(const struct manifest *stored, const char *key)
{
    struct save_object name = key_parse_save_object(key);
    for (size_t i = 0; name.kind == SAVE_PACK && i < stored->chunk_count; i++)
        if (memcmp(&stored->chunks[i].start.pack, &name.pack, sizeof name.pack) == 0)
            return true;
    return (name.kind == SAVE_ROOT || name.kind == SAVE_PART) &&
           uid_equal(stored->save, name.pack.save);
}

static bool is_good(enum site where, struct object_key key)
{
    const struct file *found = site_find(where, key.text);
    return found && !found->rotten;
}

bool manifest_is_whole(const struct manifest *stored, enum site where)
{
    bool whole = is_good(where, key_of_root(stored->save));
    for (uint32_t rank = 0; rank < stored->part_count; rank++)
        whole &= is_good(where, key_of_part(stored->save, rank));
    for (size_t i = 0; i < stored->chunk_count; i++)
        whole &= is_good(where, key_of_pack(stored->chunks[i].start.pack));
    return whole;
}

bool order_is_after(const struct summary *a, const struct summary *b)
{
    return a->generation != b->generation ? a->generation > b->generation
           : a->step != b->step           ? a->step > b->step
                                          : a->revision > b->revision;
}
