/* Applying records to the store-wide state, and encoding it for snapshots. run_apply.c and
 * run_encoding.c do the same for each run. */
#include "engine/state/state.h"

#include <inttypes.h>
#include <string.h>

/* Past this many waiting records a run is decoded, so a long-lived handle's memory stays level. */
enum {
    MAX_WAITING = 256
};

/* The index at which a run is, or would be. */
static size_t run_index(const struct state *state, const char *name, bool *found)
{
    size_t low = 0, high = state->runs.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(state->runs.items[middle]->run.name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *found = low < state->runs.count && strcmp(state->runs.items[low]->run.name, name) == 0;
    return low;
}

static int find_or_add_slot(struct run_slot **out, struct state *state, const char *name)
{
    bool found;
    size_t at = run_index(state, name, &found);
    if (!found) {
        struct run_slot *slot = arena_alloc(&state->arena, 1, sizeof *slot);
        const char *copy = slot ? arena_strdup(&state->arena, name) : NULL;
        TRY(copy ? VEC_RESERVE(&state->runs, 1) : CKPT_ENOMEM);
        slot->run.name = copy;
        memmove(state->runs.items + at + 1, state->runs.items + at,
                (state->runs.count++ - at) * sizeof(struct run_slot *));
        state->runs.items[at] = slot;
    }
    *out = state->runs.items[at];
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
        struct record record;
        TRY(record_decode(&record, object));
        int rc = run_apply(&slot->run, &record);
        record_free(&record);
        TRY(rc);
    }
    return CKPT_OK;
}

int state_open_run(struct run_state **run, const struct state *state, struct run_slot *slot)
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
    return run_forget_swept(*run, state->swept);
}

int state_find_run(struct run_state **run, struct state *state, const char *name)
{
    bool found;
    size_t at = run_index(state, name, &found);
    *run = NULL;
    return found ? state_open_run(run, state, state->runs.items[at]) : CKPT_OK;
}

int state_find_listed_run(struct run_state **run, struct state *state, const char *name)
{
    bool found;
    size_t at = run_index(state, name, &found);
    *run = NULL;
    return found && !state->runs.items[at]->is_erased ? state_find_run(run, state, name) : CKPT_OK;
}

int state_read_run(const struct run_state **run, struct state *state, const char *name)
{
    static const struct run_state empty = {.name = ""};
    struct run_state *found;
    int rc = state_find_run(&found, state, name);
    *run = found ? found : &empty;
    return rc;
}

int state_open_all(struct state *state)
{
    struct run_state *run;
    VEC_EACH (slot, &state->runs)
        TRY(state_open_run(&run, state, *slot));
    return CKPT_OK;
}

bool slot_may_name(const struct run_slot *slot, struct uid id)
{
    bool may = !slot->encoded.at || memmem(slot->encoded.at, slot->encoded.left, &id, sizeof id);
    VEC_EACH (object, &slot->waiting)
        may = may || memmem(object->data, object->size, &id, sizeof id);
    return may;
}

const struct open_save *state_find_open(const struct state *state, struct uid save)
{
    VEC_EACH (open, &state->open)
        if (uid_equal(open->save, save))
            return open;
    return NULL;
}

bool state_is_base(const struct state *state, struct uid id)
{
    VEC_EACH (use, &state->bases)
        if (uid_equal(use->base, id))
            return true;
    VEC_EACH (open, &state->open)
        if (uid_equal(open->base, id))
            return true;
    return false;
}

bool state_is_pinned(const struct state *state, const struct pack_references *references)
{
    VEC_EACH (open, &state->open)
        if (references->since != 0 && references->since < open->began_at &&
            open->began_at < references->until)
            return true;
    return false;
}

uint64_t state_sweepable(const struct state *state)
{
    uint64_t limit = state->number;
    VEC_EACH (open, &state->open)
        limit = min_u64(limit, open->began_at);
    return limit;
}

int state_require_undamaged(const struct state *state, const char *what)
{
    if (state->broken_at == 0)
        return CKPT_OK;
    return fail(CKPT_ECORRUPT,
                "the store's log is damaged at record %" PRIu64
                ", so %s must wait for `chunkpoint repair`",
                state->broken_at, what);
}

static void close_save(struct state *state, struct uid save)
{
    struct open_save *open = (struct open_save *)state_find_open(state, save);
    if (open)
        *open = state->open.items[--state->open.count];
}

