#include "engine/state/state.h"

#include <inttypes.h>
#include <string.h>

/* Past this many waiting records a run is decoded, so a long-lived handle's memory stays level. */
enum {
    MAX_WAITING = 256
};

/* The index at which a run is, or would be. */
static size_t run_index(const struct state *now, const char *name, bool *found)
{
    size_t low = 0, high = now->runs.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(now->runs.items[middle]->run.name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *found = low < now->runs.count && strcmp(now->runs.items[low]->run.name, name) == 0;
    return low;
}

static int find_or_add_slot(struct run_slot **out, struct state *now, const char *name)
{
    bool found;
    size_t at = run_index(now, name, &found);
    if (!found) {
        struct run_slot *slot = arena_alloc(&now->memory, 1, sizeof *slot);
        const char *copy = slot ? arena_strdup(&now->memory, name) : NULL;
        TRY(copy ? VEC_RESERVE(&now->runs, 1) : CKPT_ENOMEM);
        slot->run.name = copy;
        memmove(now->runs.items + at + 1, now->runs.items + at,
                (now->runs.count++ - at) * sizeof(struct run_slot *));
        now->runs.items[at] = slot;
    }
    *out = now->runs.items[at];
    return CKPT_OK;
}

static void drop_waiting(struct run_slot *slot)
{
    VEC_EACH (object, &slot->waiting)
        buffer_free(object);
    VEC_FREE(&slot->waiting);
}

static int decode_slot(struct run_slot *slot)
{
    TRY(run_decode(&slot->run, slot->encoded));
    VEC_EACH (object, &slot->waiting) {
        struct record change;
        TRY(record_decode(&change, object));
        int rc = run_apply(&slot->run, &change);
        record_free(&change);
        TRY(rc);
    }
    return CKPT_OK;
}

int state_open_run(struct run_state **run, const struct state *now, struct run_slot *slot)
{
    *run = &slot->run;
    if (slot->encoded.at) {
        int rc = decode_slot(slot);
        if (rc != CKPT_OK) {
            run_free(&slot->run);
            return fail_within(rc, "run \"%s\" in the log's snapshot", slot->run.name);
        }
        slot->encoded.at = NULL;
        drop_waiting(slot);
    }
    return run_forget_swept(*run, now->swept);
}

int state_find_run(struct run_state **run, struct state *now, const char *name)
{
    bool found;
    size_t at = run_index(now, name, &found);
    *run = NULL;
    return found ? state_open_run(run, now, now->runs.items[at]) : CKPT_OK;
}

int state_open_all(struct state *now)
{
    struct run_state *run;
    VEC_EACH (slot, &now->runs)
        TRY(state_open_run(&run, now, *slot));
    return CKPT_OK;
}

const struct open_save *state_find_open(const struct state *now, struct uid save)
{
    VEC_EACH (open, &now->open)
        if (uid_equal(open->save, save))
            return open;
    return NULL;
}

bool state_is_base(const struct state *now, struct uid id)
{
    VEC_EACH (use, &now->bases)
        if (uid_equal(use->base, id))
            return true;
    VEC_EACH (open, &now->open)
        if (uid_equal(open->base, id))
            return true;
    return false;
}

bool state_is_pinned(const struct state *now, const struct pack_references *held)
{
    VEC_EACH (open, &now->open)
        if (held->since != 0 && held->since < open->began_at && open->began_at < held->until)
            return true;
    return false;
}

uint64_t state_sweepable(const struct state *now)
{
    uint64_t limit = now->number;
    VEC_EACH (open, &now->open)
        limit = min_u64(limit, open->began_at);
    return limit;
}

int state_require_whole(const struct state *now, const char *what)
{
    if (now->broken_at == 0)
        return CKPT_OK;
    return fail(CKPT_ECORRUPT,
                "the store's log is damaged at record %" PRIu64
                ", so %s must wait for `chunkpoint repair`",
                now->broken_at, what);
}

static void close_save(struct state *now, struct uid save)
{
    struct open_save *open = (struct open_save *)state_find_open(now, save);
    if (open)
        *open = now->open.items[--now->open.count];
}

static void release_base(struct state *now, struct uid user)
{
    for (size_t i = now->bases.count; i-- > 0;)
        if (uid_equal(now->bases.items[i].user, user))
            now->bases.items[i] = now->bases.items[--now->bases.count];
}

static int apply_to_places(struct state *now, const struct record *change)
{
    for (const struct location *place = change->damaged;
         place && place < change->damaged + change->damaged_count; place++) {
        if (change->kind == RECORD_DAMAGE)
            TRY(VEC_PUSH(&now->damaged, *place));
        for (size_t i = now->damaged.count; change->kind == RECORD_CLEAR && i-- > 0;)
            if (memcmp(&now->damaged.items[i], place, sizeof *place) == 0)
                now->damaged.items[i] = now->damaged.items[--now->damaged.count];
    }
    return CKPT_OK;
}

static int apply_to_store(struct state *now, const struct record *change, const char *run)
{
    const struct summary *facts = &change->said.facts;
    bool commits = change->kind == RECORD_COMMIT, holds = change->kind == RECORD_HOLD;
    bool ends_things = change->kind == RECORD_BEGIN || commits || change->kind == RECORD_REMOVE;
    if (change->kind == RECORD_ABORT || change->replaces || change->superseded_count > 0 ||
        (ends_things && change->id_count > 0))
        now->retired_at = change->number;
    if (commits || holds || change->kind == RECORD_ABORT) {
        close_save(now, change->save);
        release_base(now, change->save);
    }
    for (size_t i = 0; i < change->superseded_count; i++)
        release_base(now, change->superseded[i]);
    if ((commits || holds) && uid_is_set(facts->base))
        TRY(VEC_PUSH(&now->bases,
                     (struct base_use){holds ? change->save : facts->id, facts->base}));
    for (size_t i = 0; ends_things && i < change->id_count; i++) {
        if (change->kind == RECORD_BEGIN)
            close_save(now, change->ids[i]);
        else
            release_base(now, change->ids[i]);
    }
    if (change->kind == RECORD_BEGIN)
        TRY(VEC_PUSH(&now->open,
                     (struct open_save){change->save, run, change->number, change->generation,
                                        change->time_ms, change->lease_ms, change->base}));
    now->swept = max_u64(now->swept, change->swept);
    return apply_to_places(now, change);
}

static int apply_to_run(struct state *now, struct run_slot *slot, const struct record *change,
                        const struct buffer *object)
{
    slot->changed_at = change->number;
    if (object && slot->encoded.at && slot->waiting.count < MAX_WAITING) {
        TRY(VEC_PUSH(&slot->waiting, (struct buffer){0}));
        struct buffer *copy = &slot->waiting.items[slot->waiting.count - 1];
        buffer_put(copy, object->data, object->size);
        return buffer_status(copy);
    }
    struct run_state *run;
    TRY(state_open_run(&run, now, slot));
    return run_apply(run, change);
}

static int apply_reset(struct state *now, const struct record *change)
{
    struct buffer source = {0};
    buffer_put(&source, change->state, change->state_size);
    TRY(buffer_status(&source));
    state_free(now);
    struct cursor body = cursor_over(source.data, source.size);
    body.version = change->state_version;
    TRY(state_decode(now, &source, body));
    now->reset_at = change->number;
    return CKPT_OK;
}

static int apply_effects(struct state *now, const struct record *change,
                         const struct buffer *object)
{
    struct run_slot *slot = NULL;
    if (change->kind == RECORD_RESET)
        TRY(apply_reset(now, change));
    else if (change->run && *change->run)
        TRY(find_or_add_slot(&slot, now, change->run));
    TRY(apply_to_store(now, change, slot ? slot->run.name : ""));
    return slot ? apply_to_run(now, slot, change, object) : CKPT_OK;
}

int state_pretend(struct state *now, const struct record *change)
{
    return apply_effects(now, change, NULL);
}

int state_apply(struct state *now, const struct record *change, const struct buffer *object)
{
    TRY(apply_effects(now, change, object));
    now->number = change->number;
    now->check = envelope_checksum(object);
    return CKPT_OK;
}

static int encode_slot(struct buffer *out, struct state *now, struct run_slot *slot,
                       struct buffer *scratch)
{
    struct cursor section = slot->encoded;
    if (!section.at || section.version == 1 || slot->waiting.count > 0) {
        struct run_state *run;
        TRY(state_open_run(&run, now, slot));
        scratch->size = 0;
        run_encode(scratch, run);
        TRY(buffer_status(scratch));
        section = cursor_over(scratch->data, scratch->size);
    }
    buffer_put_text(out, slot->run.name);
    buffer_put_varint(out, slot->changed_at);
    buffer_put_varint(out, section.left);
    buffer_put(out, section.at, section.left);
    return CKPT_OK;
}

int state_encode(struct buffer *out, struct state *now)
{
    buffer_put_varint(out, now->number);
    buffer_put(out, &now->check, sizeof now->check);
    buffer_put_varint(out, now->reset_at);
    buffer_put_varint(out, now->retired_at);
    buffer_put_varint(out, now->swept);
    buffer_put_varint(out, now->open.count);
    VEC_EACH (open, &now->open) {
        buffer_put(out, &open->save, sizeof open->save);
        buffer_put_text(out, open->run);
        buffer_put_varint(out, open->began_at);
        buffer_put_varint(out, open->generation);
        buffer_put_varint(out, (uint64_t)open->began_ms);
        buffer_put_varint(out, (uint64_t)open->lease_ms);
        buffer_put(out, &open->base, sizeof open->base);
    }
    buffer_put_varint(out, now->bases.count);
    buffer_put(out, now->bases.items, now->bases.count * sizeof(struct base_use));
    buffer_put_varint(out, now->damaged.count);
    buffer_put(out, now->damaged.items, now->damaged.count * sizeof(struct location));
    buffer_put_varint(out, now->runs.count);
    struct buffer scratch = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < now->runs.count; i++)
        rc = encode_slot(out, now, now->runs.items[i], &scratch);
    buffer_free(&scratch);
    return rc == CKPT_OK ? buffer_status(out) : rc;
}

