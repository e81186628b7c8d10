#include "tests/simulation/ledger.h"

#include "tests/simulation/tally.h"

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
    VEC_EACH (manifest, &manifests)
        if (uid_equal(manifest->save, save))
            return manifest;
    return NULL;
}

const struct manifest *ledger_of_request(const struct request *request)
{
    VEC_EACH (manifest, &manifests)
        if (manifest->request == request)
            return manifest;
    return NULL;
}

const struct manifest *ledger_live(enum site where, struct uid id)
{
    VEC_EACH (manifest, &manifests)
        if (manifest->live && manifest->where == where && uid_equal(manifest->id, id))
            return manifest;
    return NULL;
}

static struct manifest *first_of(struct uid id)
{
    VEC_EACH (manifest, &manifests)
        if (uid_equal(manifest->id, id))
            return manifest;
    violation("the checkpoint %s was never saved", uid_hex(id).text);
}

const struct manifest *ledger_identify(const ckpt_info *info)
{
    const struct request *scored = request_with(info->metrics, info->metric_count);
    require(strcmp(uid_hex(scored->checkpoint).text, info->id) == 0,
            "%s has the metrics of other contents", info->id);
    const struct manifest *first = first_of(scored->checkpoint);
    require(info->step == first->request->target.value &&
                run_number(info->run) == first->request->target.run,
            "%s has another step than it was saved with", info->id);
    for (size_t i = 0; i < info->tag_count; i++)
        require(first->was_tagged[tag_number(info->tags[i])], "%s has the tag of other contents",
                info->id);
    return first;
}

static void add_links(struct manifest *added, const struct chunk *chunk)
{
    tally(CHAIN, chunk->chain != NULL);
    for (size_t i = 0; i < chunk_link_count(chunk); i++) {
        const struct chunk *link = chunk_link(chunk, i);
        require(added->chunk_count < COUNT_OF(added->chunks), "there are too many chunks");
        added->chunks[added->chunk_count++] =
            (struct extent){chunk_location(link), link->stored_size};
        added->reuses |= !uid_equal(link->pack.id.save, added->save);
    }
}

static void add_chunks(struct manifest *added, const struct buffer *object)
{
    struct part part;
    require(part_decode(&part, object) == CKPT_OK, "%s", ckpt_error_message());
    for (const struct stored_piece *piece = part.pieces; piece < part.pieces + part.piece_count;
         piece++) {
        for (const struct chunk *chunk = piece->chunks; chunk < piece->chunks + piece->chunk_count;
             chunk++)
            add_links(added, chunk);
    }
    part_free(&part);
}

/* A save takes the id of an earlier one only if it repeats it. */
static void claim(struct request *request, struct manifest *added)
{
    const struct request *first = added->first->request;
    require(memcmp(&request->bytes, &first->bytes, sizeof first->bytes) == 0 &&
                request->target.value == first->target.value && request->base == first->base,
            "a save was taken for a repeat of other contents");
    request->checkpoint = added->id;
    if (request->tag >= 0)
        added->first->was_tagged[request->tag] = true;
}

static void add_manifest(enum site where, const struct root *root, const struct process *sender)
{
    require(manifests.count < MOST_MANIFESTS, "there are too many manifests");
    const struct summary *summary = &root->description.summary;
    struct request *request = request_with(summary->metrics.items, summary->metrics.count);
    struct manifest *added = &manifests.items[manifests.count++];
    *added = (struct manifest){.save = root->save,
                               .id = summary->id,
                               .request = request,
                               .order = {.generation = summary->generation,
                                         .step = summary->step,
                                         .revision = summary->revision,
                                         .reach = summary->reach},
                               .world_size = summary->world_size,
                               .part_count = (uint32_t)root->part_count,
                               .is_import = sender->job && sender->job->imports,
                               .where = where};
    added->first = first_of(summary->id);
    if (request->kind == ASK_SAVE && !uid_is_set(request->checkpoint))
        claim(request, added);
    require(uid_equal(request->checkpoint, added->id),
            "a manifest has the metrics of other contents");
    for (uint32_t rank = 0; rank < added->part_count; rank++) {
        const struct file *stored = site_find(where, key_of_part(root->save, rank).text);
        if (stored) /* a root that was delayed may arrive after its save is cleaned away */
            add_chunks(added, &stored->bytes);
    }
}

void ledger_see_root(enum site where, const struct buffer *object, const struct process *sender)
{
    struct root root;
    require(root_decode(&root, object) == CKPT_OK, "%s", ckpt_error_message());
    if (!ledger_of_save(root.save))
        add_manifest(where, &root, sender);
    root_free(&root);
}

void ledger_see_record(enum site where, const struct record *record)
{
    bool commits = record->kind == RECORD_COMMIT;
    VEC_EACH (manifest, &manifests) {
        if (commits && manifest->where == where &&
            uid_equal(manifest->id, record->description.summary.id)) {
            manifest->live = uid_equal(manifest->save, record->save);
            manifest->committed_at = manifest->live ? record->number : manifest->committed_at;
        }
        for (size_t i = 0; manifest->where == where && i < record->id_count; i++) {
            if (!uid_equal(manifest->id, record->ids[i]))
                continue;
            if (commits || record->kind == RECORD_REMOVE) {
                manifest->live = false;
                manifest->first->was_removed[where] = true;
            }
            /* The model sees to it that somebody asked for these. */
            for (size_t j = 0; where == HOME && j < record->tags.count; j++)
                manifest->first->was_tagged[tag_number(record->tags.items[j])] = true;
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
    const struct file *file = site_find(where, key.text);
    return file && !file->rotten;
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