static void release_base(struct state *state, struct uid user)
{
    for (size_t i = state->bases.count; i-- > 0;)
        if (uid_equal(state->bases.items[i].user, user))
            state->bases.items[i] = state->bases.items[--state->bases.count];
}

static int apply_to_locations(struct state *state, const struct record *record)
{
    for (const struct location *location = record->damaged;
         location && location < record->damaged + record->damaged_count; location++) {
        if (record->kind == RECORD_DAMAGE)
            TRY(VEC_PUSH(&state->damaged, *location));
        for (size_t i = state->damaged.count; record->kind == RECORD_CLEAR && i-- > 0;)
            if (memcmp(&state->damaged.items[i], location, sizeof *location) == 0)
                state->damaged.items[i] = state->damaged.items[--state->damaged.count];
    }
    return CKPT_OK;
}

static int apply_to_store(struct state *state, const struct record *record, const char *run)
{
    const struct summary *summary = &record->description.summary;
    bool commits = record->kind == RECORD_COMMIT, holds = record->kind == RECORD_HOLD;
    bool ends_things = record->kind == RECORD_BEGIN || commits || record->kind == RECORD_REMOVE ||
                       record->kind == RECORD_ERASE;
    if (record->kind == RECORD_ABORT || record->kind == RECORD_ERASE || record->replaces ||
        record->superseded_count > 0 || (ends_things && record->id_count > 0))
        state->retired_at = record->number;
    if (commits || holds || record->kind == RECORD_ABORT) {
        close_save(state, record->save);
        release_base(state, record->save);
    }
    for (size_t i = 0; i < record->superseded_count; i++) {
        close_save(state, record->superseded[i]);
        release_base(state, record->superseded[i]);
    }
    if ((commits || holds) && uid_is_set(summary->base))
        TRY(VEC_PUSH(&state->bases,
                     (struct base_use){holds ? record->save : summary->id, summary->base}));
    for (size_t i = 0; ends_things && i < record->id_count; i++) {
        if (record->kind == RECORD_BEGIN)
            close_save(state, record->ids[i]);
        else
            release_base(state, record->ids[i]);
    }
    if (record->kind == RECORD_BEGIN)
        TRY(VEC_PUSH(&state->open,
                     (struct open_save){record->save, run, record->number, record->generation,
                                        record->time_ms, record->timeout_ms, record->base,
                                        record->order}));
    state->swept = max_u64(state->swept, record->swept);
    return apply_to_locations(state, record);
}

/* What a job of the removed run may still append, such as a claim, does not. */
static bool uses_name(const struct record *record)
{
    return record->kind == RECORD_COMMIT || record->kind == RECORD_HOLD ||
           (record->kind == RECORD_POLICY && record->policy_source != POLICY_FOLLOWED);
}

static int apply_to_run(struct state *state, struct run_slot *slot, const struct record *record,
                        const struct buffer *object)
{
    slot->changed_at = record->number;
    slot->is_erased = record->kind == RECORD_ERASE || (slot->is_erased && !uses_name(record));
    if (object && slot->encoded.at && slot->waiting.count < MAX_WAITING) {
        TRY(VEC_PUSH(&slot->waiting, (struct buffer){0}));
        struct buffer *copy = &slot->waiting.items[slot->waiting.count - 1];
        buffer_put(copy, object->data, object->size);
        return buffer_status(copy);
    }
    struct run_state *run;
    TRY(state_open_run(&run, state, slot));
    return run_apply(run, record);
}

static int apply_reset(struct state *state, const struct record *record)
{
    struct buffer source = {0};
    buffer_put(&source, record->state, record->state_size);
    TRY(buffer_status(&source));
    state_free(state);
    struct cursor body = cursor_over(source.data, source.size);
    body.version = record->state_version;
    TRY(state_decode(state, &source, body));
    state->reset_at = record->number;
    return CKPT_OK;
}

static int apply_effects(struct state *state, const struct record *record,
                         const struct buffer *object)
{
    struct run_slot *slot = NULL;
    if (record->kind == RECORD_RESET)
        TRY(apply_reset(state, record));
    else if (record->run && *record->run)
        TRY(find_or_add_slot(&slot, state, record->run));
    TRY(apply_to_store(state, record, slot ? slot->run.name : ""));
    return slot ? apply_to_run(state, slot, record, object) : CKPT_OK;
}

int state_apply_unlogged(struct state *state, const struct record *record)
{
    return apply_effects(state, record, NULL);
}

