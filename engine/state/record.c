/* Encoding and decoding log records, as docs/format.md gives them. */
#include "engine/state/record.h"

#include <string.h>

enum {
    MAY_BE_SKIPPED = 1 << 0 /* a flag of the envelope, for releases that lack the record's kind */
};

int record_add_id(struct record *record, struct uid id)
{
    /* The array doubles at each power of two. */
    size_t count = record->id_count;
    if ((count & (count - 1)) == 0) {
        struct uid *grown = arena_alloc(&record->arena, count ? 2 * count : 1, sizeof *grown);
        if (!grown)
            return CKPT_ENOMEM;
        if (count > 0)
            memcpy(grown, record->ids, count * sizeof *grown);
        record->ids = grown;
    }
    record->ids[record->id_count++] = id;
    return CKPT_OK;
}

static void encode_manifest(struct buffer *out, const struct record *record)
{
    buffer_put(out, &record->save, sizeof record->save);
    struct description description = record->description;
    description.metadata = description.summary.has_metadata_object ? "" : description.metadata;
    description_encode(out, &description);
    buffer_put_varint(out, record->root.size);
    buffer_put(out, &record->root.check, sizeof record->root.check);
    packs_encode_as(out, record->packs, record->pack_count, record->first_version);
}

static void encode_optional_policy(struct buffer *out, bool present, struct policy policy)
{
    buffer_put_varint(out, present);
    if (present)
        policy_encode(out, policy);
}

static void encode_ids(struct buffer *out, const struct uid *ids, size_t count)
{
    buffer_put_varint(out, count);
    buffer_put(out, ids, count * sizeof *ids);
}

static void encode_body(struct buffer *out, const struct record *record)
{
    switch (record->kind) {
    case RECORD_BEGIN:
        buffer_put(out, &record->save, sizeof record->save);
        buffer_put_varint(out, record->generation);
        buffer_put_varint(out, (uint64_t)record->timeout_ms);
        buffer_put(out, &record->base, sizeof record->base);
        buffer_put(out, &record->claim, sizeof record->claim);
        buffer_put(out, &record->order, sizeof record->order);
        break;
    case RECORD_COMMIT:
        encode_manifest(out, record);
        buffer_put_varint(out, (uint64_t)record->replaces + (record->replaces && record->merges));
        buffer_put_varint(out, record->awaits_mirror);
        encode_optional_policy(out, record->sets_policy, record->policy);
        if (record->first_version)
            break;
        encode_optional_policy(out, record->notes_job_policy, record->job_policy);
        encode_ids(out, record->superseded, record->superseded_count);
        break;
    case RECORD_ERASE:
        encode_ids(out, record->superseded, record->superseded_count);
        encode_ids(out, record->lineages, record->lineage_count);
        buffer_put_varint(out, record->discards);
        break;
    case RECORD_HOLD:
        encode_manifest(out, record);
        break;
    case RECORD_ABORT:
        buffer_put(out, &record->save, sizeof record->save);
        buffer_put_varint(out, (uint64_t)record->status);
        buffer_put_text(out, record->message);
        break;
    case RECORD_UPDATE:
        metrics_encode(out, record->metrics);
        labels_encode(out, record->tags);
        labels_encode(out, record->untags);
        buffer_put_varint(out, record->promotes);
        break;
    case RECORD_POLICY:
        policy_encode(out, record->policy);
        encode_optional_policy(out, record->notes_job_policy, record->job_policy);
        buffer_put_varint(out, record->policy_source);
        break;
    case RECORD_DAMAGE:
    case RECORD_CLEAR:
        buffer_put_varint(out, record->damaged_count);
        buffer_put(out, record->damaged, record->damaged_count * sizeof(struct location));
        break;
    case RECORD_SWEEP:
        buffer_put_varint(out, record->swept);
        break;
    case RECORD_RESET:
        buffer_put(out, record->state, record->state_size);
        break;
    case RECORD_REMOVE:
        buffer_put_varint(out, record->discards);
        break;
    case RECORD_MIRROR:
        buffer_put_text(out, record->mirror);
        break;
    case RECORD_RELEASE:
    case RECORD_NONE:
    case RECORD_SKIPPED:
        break;
    }
}

int record_encode(struct buffer *out, const struct record *record)
{
    envelope_begin_as(out, OBJECT_RECORD,
                      record_fits_first_format(record) ? 1 : envelope_version(OBJECT_RECORD), 0);
    buffer_put_varint(out, record->number);
    buffer_put(out, &record->previous, sizeof record->previous);
    buffer_put(out, &record->nonce, sizeof record->nonce);
    buffer_put_varint(out, (uint64_t)record->time_ms);
    buffer_put_varint(out, record->kind);
    buffer_put_text(out, record->run);
    encode_ids(out, record->ids, record->id_count);
    encode_body(out, record);
    return envelope_seal(out);
}

static struct uid *decode_ids(struct cursor *in, size_t *count, struct arena *arena)
{
    struct uid *ids = cursor_array(in, count, sizeof(struct uid), arena, sizeof(struct uid));
    for (size_t i = 0; i < *count; i++)
        cursor_get(in, &ids[i], sizeof(struct uid));
    return ids;
}

