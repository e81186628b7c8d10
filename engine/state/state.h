/* The state of a store: the result of applying every record of its log in order.
 *
 * A run from a snapshot stays encoded until someone asks for it, so opening a store and working on
 * one run costs about the same however many others it holds. Zero is the empty store. */
#ifndef ENGINE_STATE_STATE_H
#define ENGINE_STATE_STATE_H

#include "engine/state/run_state.h"

struct run_slot {
    struct run_state run;       /* only its name, until state_open_run */
    uint64_t changed_at;        /* the last record that touched it */
    bool is_erased;             /* its name has not been used since, so users do not see it */
    struct cursor encoded;      /* `at` is NULL once decoded */
    VEC(struct buffer) waiting; /* records since then */
};

struct open_save {
    struct uid save;
    const char *run;
    uint64_t began_at;
    uint64_t generation;
    int64_t began_ms, timeout_ms;
    struct uid base;
    struct joint_order order;
};

struct base_use {
    struct uid user, base;
};

struct state {
    uint64_t number; /* of the last record */
    struct checksum check;
    uint64_t broken_at;  /* the first missing or bad record since the last repair, or 0 */
    uint64_t reset_at;   /* the last repair; the log before it no longer counts */
    uint64_t retired_at; /* the last record that left something to clean up */
    uint64_t swept;
    VEC(struct run_slot *) runs; /* by name */
    VEC(struct open_save) open;
    VEC(struct base_use) bases;
    VEC(struct location) damaged;
    struct arena arena;
    struct buffer source; /* what encoded runs point into */
};

/* Applies a record, which `object` encodes. A failure leaves the state fit only to be freed. */
int state_apply(struct state *state, const struct record *record, const struct buffer *object);

/* Applies a record that is not in the log, and leaves the state at the one that it was. */
int state_apply_unlogged(struct state *state, const struct record *record);

/* Sets `*run` to NULL if the store has no such run. It lasts until the state next changes. */
int state_find_run(struct run_state **run, struct state *state, const char *name);

/* Likewise, as users see it: NULL also for one that has been removed. */
int state_find_listed_run(struct run_state **run, struct state *state, const char *name);

/* Likewise, but for a run that the store lacks it gives an empty one. */
int state_read_run(const struct run_state **run, struct state *state, const char *name);
int state_open_run(struct run_state **run, const struct state *state, struct run_slot *slot);

/* Decodes every run, so that callers may use each slot's `run` directly. */
int state_open_all(struct state *state);

/* False if nothing in the run has this id. It decodes nothing, so most runs need never be opened.
 */
bool slot_may_name(const struct run_slot *slot, struct uid id);

const struct open_save *state_find_open(const struct state *state, struct uid save);

/* Whether a newer job has claimed its run, which may be NULL, so that it can never commit. */
static inline bool open_save_is_fenced(const struct open_save *open, const struct run_state *run)
{
    return run && open->generation != 0 && open->generation < run->generation;
}

/* Whether a checkpoint, or an open or held save, names this checkpoint as its base. */
bool state_is_base(const struct state *state, struct uid id);

/* Whether an open save may be reusing the packs that these retired references name. */
bool state_is_pinned(const struct state *state, const struct pack_references *references);

/* The last record up to which nothing retired is pinned. */
uint64_t state_sweepable(const struct state *state);

/* CKPT_ECORRUPT, saying that `what` must wait for a repair, if the log is damaged. */
int state_require_undamaged(const struct state *state, const char *what);

/* Appends the encoding. */
int state_encode(struct buffer *out, struct state *state);

/* Decodes `body`, which lies inside `source`. The state takes `source`, even on failure. */
int state_decode(struct state *out, struct buffer *source, struct cursor body);
void state_free(struct state *state);

#endif
