/* Applying never refuses a record. Writers check before they append, and after damage to the log a
 * record may refer to something that was lost; then that part of it does nothing. */
#include "engine/state/run_state.h"

#include "base/map.h"

#include <string.h>

struct checkpoint_state *run_find(const struct run_state *run, struct uid id)
{
    for (size_t i = run->checkpoints.count; i-- > 0;)
        if (uid_equal(run->checkpoints.items[i].facts.id, id))
            return &run->checkpoints.items[i];
    VEC_EACH (attached, &run->attachments)
        if (uid_equal(attached->facts.id, id))
            return attached;
    return NULL;
}

struct checkpoint_state *run_find_attachment(const struct run_state *run, struct uid owner,
                                             const char *name)
{
    VEC_EACH (attached, &run->attachments)
        if (checkpoint_exists(attached) && uid_equal(attached->facts.parent, owner) &&
            strcmp(attached->facts.attachment, name) == 0)
            return attached;
    return NULL;
}

struct checkpoint_state *run_find_held(const struct run_state *run, struct uid save)
{
    VEC_EACH (each, &run->held_saves)
        if (uid_equal(each->held.save, save))
            return each;
    return NULL;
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
    VEC_EACH (each, &run->tags)
        if (uid_equal(each->id, id) && !labels_contain(moving, each->name))
            return true;
    return false;
}

const struct checkpoint_state *run_last(const struct run_state *run, bool whole)
{
    for (size_t i = run->checkpoints.count; i-- > 0;) {
        const struct checkpoint_state *saved = &run->checkpoints.items[i];
        if (whole ? saved->state == CKPT_STATE_LIVE : checkpoint_exists(saved))
            return saved;
    }
    return NULL;
}

bool run_has_metric(const struct run_state *run, const char *metric)
{
    VEC_EACH (saved, &run->checkpoints)
        if (metrics_find(saved->facts.metrics, metric))
            return true;
    return false;
}

bool summary_is_after(const struct summary *a, const struct summary *b)
{
    if (a->generation != b->generation)
        return a->generation > b->generation;
    return a->step != b->step ? a->step > b->step : a->revision > b->revision;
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
    const struct summary *last = &run->checkpoints.items[run->checkpoints.count - 1].facts;
    return uid_is_set(last->lineage) ? last->lineage : run->checkpoints.items[0].facts.id;
}

bool run_has_committed(const struct run_state *run, struct uid save)
{
    VEC_EACH (saved, &run->checkpoints)
        if (uid_equal(saved->held.save, save) || uid_equal(saved->facts.id, save))
            return true;
    VEC_EACH (attached, &run->attachments)
        if (uid_equal(attached->held.save, save) || uid_equal(attached->facts.id, save))
            return true;
    VEC_EACH (held, &run->retiring)
        if (held->since != 0 && uid_equal(held->save, save))
            return true;
    return false;
}

