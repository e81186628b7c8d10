/* Applying never refuses a record. Writers check before they append, and after damage to the log a
 * record may refer to something that was lost; then that part of it does nothing. */
#include "engine/state/run_state.h"

#include "base/map.h"

#include <string.h>

struct checkpoint_state *run_find(const struct run_state *run, struct uid id)
{
    for (size_t i = run->checkpoints.count; i-- > 0;)
        if (uid_equal(run->checkpoints.items[i].summary.id, id))
            return &run->checkpoints.items[i];
    VEC_EACH (attached, &run->attachments)
        if (uid_equal(attached->summary.id, id))
            return attached;
    return NULL;
}

struct checkpoint_state *run_find_attachment(const struct run_state *run, struct uid owner,
                                             const char *name)
{
    VEC_EACH (attached, &run->attachments)
        if (checkpoint_exists(attached) && uid_equal(attached->summary.parent, owner) &&
            strcmp(attached->summary.attachment, name) == 0)
            return attached;
    return NULL;
}

struct checkpoint_state *run_find_held(const struct run_state *run, struct uid save)
{
    VEC_EACH (checkpoint, &run->held_saves)
        if (uid_equal(checkpoint->references.save, save))
            return checkpoint;
    return NULL;
}

struct checkpoint_state *run_find_stored(const struct run_state *run, struct uid id)
{
    struct checkpoint_state *found = run_find(run, id);
    if (found)
        return checkpoint_exists(found) ? found : NULL;
    found = run_find_held(run, id);
    return found && summary_is_share(&found->summary) ? found : NULL;
}

uint64_t run_granted_generation(const struct run_state *run, struct uid claim)
{
    for (size_t i = run->claims.count; i-- > 0;)
        if (uid_equal(run->claims.items[i].claim, claim))
            return run->claims.items[i].generation;
    return 0;
}