int state_apply(struct state *state, const struct record *record, const struct buffer *object)
{
    TRY(apply_effects(state, record, object));
    state->number = record->number;
    state->check = envelope_checksum(object);
    return CKPT_OK;
}

static int encode_slot(struct buffer *out, struct state *state, struct run_slot *slot,
                       struct buffer *scratch)
{
    struct cursor section = slot->encoded;
    if (!section.at || section.version == 1 || slot->waiting.count > 0) {
        struct run_state *run;
        TRY(state_open_run(&run, state, slot));
        scratch->size = 0;
        run_encode(scratch, run);
        TRY(buffer_status(scratch));
        section = cursor_over(scratch->data, scratch->size);
    }
    buffer_put_text(out, slot->run.name);
    buffer_put_varint(out, slot->changed_at);
    buffer_put_varint(out, slot->is_erased);
    buffer_put_varint(out, section.left);
    buffer_put(out, section.at, section.left);
    return CKPT_OK;
}

int state_encode(struct buffer *out, struct state *state)
{
    buffer_put_varint(out, state->number);
    buffer_put(out, &state->check, sizeof state->check);
    buffer_put_varint(out, state->reset_at);
    buffer_put_varint(out, state->retired_at);
    buffer_put_varint(out, state->swept);
    buffer_put_varint(out, state->open.count);
    VEC_EACH (open, &state->open) {
        buffer_put(out, &open->save, sizeof open->save);
        buffer_put_text(out, open->run);
        buffer_put_varint(out, open->began_at);
        buffer_put_varint(out, open->generation);
        buffer_put_varint(out, (uint64_t)open->began_ms);
        buffer_put_varint(out, (uint64_t)open->timeout_ms);
        buffer_put(out, &open->base, sizeof open->base);
        buffer_put(out, &open->order, sizeof open->order);
    }
    buffer_put_varint(out, state->bases.count);
    buffer_put(out, state->bases.items, state->bases.count * sizeof(struct base_use));
    buffer_put_varint(out, state->damaged.count);
    buffer_put(out, state->damaged.items, state->damaged.count * sizeof(struct location));
    buffer_put_varint(out, state->runs.count);
    struct buffer scratch = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < state->runs.count; i++)
        rc = encode_slot(out, state, state->runs.items[i], &scratch);
    buffer_free(&scratch);
    return rc == CKPT_OK ? buffer_status(out) : rc;
}

static int decode_lists(struct state *out, struct cursor *in)
{
    for (size_t left = cursor_varint(in, in->left / 37); left > 0; left--) {
        struct open_save open = {0};
        cursor_get(in, &open.save, sizeof open.save);
        open.run = cursor_text(in, &out->arena);
        open.began_at = cursor_varint(in, INT64_MAX);
        open.generation = cursor_varint(in, INT64_MAX);
        open.began_ms = (int64_t)cursor_varint(in, INT64_MAX);
        open.timeout_ms = (int64_t)cursor_varint(in, INT32_MAX);
        cursor_get(in, &open.base, sizeof open.base);
        if (in->version != 1)
            cursor_get(in, &open.order, sizeof open.order);
        TRY(VEC_PUSH(&out->open, open));
    }
    for (size_t left = cursor_varint(in, in->left / sizeof(struct base_use)); left > 0; left--) {
        struct base_use use;
        cursor_get(in, &use, sizeof use);
        TRY(VEC_PUSH(&out->bases, use));
    }
    for (size_t left = cursor_varint(in, in->left / sizeof(struct location)); left > 0; left--) {
        struct location location;
        cursor_get(in, &location, sizeof location);
        TRY(VEC_PUSH(&out->damaged, location));
    }
    for (size_t left = cursor_varint(in, in->left); left > 0 && in->status == CKPT_OK; left--) {
        struct run_slot *slot;
        TRY(find_or_add_slot(&slot, out, cursor_text(in, &out->arena)));
        slot->changed_at = cursor_varint(in, INT64_MAX);
        slot->is_erased = in->version != 1 && cursor_varint(in, 1);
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

void state_free(struct state *state)
{
    VEC_EACH (slot, &state->runs) {
        run_free(&(*slot)->run);
        drop_waiting(*slot);
    }
    VEC_FREE(&state->runs);
    VEC_FREE(&state->open);
    VEC_FREE(&state->bases);
    VEC_FREE(&state->damaged);
    arena_free(&state->arena);
    buffer_free(&state->source);
    *state = (struct state){0};
}