int run_each_ended_save(const struct run_state *run, int (*visit)(void *arg, struct uid save),
                        void *arg)
{
    VEC_EACH (saved, &run->checkpoints)
        TRY(visit(arg, saved->held.save));
    VEC_EACH (attached, &run->attachments)
        TRY(visit(arg, attached->held.save));
    VEC_EACH (held, &run->retiring)
        TRY(visit(arg, held->save));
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

static const struct pack_ref *held_at(const struct pack_references *held, struct pack_id pack,
                                      uint64_t number)
{
    bool live = held->since < number && (held->until == 0 || held->until > number);
    return live ? packs_find(held->packs, held->pack_count, pack) : NULL;
}

const struct pack_ref *run_pack_held_at(const struct run_state *run, struct pack_id pack,
                                        uint64_t number)
{
    const struct pack_ref *found = NULL;
    for (size_t i = run->checkpoints.count; !found && i-- > 0;)
        found = held_at(&run->checkpoints.items[i].held, pack, number);
    for (size_t i = 0; !found && i < run->attachments.count; i++)
        found = held_at(&run->attachments.items[i].held, pack, number);
    for (size_t i = 0; !found && i < run->retiring.count; i++)
        found = held_at(&run->retiring.items[i], pack, number);
    return found;
}

static int copy_packs(struct pack_references *held, const struct pack_ref *packs, size_t count)
{
    if (count == 0)
        return CKPT_OK;
    held->packs = mem_alloc(count, sizeof *packs);
    if (!held->packs)
        return CKPT_ENOMEM;
    memcpy(held->packs, packs, count * sizeof *packs);
    held->pack_count = count;
    return CKPT_OK;
}

/* Hands the holding's packs to the list that cleanup works from. */
static int retire(struct run_state *run, struct pack_references *held, uint64_t number)
{
    held->until = number;
    TRY(VEC_PUSH(&run->retiring, *held));
    held->packs = NULL;
    held->pack_count = 0;
    return CKPT_OK;
}

static void drop_tags(struct run_state *run, const char *name, struct uid id)
{
    size_t kept = 0;
    VEC_EACH (each, &run->tags)
        if (name ? strcmp(each->name, name) != 0 : !uid_equal(each->id, id))
            run->tags.items[kept++] = *each;
    run->tags.count = kept;
}

static int set_tags(struct run_state *run, struct label_list names, struct uid id)
{
    for (size_t i = 0; i < names.count; i++) {
        struct run_tag *known = (struct run_tag *)run_find_tag(run, names.items[i]);
        if (known) {
            known->id = id;
            continue;
        }
        const char *name = arena_strdup(&run->memory, names.items[i]);
        TRY(name ? VEC_RESERVE(&run->tags, 1) : CKPT_ENOMEM);
        size_t at = tag_index(run, name);
        memmove(run->tags.items + at + 1, run->tags.items + at,
                (run->tags.count++ - at) * sizeof(struct run_tag));
        run->tags.items[at] = (struct run_tag){name, id};
    }
    return CKPT_OK;
}

static int insert(struct checkpoint_state **out, struct run_state *run, const struct summary *facts)
{
    struct checkpoint_state added = {0};
    TRY(summary_copy(&added.facts, facts, &run->memory));
    if (*facts->attachment) {
        TRY(VEC_PUSH(&run->attachments, added));
        *out = &run->attachments.items[run->attachments.count - 1];
        return CKPT_OK;
    }
    TRY(VEC_PUSH(&run->checkpoints, added));
    struct checkpoint_state *at = &run->checkpoints.items[run->checkpoints.count - 1];
    for (; at > run->checkpoints.items && summary_is_after(&at[-1].facts, facts); at--)
        at[0] = at[-1];
    *at = added;
    *out = at;
    return CKPT_OK;
}

static int apply_hold(struct run_state *run, const struct record *change)
{
    struct checkpoint_state added = {
        .changed_at = change->number, .root = change->root, .held.save = change->save};
    TRY(summary_copy(&added.facts, &change->said.facts, &run->memory));
    TRY(VEC_PUSH(&run->held_saves, added));
    return copy_packs(&run->held_saves.items[run->held_saves.count - 1].held, change->packs,
                      change->pack_count);
}

/* Takes a save off the list of those that are held, if it is there, and gives its holding. */
static struct pack_references take_held(struct run_state *run, struct uid save)
{
    struct checkpoint_state *found = run_find_held(run, save);
    if (!found)
        return (struct pack_references){.save = save};
    struct pack_references taken = found->held;
    size_t later = --run->held_saves.count - (size_t)(found - run->held_saves.items);
    memmove(found, found + 1, later * sizeof *found);
    return taken;
}

static int apply_abort(struct run_state *run, struct uid save, uint64_t number)
{
    struct pack_references ended = take_held(run, save);
    int rc = retire(run, &ended, number);
    mem_free(ended.packs);
    return rc;
}

static int apply_commit(struct run_state *run, const struct record *change)
{
    const struct summary *facts = &change->said.facts;
    mem_free(take_held(run, change->save).packs);
    for (size_t i = 0; i < change->superseded_count; i++)
        TRY(apply_abort(run, change->superseded[i], change->number));
    struct checkpoint_state *saved = run_find(run, facts->id);
    if (saved && !change->replaces)
        return CKPT_OK; /* an id must name one checkpoint, or a removal could strike another */
    if (!saved) {
        TRY(insert(&saved, run, facts));
        saved->added_at = change->number;
        TRY(set_tags(run, change->said.tags, facts->id));
    } else if (checkpoint_exists(saved)) {
        TRY(retire(run, &saved->held, change->number));
    }
    if (change->merges) {
        saved->facts.best_only &= facts->best_only;
        TRY(metrics_merge(&saved->facts.metrics, facts->metrics, &run->memory));
        TRY(set_tags(run, change->said.tags, facts->id));
    }
    saved->state = CKPT_STATE_LIVE;
    saved->awaits_mirror |= change->awaits_mirror;
    saved->removed_ms = 0;
    saved->metadata_at = *change->said.metadata ? change->number : 0;
    saved->changed_at = change->number;
    saved->root = change->root;
    saved->held = (struct pack_references){.save = change->save, .since = change->number};
    run->generation = max_u64(run->generation, facts->generation);
    return copy_packs(&saved->held, change->packs, change->pack_count);
}

static int apply_to_checkpoint(struct run_state *run, struct checkpoint_state *saved,
                               const struct record *change)
{
    saved->changed_at = change->number;
    if (change->kind == RECORD_UPDATE) {
        for (size_t i = 0; i < change->untags.count; i++)
            drop_tags(run, change->untags.items[i], (struct uid){0});
        saved->facts.best_only &= !change->promotes;
        TRY(metrics_merge(&saved->facts.metrics, change->metrics, &run->memory));
        return set_tags(run, change->tags, saved->facts.id);
    }
    if (!checkpoint_exists(saved))
        return CKPT_OK;
    if (change->kind == RECORD_RELEASE) {
        saved->awaits_mirror = false;
        return CKPT_OK;
    }
    if (change->kind == RECORD_DAMAGE || change->kind == RECORD_CLEAR) {
        saved->state = change->kind == RECORD_DAMAGE ? CKPT_STATE_DAMAGED : CKPT_STATE_LIVE;
        return CKPT_OK;
    }
    saved->state = CKPT_STATE_REMOVED;
    saved->removed_ms = change->time_ms;
    drop_tags(run, NULL, saved->facts.id);
    return retire(run, &saved->held, change->number);
}

static int apply_policies(struct run_state *run, const struct record *change)
{
    if (change->sets_policy) {
        run->has_policy = true;
        TRY(policy_copy(&run->rules, change->rules.rules, change->rules.count, &run->memory));
    }
    if (!change->notes_job_policy)
        return CKPT_OK;
    run->job_policy = JOB_POLICY_KNOWN;
    return policy_copy(&run->job_rules, change->job_rules.rules, change->job_rules.count,
                       &run->memory);
}

int run_apply(struct run_state *run, const struct record *change)
{
    TRY(apply_policies(run, change));
    if (change->kind == RECORD_ABORT)
        return apply_abort(run, change->save, change->number);
    if (change->kind == RECORD_HOLD)
        return apply_hold(run, change);
    if (change->kind == RECORD_BEGIN) {
        run->generation = max_u64(run->generation, change->generation);
        for (size_t i = 0; i < change->id_count; i++)
            TRY(retire(run, &(struct pack_references){.save = change->ids[i]}, change->number));
        return CKPT_OK;
    }
    if (change->kind == RECORD_COMMIT)
        TRY(apply_commit(run, change));
    for (size_t i = 0; i < change->id_count; i++) {
        struct checkpoint_state *saved = run_find(run, change->ids[i]);
        if (saved)
            TRY(apply_to_checkpoint(run, saved, change));
    }
    return CKPT_OK;
}

int run_forget_swept(struct run_state *run, uint64_t swept)
{
    TRY(VEC_RESERVE(&run->swept, run->retiring.count));
    size_t kept = 0;
    VEC_EACH (held, &run->retiring) {
        if (held->until > swept) {
            run->retiring.items[kept++] = *held;
        } else {
            run->swept.items[run->swept.count++] = held->save;
            mem_free(held->packs);
        }
    }
    run->retiring.count = kept;
    return CKPT_OK;
}

static void encode_references(struct buffer *out, const struct pack_references *held)
{
    buffer_put(out, &held->save, sizeof held->save);
    buffer_put_varint(out, held->since);
    buffer_put_varint(out, held->until);
    packs_encode(out, held->packs, held->pack_count);
}

static void encode_checkpoint(struct buffer *out, const struct checkpoint_state *saved)
{
    summary_encode(out, &saved->facts);
    buffer_put_varint(out, saved->state);
    buffer_put_varint(out, saved->awaits_mirror);
    buffer_put_varint(out, (uint64_t)saved->removed_ms);
    buffer_put_varint(out, saved->metadata_at);
    buffer_put_varint(out, saved->changed_at);
    buffer_put_varint(out, saved->root.size);
    buffer_put(out, &saved->root.check, sizeof saved->root.check);
    encode_references(out, &saved->held);
    buffer_put_varint(out, saved->added_at);
}

void run_encode(struct buffer *out, const struct run_state *run)
{
    buffer_put_varint(out, run->generation);
    policy_encode(out, run->rules);
    buffer_put_varint(out, run->checkpoints.count + run->attachments.count);
    VEC_EACH (saved, &run->checkpoints)
        encode_checkpoint(out, saved);
    VEC_EACH (attached, &run->attachments)
        encode_checkpoint(out, attached);
    buffer_put_varint(out, run->tags.count);
    VEC_EACH (each, &run->tags) {
        buffer_put_text(out, each->name);
        buffer_put(out, &each->id, sizeof each->id);
    }
    buffer_put_varint(out, run->retiring.count);
    VEC_EACH (held, &run->retiring)
        encode_references(out, held);
    buffer_put_varint(out, run->swept.count);
    buffer_put(out, run->swept.items, run->swept.count * sizeof(struct uid));
    buffer_put_varint(out, run->has_policy);
    buffer_put_varint(out, run->job_policy);
    policy_encode(out, run->job_rules);
    buffer_put_varint(out, run->held_saves.count);
    VEC_EACH (each, &run->held_saves)
        encode_checkpoint(out, each);
}

static int decode_references(struct cursor *in, struct pack_references *held)
{
    *held = (struct pack_references){0};
    cursor_get(in, &held->save, sizeof held->save);
    held->since = cursor_varint(in, INT64_MAX);
    held->until = cursor_varint(in, INT64_MAX);
    struct arena scratch = {0};
    size_t count;
    const struct pack_ref *packs = packs_decode(in, &count, &scratch);
    int rc = copy_packs(held, packs, count);
    arena_free(&scratch);
    return rc;
}

static int decode_checkpoint(struct cursor *in, struct checkpoint_state *saved,
                             struct arena *memory)
{
    summary_decode(in, &saved->facts, memory);
    saved->state = (ckpt_state)cursor_varint(in, CKPT_STATE_REMOVED);
    saved->awaits_mirror = cursor_varint(in, 1);
    saved->removed_ms = (int64_t)cursor_varint(in, INT64_MAX);
    saved->metadata_at = cursor_varint(in, INT64_MAX);
    saved->changed_at = cursor_varint(in, INT64_MAX);
    saved->root.size = cursor_varint(in, OBJECT_MAX_BYTES);
    cursor_get(in, &saved->root.check, sizeof saved->root.check);
    TRY(decode_references(in, &saved->held));
    saved->added_at = in->version == 1 ? saved->held.since : cursor_varint(in, INT64_MAX);
    return CKPT_OK;
}

static int decode_committed(struct cursor *in, struct run_state *run, struct map *ids)
{
    TRY(VEC_RESERVE(&run->checkpoints, 1));
    TRY(VEC_RESERVE(&run->attachments, 1));
    struct checkpoint_state saved;
    TRY(decode_checkpoint(in, &saved, &run->memory));
    if (*saved.facts.attachment)
        run->attachments.items[run->attachments.count++] = saved;
    else
        run->checkpoints.items[run->checkpoints.count++] = saved;
    cursor_require(in, !map_get(ids, &saved.facts.id, sizeof(struct uid)));
    return map_mark(ids, &saved.facts.id, sizeof(struct uid));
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
    run->job_policy = (enum job_policy_state)cursor_varint(in, JOB_POLICY_UNRECORDED);
    run->job_rules = policy_decode(in, &run->memory);
    for (size_t left = cursor_varint(in, in->left); left > 0 && in->status == CKPT_OK; left--) {
        TRY(VEC_RESERVE(&run->held_saves, 1));
        TRY(decode_checkpoint(in, &run->held_saves.items[run->held_saves.count++], &run->memory));
    }
    return CKPT_OK;
}

int run_decode(struct run_state *run, struct cursor in)
{
    run->generation = cursor_varint(&in, INT64_MAX);
    run->rules = policy_decode(&in, &run->memory);
    TRY(decode_checkpoints(&in, run));
    for (size_t left = cursor_varint(&in, in.left / 17); left > 0; left--) {
        struct run_tag each = {.name = cursor_text(&in, &run->memory)};
        cursor_get(&in, &each.id, sizeof each.id);
        TRY(VEC_PUSH(&run->tags, each));
    }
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
        run->has_policy = run->rules.count > 0;
        run->job_policy = JOB_POLICY_UNRECORDED;
    } else {
        TRY(decode_second_version(&in, run));
    }
    return cursor_finish(&in);
}

void run_free(struct run_state *run)
{
    VEC_EACH (saved, &run->checkpoints)
        mem_free(saved->held.packs);
    VEC_EACH (attached, &run->attachments)
        mem_free(attached->held.packs);
    VEC_EACH (held, &run->retiring)
        mem_free(held->packs);
    VEC_EACH (each, &run->held_saves)
        mem_free(each->held.packs);
    VEC_FREE(&run->held_saves);
    VEC_FREE(&run->checkpoints);
    VEC_FREE(&run->attachments);
    VEC_FREE(&run->tags);
    VEC_FREE(&run->retiring);
    VEC_FREE(&run->swept);
    arena_free(&run->memory);
    *run = (struct run_state){.name = run->name};
}
