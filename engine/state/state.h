/* A store as its log has it: the result of applying every record in order.
 *
 * A run from a snapshot stays encoded until someone asks for it, so opening a store and working on
 * one run costs about the same however many others it holds. Zero is the empty store. */
#ifndef ENGINE_STATE_STATE_H
#define ENGINE_STATE_STATE_H

#include "engine/state/run_state.h"

typedef struct run_slot {
    run_state run;       /* only its name, until state_open_run */
    uint64_t changed_at; /* the last record that touched it */
    cursor encoded;      /* `at` is NULL once decoded */
    VEC(buffer) waiting; /* records since then */
} run_slot;

typedef struct open_save {
    uid save;
    const char *run;
    uint64_t began_at;
    uint64_t generation;
    int64_t began_ms, lease_ms;
    uid base;
} open_save;

typedef struct base_use {
    uid user, base;
} base_use;

typedef struct state {
    uint64_t number; /* of the last record */
    checksum check;
    uint64_t broken_at;  /* the first missing or bad record since the last repair, or 0 */
    uint64_t reset_at;   /* the last repair; the log before it no longer counts */
    uint64_t retired_at; /* the last record that left something to clean up */
    uint64_t swept;
    VEC(run_slot *) runs; /* by name */
    VEC(open_save) open;
    VEC(base_use) bases;
    VEC(location) damaged;
    arena memory;
    buffer source; /* what encoded runs point into */
} state;

/* Applies a record, which `object` encodes. A failure leaves the state fit only to be freed. */
int state_apply(state *now, const record *change, const buffer *object);

/* Applies a record that is not in the log, and leaves the state at the one that it was. */
int state_pretend(state *now, const record *change);

/* Sets `*run` to NULL if the store has no such run. It lasts until the state next changes. */
int state_find_run(run_state **run, state *now, const char *name);
int state_open_run(run_state **run, const state *now, run_slot *slot);

/* Decodes every run, so that callers may use each slot's `run` directly. */
int state_open_all(state *now);

const open_save *state_find_open(const state *now, uid save);

/* Whether a newer job has claimed its run, which may be NULL, so that it can never commit. */
static inline bool open_save_is_fenced(const open_save *open, const run_state *run)
{
    return run && open->generation != 0 && open->generation < run->generation;
}

/* Whether a checkpoint, or an open or held save, names this checkpoint as its base. */
bool state_is_base(const state *now, uid id);

/* Whether an open save may be reusing the packs of a retired holding. */
bool state_is_pinned(const state *now, const holding *held);

/* The last record up to which nothing retired is pinned. */
uint64_t state_sweepable(const state *now);

/* CKPT_ECORRUPT, saying that `what` must wait for a repair, if the log is damaged. */
int state_require_whole(const state *now, const char *what);

/* Appends the encoding. */
int state_encode(buffer *out, state *now);

/* Decodes `body`, which lies inside `source`. The state takes `source`, even on failure. */
int state_decode(state *out, buffer *source, cursor body);
void state_free(state *now);

#endif
