/* A run's section of a snapshot. Stored bytes are untrusted. */
#include "engine/state/run_state.h"

#include "base/map.h"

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
    buffer_put_varint(out, run->erased_at);
    buffer_put_varint(out, run->erased_generation);
    buffer_put_varint(out, run->erased.count);
    VEC_EACH (erased, &run->erased) {
        buffer_put(out, &erased->lineage, sizeof erased->lineage);
        buffer_put_varint(out, erased->generation);
        buffer_put_varint(out, erased->discards);
    }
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
    int rc = pack_references_copy(references, packs, count);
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

static int decode_erased(struct cursor *in, struct run_state *run)
{
    run->erased_at = cursor_varint(in, INT64_MAX);
    run->erased_generation = cursor_varint(in, INT64_MAX);
    for (size_t left = cursor_varint(in, in->left / 18); left > 0; left--) {
        struct erased_history erased;
        cursor_get(in, &erased.lineage, sizeof erased.lineage);
        erased.generation = cursor_varint(in, INT64_MAX);
        erased.discards = cursor_varint(in, 1);
        TRY(VEC_PUSH(&run->erased, erased));
    }
    return CKPT_OK;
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
    TRY(run_tags_decode(in, &run->deleted_tags, &run->arena));
    return decode_erased(in, run);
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