/* The index at which a tag is, or would be. */
static size_t tag_index(const struct run_state *run, const char *name)
{
    size_t low = 0, high = run->tags.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(run->tags.items[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct run_tag *run_find_tag(const struct run_state *run, const char *name)
{
    size_t at = tag_index(run, name);
    bool found = at < run->tags.count && strcmp(run->tags.items[at].name, name) == 0;
    return found ? &run->tags.items[at] : NULL;
}

bool run_stays_tagged(const struct run_state *run, struct uid id, struct label_list moving)
{
    VEC_EACH (tag, &run->tags)
        if (uid_equal(tag->id, id) && !labels_contain(moving, tag->name))
            return true;
    return false;
}

int run_tags_of(struct label_list *out, const struct run_state *run, struct uid id,
                struct arena *arena)
{
    size_t count = 0;
    VEC_EACH (tag, &run->tags)
        count += uid_equal(tag->id, id);
    *out = (struct label_list){arena_alloc(arena, count, sizeof(const char *)), 0};
    TRY(out->items ? CKPT_OK : CKPT_ENOMEM);
    VEC_EACH (tag, &run->tags)
        if (uid_equal(tag->id, id) && !(out->items[out->count++] = arena_strdup(arena, tag->name)))
            return CKPT_ENOMEM;
    return CKPT_OK;
}

int run_tags_copy(struct run_tags *out, const struct run_tags *tags, struct arena *arena)
{
    VEC_EACH (tag, tags) {
        struct run_tag copy = {arena_strdup(arena, tag->name), tag->id, tag->at_ms};
        TRY(copy.name ? VEC_PUSH(out, copy) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

bool run_tag_is_deleted(const struct run_tag *tag, const struct run_tags *deleted)
{
    VEC_EACH (deletion, deleted)
        if (uid_equal(deletion->id, tag->id) && deletion->at_ms >= tag->at_ms &&
            strcmp(deletion->name, tag->name) == 0)
            return true;
    return false;
}

int run_compose_untag(struct record *record, const struct run_state *run,
                      const struct run_tags *deleted)
{
    VEC_EACH (tag, &run->tags) {
        if (!run_tag_is_deleted(tag, deleted))
            continue;
        record->kind = RECORD_UPDATE;
        record->run = run->name;
        TRY(tags_copy(&record->untags, &tag->name, 1, &record->arena));
        return record_add_id(record, tag->id);
    }
    return CKPT_OK;
}

bool run_compose_labels(struct record *record, const struct run_state *run,
                        const struct checkpoint_state *checkpoint,
                        const struct description *description)
{
    struct label_list tags =
        checkpoint_exists(checkpoint) ? description->tags : (struct label_list){0};
    bool lacks = (checkpoint->summary.best_only && !description->summary.best_only) ||
                 !metrics_include(checkpoint->summary.metrics, description->summary.metrics);
    for (size_t i = 0; i < tags.count; i++) {
        const struct run_tag *tag = run_find_tag(run, tags.items[i]);
        lacks |= !tag || !uid_equal(tag->id, checkpoint->summary.id);
    }
    if (!lacks)
        return false;
    record->kind = RECORD_UPDATE;
    record->run = run->name;
    record->metrics = description->summary.metrics;
    record->promotes = !description->summary.best_only;
    record->tags = tags;
    return true;
}

bool run_compose_policy(struct record *record, const struct run_state *run,
                        const struct policy *policy, const struct policy *job_policy)
{
    if (!policy || (run->has_policy && policy_equal(run->policy, *policy) &&
                    (!job_policy || (run->job_policy_state == JOB_POLICY_KNOWN &&
                                     policy_equal(run->job_policy, *job_policy)))))
        return false;
    record->kind = RECORD_POLICY;
    record->sets_policy = true;
    record->policy = *policy;
    record->notes_job_policy = job_policy != NULL;
    record->job_policy = job_policy ? *job_policy : (struct policy){0};
    return true;
}

const struct checkpoint_state *run_last(const struct run_state *run, bool whole)
{
    for (size_t i = run->checkpoints.count; i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        if (whole ? checkpoint->state == CKPT_STATE_LIVE : checkpoint_exists(checkpoint))
            return checkpoint;
    }
    return NULL;
}

bool run_has_metric(const struct run_state *run, const char *metric)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (metrics_find(checkpoint->summary.metrics, metric))
            return true;
    return false;
}

bool summary_is_after(const struct summary *a, const struct summary *b)
{
    if (a->generation != b->generation)
        return a->generation > b->generation;
    return a->step != b->step ? a->step > b->step : a->revision > b->revision;
}

int summary_compare(const void *a, const void *b)
{
    const struct summary *x = a, *y = b;
    int order = summary_is_after(x, y) - summary_is_after(y, x);
    return order != 0 ? order : COMPARE(x->created_ms, y->created_ms);
}

bool summary_supersedes(const struct summary *later, const struct summary *held)
{
    return uid_equal(later->id, held->id) ||
           (!*later->attachment && later->generation >= held->generation &&
            later->step > held->step);
}

struct uid run_lineage(const struct run_state *run)
{
    if (run->checkpoints.count == 0)
        return (struct uid){0};
    const struct summary *last = &run->checkpoints.items[run->checkpoints.count - 1].summary;
    return uid_is_set(last->lineage) ? last->lineage : run->checkpoints.items[0].summary.id;
}

bool run_has_committed(const struct run_state *run, struct uid save)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (uid_equal(checkpoint->references.save, save) || uid_equal(checkpoint->summary.id, save))
            return true;
    VEC_EACH (attached, &run->attachments)
        if (uid_equal(attached->references.save, save) || uid_equal(attached->summary.id, save))
            return true;
    VEC_EACH (references, &run->retiring)
        if (references->since != 0 && uid_equal(references->save, save))
            return true;
    return false;
}

int run_each_ended_save(const struct run_state *run, int (*visit)(void *arg, struct uid save),
                        void *arg)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        TRY(visit(arg, checkpoint->references.save));
    VEC_EACH (attached, &run->attachments)
        TRY(visit(arg, attached->references.save));
    VEC_EACH (references, &run->retiring)
        TRY(visit(arg, references->save));
    VEC_EACH (save, &run->swept)
        TRY(visit(arg, *save));
    return CKPT_OK;
}

static int stop_if_same(void *wanted, struct uid save)
{
    return uid_equal(*(struct uid *)wanted, save) ? CKPT_EEXISTS : CKPT_OK;
}

bool run_has_ended(const struct run_state *run, struct uid save)
{
    return run_each_ended_save(run, stop_if_same, &save) != CKPT_OK;
}

static const struct pack_ref *held_at(const struct pack_references *references, struct pack_id pack,
                                      uint64_t number)
{
    bool live =
        references->since < number && (references->until == 0 || references->until > number);
    return live ? packs_find(references->packs, references->pack_count, pack) : NULL;
}

const struct pack_ref *run_pack_held_at(const struct run_state *run, struct pack_id pack,
                                        uint64_t number)
{
    const struct pack_ref *pack_ref = NULL;
    for (size_t i = run->checkpoints.count; !pack_ref && i-- > 0;)
        pack_ref = held_at(&run->checkpoints.items[i].references, pack, number);
    for (size_t i = 0; !pack_ref && i < run->attachments.count; i++)
        pack_ref = held_at(&run->attachments.items[i].references, pack, number);
    for (size_t i = 0; !pack_ref && i < run->retiring.count; i++)
        pack_ref = held_at(&run->retiring.items[i], pack, number);
    return pack_ref;
}

static int copy_packs(struct pack_references *references, const struct pack_ref *packs,
                      size_t count)
{
    if (count == 0)
        return CKPT_OK;
    references->packs = mem_alloc(count, sizeof *packs);
    if (!references->packs)
        return CKPT_ENOMEM;
    memcpy(references->packs, packs, count * sizeof *packs);
    references->pack_count = count;
    return CKPT_OK;
}

/* Hands the pack references to the list that cleanup works from. */
static int retire(struct run_state *run, struct pack_references *references, uint64_t number)
{
    references->until = number;
    TRY(VEC_PUSH(&run->retiring, *references));
    references->packs = NULL;
    references->pack_count = 0;
    return CKPT_OK;
}

static void drop_tags(struct run_tags *tags, const char *name, struct uid id)
{
    size_t kept = 0;
    VEC_EACH (tag, tags)
        if (name ? strcmp(tag->name, name) != 0 : !uid_equal(tag->id, id))
            tags->items[kept++] = *tag;
    tags->count = kept;
}

static int delete_tag(struct run_state *run, const char *name, struct uid id, int64_t time_ms)
{
    drop_tags(&run->tags, name, id);
    drop_tags(&run->deleted_tags, name, id);
    name = arena_strdup(&run->arena, name);
    return name ? VEC_PUSH(&run->deleted_tags, (struct run_tag){name, id, time_ms}) : CKPT_ENOMEM;
}

static int set_tags(struct run_state *run, struct label_list names, struct uid id, int64_t time_ms)
{
    for (size_t i = 0; i < names.count; i++) {
        drop_tags(&run->deleted_tags, names.items[i], id);
        struct run_tag *tag = (struct run_tag *)run_find_tag(run, names.items[i]);
        if (tag) {
            tag->at_ms = uid_equal(tag->id, id) ? tag->at_ms : time_ms;
            tag->id = id;
            continue;
        }
        const char *name = arena_strdup(&run->arena, names.items[i]);
        TRY(name ? VEC_RESERVE(&run->tags, 1) : CKPT_ENOMEM);
        size_t at = tag_index(run, name);
        memmove(run->tags.items + at + 1, run->tags.items + at,
                (run->tags.count++ - at) * sizeof(struct run_tag));
        run->tags.items[at] = (struct run_tag){name, id, time_ms};
    }
    return CKPT_OK;
}

static int insert(struct checkpoint_state **out, struct run_state *run,
                  const struct summary *summary)
{
    struct checkpoint_state added = {0};
    TRY(summary_copy(&added.summary, summary, &run->arena));
    if (*summary->attachment) {
        TRY(VEC_PUSH(&run->attachments, added));
        *out = &run->attachments.items[run->attachments.count - 1];
        return CKPT_OK;
    }
    TRY(VEC_PUSH(&run->checkpoints, added));
    struct checkpoint_state *checkpoint = &run->checkpoints.items[run->checkpoints.count - 1];
    for (;
         checkpoint > run->checkpoints.items && summary_is_after(&checkpoint[-1].summary, summary);
         checkpoint--)
        checkpoint[0] = checkpoint[-1];
    *checkpoint = added;
    *out = checkpoint;
    return CKPT_OK;
}

static int apply_hold(struct run_state *run, const struct record *record)
{
    struct checkpoint_state added = {.added_at = record->number,
                                     .changed_at = record->number,
                                     .root = record->root,
                                     .references.save = record->save};
    TRY(summary_copy(&added.summary, &record->description.summary, &run->arena));
    TRY(VEC_PUSH(&run->held_saves, added));
    return copy_packs(&run->held_saves.items[run->held_saves.count - 1].references, record->packs,
                      record->pack_count);
}

/* Takes a save off the list of those that are held, if it is there, and gives its pack
 * references. */
static struct pack_references take_held(struct run_state *run, struct uid save)
{
    struct checkpoint_state *checkpoint = run_find_held(run, save);
    if (!checkpoint)
        return (struct pack_references){.save = save};
    struct pack_references references = checkpoint->references;
    size_t later = --run->held_saves.count - (size_t)(checkpoint - run->held_saves.items);
    memmove(checkpoint, checkpoint + 1, later * sizeof *checkpoint);
    return references;
}

static int apply_abort(struct run_state *run, struct uid save, uint64_t number)
{
    struct pack_references ended = take_held(run, save);
    int rc = retire(run, &ended, number);
    mem_free(ended.packs);
    return rc;
}

static int apply_commit(struct run_state *run, const struct record *record)
{
    const struct summary *summary = &record->description.summary;
    mem_free(take_held(run, record->save).packs);
    for (size_t i = 0; i < record->superseded_count; i++)
        TRY(apply_abort(run, record->superseded[i], record->number));
    struct label_list tags =
        *summary->attachment ? (struct label_list){0} : record->description.tags;
    struct checkpoint_state *checkpoint = run_find(run, summary->id);
    if (checkpoint && !record->replaces)
        return CKPT_OK; /* an id must name one checkpoint, or a removal could strike another */
    if (!checkpoint) {
        TRY(insert(&checkpoint, run, summary));
        checkpoint->added_at = record->number;
        TRY(set_tags(run, tags, summary->id, record->time_ms));
    } else if (checkpoint_exists(checkpoint)) {
        TRY(retire(run, &checkpoint->references, record->number));
    }
    if (record->merges) {
        checkpoint->summary.best_only &= summary->best_only;
        TRY(metrics_merge(&checkpoint->summary.metrics, summary->metrics, &run->arena));
        TRY(set_tags(run, tags, summary->id, record->time_ms));
    }
    checkpoint->state = CKPT_STATE_LIVE;
    checkpoint->awaits_mirror |= record->awaits_mirror;
    checkpoint->is_discarded = false;
    checkpoint->removed_ms = 0;
    checkpoint->metadata_at = *record->description.metadata ? record->number : 0;
    checkpoint->changed_at = record->number;
    checkpoint->root = record->root;
    checkpoint->references =
        (struct pack_references){.save = record->save, .since = record->number};
    run->generation = max_u64(run->generation, summary->generation);
    return copy_packs(&checkpoint->references, record->packs, record->pack_count);
}

static int apply_to_checkpoint(struct run_state *run, struct checkpoint_state *checkpoint,
                               const struct record *record)
{
    checkpoint->changed_at = record->number;
    if (record->kind == RECORD_UPDATE) {
        for (size_t i = 0; i < record->untags.count; i++)
            TRY(delete_tag(run, record->untags.items[i], checkpoint->summary.id, record->time_ms));
        checkpoint->summary.best_only &= !record->promotes;
        TRY(metrics_merge(&checkpoint->summary.metrics, record->metrics, &run->arena));
        return set_tags(run, record->tags, checkpoint->summary.id, record->time_ms);
    }
    checkpoint->is_discarded |= record->discards;
    if (!checkpoint_exists(checkpoint))
        return CKPT_OK;
    if (record->kind == RECORD_MIRROR) {
        checkpoint->has_diverged = true;
        return CKPT_OK;
    }
    if (record->kind == RECORD_RELEASE) {
        checkpoint->awaits_mirror = false;
        return CKPT_OK;
    }
    if (record->kind == RECORD_DAMAGE || record->kind == RECORD_CLEAR) {
        checkpoint->state = record->kind == RECORD_DAMAGE ? CKPT_STATE_DAMAGED : CKPT_STATE_LIVE;
        return CKPT_OK;
    }
    checkpoint->state = CKPT_STATE_REMOVED;
    checkpoint->removed_ms = record->time_ms;
    mem_free(checkpoint->metadata);
    checkpoint->metadata = NULL;
    drop_tags(&run->tags, NULL, checkpoint->summary.id);

    return retire(run, &checkpoint->references, record->number);
}

static int apply_policies(struct run_state *run, const struct record *record)
{
    if (record->sets_policy) {
        run->has_policy = true;
        run->policy_source = record->policy_source;
        run->policy_at = record->number;
        run->policy_ms = record->time_ms;
        TRY(policy_copy(&run->policy, record->policy.rules, record->policy.count, &run->arena));
    }
    if (!record->notes_job_policy)
        return CKPT_OK;
    run->job_policy_state = JOB_POLICY_KNOWN;
    return policy_copy(&run->job_policy, record->job_policy.rules, record->job_policy.count,
                       &run->arena);
}

static int apply_begin(struct run_state *run, const struct record *record)
{
    run->generation = max_u64(run->generation, record->generation);
    if (uid_is_set(record->claim) && run_granted_generation(run, record->claim) == 0)
        TRY(VEC_PUSH(&run->claims, (struct granted_claim){record->claim, record->generation}));
    for (size_t i = 0; i < record->id_count; i++)
        TRY(retire(run, &(struct pack_references){.save = record->ids[i]}, record->number));
    return CKPT_OK;
}

/* A share is held until its job has heard from the other nodes, and may be scored meanwhile. */
static int apply_to_id(struct run_state *run, struct uid id, const struct record *record)
{
    struct checkpoint_state *checkpoint = run_find(run, id);
    if (checkpoint)
        return apply_to_checkpoint(run, checkpoint, record);
    checkpoint = record->kind == RECORD_UPDATE ? run_find_stored(run, id) : NULL;
    if (!checkpoint)
        return CKPT_OK;
    checkpoint->changed_at = record->number;
    return metrics_merge(&checkpoint->summary.metrics, record->metrics, &run->arena);
}

int run_apply(struct run_state *run, const struct record *record)
{
    TRY(apply_policies(run, record));
    if (record->kind == RECORD_ABORT)
        return apply_abort(run, record->save, record->number);
    if (record->kind == RECORD_HOLD)
        return apply_hold(run, record);
    if (record->kind == RECORD_BEGIN)
        return apply_begin(run, record);
    if (record->kind == RECORD_COMMIT)
        TRY(apply_commit(run, record));
    if (record->mirror && *record->mirror &&
        !(run->mirror = arena_strdup(&run->arena, record->mirror)))
        return CKPT_ENOMEM;
    for (size_t i = 0; i < record->id_count; i++)
        TRY(apply_to_id(run, record->ids[i], record));
    return CKPT_OK;
}

int run_forget_swept(struct run_state *run, uint64_t swept)
{
    TRY(VEC_RESERVE(&run->swept, run->retiring.count));
    size_t kept = 0;
    VEC_EACH (references, &run->retiring) {
        if (references->until > swept) {
            run->retiring.items[kept++] = *references;
        } else {
            run->swept.items[run->swept.count++] = references->save;
            mem_free(references->packs);
        }
    }
    run->retiring.count = kept;
    return CKPT_OK;
}

static void encode_references(struct buffer *out, const struct pack_references *references)
{
    buffer_put(out, &references->save, sizeof references->save);
    buffer_put_varint(out, references->since);
    buffer_put_varint(out, references->until);
    packs_encode(out, references->packs, references->pack_count);
}

static void encode_checkpoint(struct buffer *out, const struct checkpoint_state *checkpoint)
{
    summary_encode(out, &checkpoint->summary);
    buffer_put_varint(out, checkpoint->state);
    buffer_put_varint(out, checkpoint->awaits_mirror);
    buffer_put_varint(out, (uint64_t)checkpoint->removed_ms);
    buffer_put_varint(out, checkpoint->metadata_at);
    buffer_put_varint(out, checkpoint->changed_at);
    buffer_put_varint(out, checkpoint->root.size);
    buffer_put(out, &checkpoint->root.check, sizeof checkpoint->root.check);
    encode_references(out, &checkpoint->references);
    buffer_put_varint(out, checkpoint->added_at);
    buffer_put_varint(out, checkpoint->has_diverged);
    buffer_put_varint(out, checkpoint->is_discarded);
}

void run_tags_encode(struct buffer *out, const struct run_tags *tags)
{
    buffer_put_varint(out, tags->count);
    VEC_EACH (tag, tags) {
        buffer_put_text(out, tag->name);
        buffer_put(out, &tag->id, sizeof tag->id);
        buffer_put_varint(out, (uint64_t)tag->at_ms);
    }
}

int run_tags_decode(struct cursor *in, struct run_tags *tags, struct arena *arena)
{
    for (size_t left = cursor_varint(in, in->left / 17); left > 0; left--) {
        struct run_tag tag = {.name = cursor_text(in, arena)};
        cursor_get(in, &tag.id, sizeof tag.id);
        tag.at_ms = in->version == 1 ? 0 : (int64_t)cursor_varint(in, INT64_MAX);
        TRY(VEC_PUSH(tags, tag));
    }
    return CKPT_OK;
}

void run_encode(struct buffer *out, const struct run_state *run)
{
    buffer_put_varint(out, run->generation);
    policy_encode(out, run->policy);
    buffer_put_varint(out, run->checkpoints.count + run->attachments.count);
    VEC_EACH (checkpoint, &run->checkpoints)
        encode_checkpoint(out, checkpoint);
    VEC_EACH (attached, &run->attachments)
        encode_checkpoint(out, attached);
    run_tags_encode(out, &run->tags);
    buffer_put_varint(out, run->retiring.count);
    VEC_EACH (references, &run->retiring)
        encode_references(out, references);
    buffer_put_varint(out, run->swept.count);
    buffer_put(out, run->swept.items, run->swept.count * sizeof(struct uid));
    buffer_put_varint(out, run->has_policy);
    buffer_put_varint(out, run->job_policy_state);
    policy_encode(out, run->job_policy);
    buffer_put_varint(out, run->held_saves.count);
    VEC_EACH (checkpoint, &run->held_saves)
        encode_checkpoint(out, checkpoint);
    buffer_put_varint(out, run->policy_source);
    buffer_put_text(out, run->mirror);
    buffer_put_varint(out, run->claims.count);
    VEC_EACH (granted, &run->claims) {
        buffer_put(out, &granted->claim, sizeof granted->claim);
        buffer_put_varint(out, granted->generation);
    }
    buffer_put_varint(out, run->policy_at);
    buffer_put_varint(out, (uint64_t)run->policy_ms);
    run_tags_encode(out, &run->deleted_tags);
}

static int decode_references(struct cursor *in, struct pack_references *references)
{
    *references = (struct pack_references){0};
    cursor_get(in, &references->save, sizeof references->save);
    references->since = cursor_varint(in, INT64_MAX);
    references->until = cursor_varint(in, INT64_MAX);
    struct arena scratch = {0};
    size_t count;
    const struct pack_ref *packs = packs_decode(in, &count, &scratch);
    int rc = copy_packs(references, packs, count);
    arena_free(&scratch);
    return rc;
}

static int decode_checkpoint(struct cursor *in, struct checkpoint_state *checkpoint,
                             struct arena *arena)
{
    *checkpoint = (struct checkpoint_state){0};
    summary_decode(in, &checkpoint->summary, arena);
    checkpoint->state = (ckpt_state)cursor_varint(in, CKPT_STATE_REMOVED);
    checkpoint->awaits_mirror = cursor_varint(in, 1);
    checkpoint->removed_ms = (int64_t)cursor_varint(in, INT64_MAX);
    checkpoint->metadata_at = cursor_varint(in, INT64_MAX);
    checkpoint->changed_at = cursor_varint(in, INT64_MAX);
    checkpoint->root.size = cursor_varint(in, OBJECT_MAX_BYTES);
    cursor_get(in, &checkpoint->root.check, sizeof checkpoint->root.check);
    TRY(decode_references(in, &checkpoint->references));
    checkpoint->added_at =
        in->version == 1 ? checkpoint->references.since : cursor_varint(in, INT64_MAX);
    checkpoint->has_diverged = in->version != 1 && cursor_varint(in, 1);
    checkpoint->is_discarded = in->version != 1 && cursor_varint(in, 1);
    return CKPT_OK;
}

static int decode_committed(struct cursor *in, struct run_state *run, struct map *ids)
{
    TRY(VEC_RESERVE(&run->checkpoints, 1));
    TRY(VEC_RESERVE(&run->attachments, 1));
    struct checkpoint_state checkpoint;
    TRY(decode_checkpoint(in, &checkpoint, &run->arena));
    if (*checkpoint.summary.attachment)
        run->attachments.items[run->attachments.count++] = checkpoint;
    else
        run->checkpoints.items[run->checkpoints.count++] = checkpoint;
    cursor_require(in, !map_get(ids, &checkpoint.summary.id, sizeof(struct uid)));
    return map_mark(ids, &checkpoint.summary.id, sizeof(struct uid));
}

static int decode_checkpoints(struct cursor *in, struct run_state *run)
{
    struct map ids = {0};
    size_t left = cursor_varint(in, in->left);
    int rc = CKPT_OK;
    for (; left > 0 && rc == CKPT_OK && in->status == CKPT_OK; left--)
        rc = decode_committed(in, run, &ids);
    map_free(&ids);
    return rc;
}

static int decode_second_version(struct cursor *in, struct run_state *run)
{
    run->has_policy = cursor_varint(in, 1);
    run->job_policy_state = (enum job_policy_state)cursor_varint(in, JOB_POLICY_UNRECORDED);
    run->job_policy = policy_decode(in, &run->arena);
    for (size_t left = cursor_varint(in, in->left); left > 0 && in->status == CKPT_OK; left--) {
        TRY(VEC_RESERVE(&run->held_saves, 1));
        TRY(decode_checkpoint(in, &run->held_saves.items[run->held_saves.count++], &run->arena));
    }
    run->policy_source = (enum policy_source)cursor_varint(in, POLICY_FOLLOWED);
    const char *mirror = cursor_text(in, &run->arena);
    run->mirror = *mirror ? mirror : NULL;
    for (size_t left = cursor_varint(in, in->left / 17); left > 0; left--) {
        struct granted_claim granted;
        cursor_get(in, &granted.claim, sizeof granted.claim);
        granted.generation = cursor_varint(in, INT64_MAX);
        TRY(VEC_PUSH(&run->claims, granted));
    }
    run->policy_at = cursor_varint(in, INT64_MAX);
    run->policy_ms = (int64_t)cursor_varint(in, INT64_MAX);
    return run_tags_decode(in, &run->deleted_tags, &run->arena);
}

int run_decode(struct run_state *run, struct cursor in)
{
    run->generation = cursor_varint(&in, INT64_MAX);
    run->policy = policy_decode(&in, &run->arena);
    TRY(decode_checkpoints(&in, run));
    TRY(run_tags_decode(&in, &run->tags, &run->arena));
    for (size_t left = cursor_varint(&in, in.left / 19); left > 0; left--) {
        TRY(VEC_RESERVE(&run->retiring, 1));
        TRY(decode_references(&in, &run->retiring.items[run->retiring.count++]));
    }
    for (size_t left = cursor_varint(&in, in.left / sizeof(struct uid)); left > 0; left--) {
        struct uid save;
        cursor_get(&in, &save, sizeof save);
        TRY(VEC_PUSH(&run->swept, save));
    }
    if (in.version == 1) {
        run->has_policy = run->policy.count > 0;
        run->job_policy_state = JOB_POLICY_UNRECORDED;
    } else {
        TRY(decode_second_version(&in, run));
    }
    return cursor_finish(&in);
}

void run_free(struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints) {
        mem_free(checkpoint->references.packs);
        mem_free(checkpoint->metadata);
    }
    VEC_EACH (attached, &run->attachments)
        mem_free(attached->references.packs);
    VEC_EACH (references, &run->retiring)
        mem_free(references->packs);
    VEC_EACH (checkpoint, &run->held_saves)
        mem_free(checkpoint->references.packs);
    VEC_FREE(&run->held_saves);
    VEC_FREE(&run->checkpoints);
    VEC_FREE(&run->attachments);
    VEC_FREE(&run->tags);
    VEC_FREE(&run->deleted_tags);
    VEC_FREE(&run->claims);
    VEC_FREE(&run->retiring);
    VEC_FREE(&run->swept);
    arena_free(&run->arena);
    *run = (struct run_state){.name = run->name};
}