static bool decode_optional_policy(struct cursor *in, struct policy *policy, struct arena *arena)
{
    bool present = cursor_varint(in, 1);
    if (present)
        *policy = policy_decode(in, arena);
    return present;
}

static void decode_manifest(struct cursor *in, struct record *out)
{
    cursor_get(in, &out->save, sizeof out->save);
    description_decode(in, &out->description, &out->arena);
    out->root.size = cursor_varint(in, OBJECT_MAX_BYTES);
    cursor_get(in, &out->root.check, sizeof out->root.check);
    out->packs = packs_decode(in, &out->pack_count, &out->arena);
}

static void decode_commit(struct cursor *in, struct record *out)
{
    decode_manifest(in, out);
    uint64_t replaces = cursor_varint(in, 2);
    out->replaces = replaces > 0;
    out->merges = replaces > 1;
    out->awaits_mirror = cursor_varint(in, 1);
    out->sets_policy = decode_optional_policy(in, &out->policy, &out->arena);
    if (in->version == 1) {
        out->notes_job_policy = out->sets_policy;
        out->job_policy = out->policy;
        return;
    }
    out->notes_job_policy = decode_optional_policy(in, &out->job_policy, &out->arena);
    out->superseded = decode_ids(in, &out->superseded_count, &out->arena);
}

static void decode_body(struct cursor *in, struct record *out)
{
    switch (out->kind) {
    case RECORD_BEGIN:
        cursor_get(in, &out->save, sizeof out->save);
        out->generation = cursor_varint(in, INT64_MAX);
        out->timeout_ms = (int64_t)cursor_varint(in, INT32_MAX);
        cursor_get(in, &out->base, sizeof out->base);
        if (in->version == 1)
            break;
        cursor_get(in, &out->claim, sizeof out->claim);
        cursor_get(in, &out->order, sizeof out->order);
        break;
    case RECORD_COMMIT:
        decode_commit(in, out);
        break;
    case RECORD_HOLD:
        decode_manifest(in, out);
        break;
    case RECORD_SKIPPED:
        out->run = "";
        out->id_count = 0;
        cursor_skip(in, in->left);
        break;
    case RECORD_ABORT:
        cursor_get(in, &out->save, sizeof out->save);
        out->status = (int)cursor_varint(in, INT32_MAX);
        out->message = cursor_text(in, &out->arena);
        break;
    case RECORD_UPDATE:
        out->metrics = metrics_decode(in, &out->arena);
        out->tags = labels_decode(in, &out->arena);
        out->untags = labels_decode(in, &out->arena);
        out->promotes = cursor_varint(in, 1);
        break;
    case RECORD_POLICY:
        out->sets_policy = true;
        out->policy = policy_decode(in, &out->arena);
        if (in->version == 1)
            break;
        out->notes_job_policy = decode_optional_policy(in, &out->job_policy, &out->arena);
        out->policy_source = (enum policy_source)cursor_varint(in, POLICY_FOLLOWED);
        break;
    case RECORD_DAMAGE:
    case RECORD_CLEAR:
        out->damaged = cursor_array(in, &out->damaged_count, sizeof(struct location), &out->arena,
                                    sizeof(struct location));
        for (size_t i = 0; i < out->damaged_count; i++)
            cursor_get(in, &out->damaged[i], sizeof(struct location));
        break;
    case RECORD_SWEEP:
        out->swept = cursor_varint(in, out->number);
        break;
    case RECORD_RESET:
        out->state_version = in->version;
        out->state_size = in->left;
        out->state = arena_copy(&out->arena, in->at, in->left);
        cursor_skip(in, in->left);
        if (!out->state)
            in->status = CKPT_ENOMEM;
        break;
    case RECORD_REMOVE:
        out->discards = in->version != 1 && cursor_varint(in, 1);
        break;
    case RECORD_ERASE:
        out->superseded = decode_ids(in, &out->superseded_count, &out->arena);
        out->lineages = decode_ids(in, &out->lineage_count, &out->arena);
        out->discards = cursor_varint(in, 1);
        break;
    case RECORD_MIRROR:
        out->mirror = cursor_text(in, &out->arena);
        break;
    case RECORD_RELEASE:
        break;
    case RECORD_NONE:
        cursor_require(in, false);
    }
}

int record_decode(struct record *out, const struct buffer *object)
{
    *out = (struct record){0};
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_RECORD));
    out->number = cursor_varint(&in, INT64_MAX);
    cursor_get(&in, &out->previous, sizeof out->previous);
    cursor_get(&in, &out->nonce, sizeof out->nonce);
    out->time_ms = (int64_t)cursor_varint(&in, INT64_MAX);
    uint64_t kind = cursor_varint(&in, UINT64_MAX);
    if (kind >= RECORD_SKIPPED && !(envelope_flags(object) & MAY_BE_SKIPPED))
        return fail(CKPT_EVERSION, "it is of a kind from a newer format: upgrade Chunkpoint");
    out->kind = (enum record_kind)min_u64(kind, RECORD_SKIPPED);
    out->run = cursor_text(&in, &out->arena);
    out->ids = decode_ids(&in, &out->id_count, &out->arena);
    decode_body(&in, out);
    int rc = cursor_finish(&in);
    if (rc != CKPT_OK)
        record_free(out);
    return rc;
}

void record_free(struct record *record)
{
    arena_free(&record->arena);
    *record = (struct record){0};
}