static int decode_lists(struct state *out, struct cursor *in)
{
    for (size_t left = cursor_varint(in, in->left / 37); left > 0; left--) {
        struct open_save open;
        cursor_get(in, &open.save, sizeof open.save);
        open.run = cursor_text(in, &out->memory);
        open.began_at = cursor_varint(in, INT64_MAX);
        open.generation = cursor_varint(in, INT64_MAX);
        open.began_ms = (int64_t)cursor_varint(in, INT64_MAX);
        open.lease_ms = (int64_t)cursor_varint(in, INT32_MAX);
        cursor_get(in, &open.base, sizeof open.base);
        TRY(VEC_PUSH(&out->open, open));
    }
    for (size_t left = cursor_varint(in, in->left / sizeof(struct base_use)); left > 0; left--) {
        struct base_use use;
        cursor_get(in, &use, sizeof use);
        TRY(VEC_PUSH(&out->bases, use));
    }
    for (size_t left = cursor_varint(in, in->left / sizeof(struct location)); left > 0; left--) {
        struct location place;
        cursor_get(in, &place, sizeof place);
        TRY(VEC_PUSH(&out->damaged, place));
    }
    for (size_t left = cursor_varint(in, in->left); left > 0 && in->status == CKPT_OK; left--) {
        struct run_slot *slot;
        TRY(find_or_add_slot(&slot, out, cursor_text(in, &out->memory)));
        slot->changed_at = cursor_varint(in, INT64_MAX);
        size_t size = cursor_varint(in, in->left);
        slot->encoded = cursor_over(cursor_skip(in, size), size);
        slot->encoded.version = in->version;
    }
    return cursor_finish(in);
}

int state_decode(struct state *out, struct buffer *source, struct cursor body)
{
    *out = (struct state){.source = *source};
    *source = (struct buffer){0};
    out->number = cursor_varint(&body, INT64_MAX);
    cursor_get(&body, &out->check, sizeof out->check);
    out->reset_at = cursor_varint(&body, INT64_MAX);
    out->retired_at = cursor_varint(&body, INT64_MAX);
    out->swept = cursor_varint(&body, INT64_MAX);
    int rc = decode_lists(out, &body);
    if (rc != CKPT_OK)
        state_free(out);
    return rc;
}

void state_free(struct state *now)
{
    VEC_EACH (slot, &now->runs) {
        run_free(&(*slot)->run);
        drop_waiting(*slot);
    }
    VEC_FREE(&now->runs);
    VEC_FREE(&now->open);
    VEC_FREE(&now->bases);
    VEC_FREE(&now->damaged);
    arena_free(&now->memory);
    buffer_free(&now->source);
    *now = (struct state){0};
}
