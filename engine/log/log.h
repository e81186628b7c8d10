/* The log: one sequence of records for the whole store, appended by put-if-absent.
 *
 * There are no locks between processes. A writer reads to the end, decides from the state, and
 * tries the next number; if another got there first, it reads on and decides again. */
#ifndef ENGINE_LOG_LOG_H
#define ENGINE_LOG_LOG_H

#include "backends/storage.h"
#include "engine/state/state.h"

struct store_log {
    struct storage *storage; /* NULL for a log that is only kept in memory */
    pthread_mutex_t lock;    /* guards what follows, and is held across the log's I/O */
    struct state state;
    bool loaded;        /* `state` is in step with the log as it was last read */
    bool has_been_read; /* ever, even if `state` has been dropped since */
    bool unreadable; /* the record at `state.broken_at` was missing or bad, not just out of line */
    bool pretends;   /* `state` has had a record that the log lacks */
};

void log_init(struct store_log *log, struct storage *storage);
void log_free(struct store_log *log);

/* Reads to the log's end, then calls `look`, which has the state to itself until it returns. */
typedef int (*log_look_fn)(void *arg, struct state *state);
int log_look(struct store_log *log, log_look_fn look, void *arg, const cancel_flag *cancel);

int log_read_on(struct store_log *log, const cancel_flag *cancel);

/* Reads to the end, and keeps the log in memory from then on. Nobody else may be using it. */
int log_detach(struct store_log *log);

/* As log_look, but reads on only if the state is short of record `number`. */
int log_look_from(struct store_log *log, uint64_t number, log_look_fn look, void *arg,
                  const cancel_flag *cancel);

/* The number of the last record that has been read. */
int log_last_read(uint64_t *number, struct store_log *log, const cancel_flag *cancel);

/* Makes durable the records that have been read, without reading on, then calls `look` unless it is
 * NULL. This is for whoever acknowledges or deletes because of a record that it did not append. */
int log_look_synced(struct store_log *log, log_look_fn look, void *arg, const cancel_flag *cancel);

/* Reads to the log's end even if listings lag, at the cost of another request. An append learns of
 * what it missed by losing the race; this is for whoever acts on the absence of a record. */
int log_confirm_end(struct store_log *log, const cancel_flag *cancel);

/* Fills in the record that follows from the state, or leaves its kind RECORD_NONE to append
 * nothing. It is called afresh for each attempt, with `number` and `time_ms` set. */
typedef int (*log_compose_fn)(void *arg, struct state *state, struct record *record);

/* On success the record is durable, and so is everything that `compose` saw. CKPT_EUNKNOWN means
 * that it may have been appended, or may yet be. */
int log_append(struct store_log *log, log_compose_fn compose, void *arg, const cancel_flag *cancel);

/* Applies such a record to this state alone, until the log next grows or this handle appends. */
int log_apply_unlogged(struct store_log *log, log_compose_fn compose, void *arg,
                       const cancel_flag *cancel);

/* Whether the store has any object of any save. */
int log_find_any_save(bool *found, struct storage *storage, const cancel_flag *cancel);

/* Reads one record, without the lock. One that is missing or bad gives CKPT_ECORRUPT. `object` gets
 * its bytes, and is the caller's to free. */
int log_read(struct record *out, struct buffer *object, struct storage *storage, uint64_t number,
             const cancel_flag *cancel);

/* Gives records `first` to `last` in order, without the lock. For one that is missing or bad,
 * `record` is NULL and the thread's message says why. */
typedef int (*log_visit_fn)(void *arg, uint64_t number, const struct record *record,
                            const struct buffer *object);
int log_scan(struct storage *storage, uint64_t first, uint64_t last, log_visit_fn visit, void *arg,
             const cancel_flag *cancel);

#endif
