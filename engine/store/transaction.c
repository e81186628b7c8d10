/* Moves a transaction through the states that transaction.h draws.
 *
 * The state runs ahead of storage: a write that fails may have arrived all the same, so it counts
 * as made. Objects are deleted only once the log shows that the save has ended. */
#include "engine/store/transaction.h"

#include "engine/pipeline/packer.h"
#include "engine/store/change.h"
#include "engine/store/gc.h"
#include "engine/store/marker.h"

#include <assert.h>
#include <inttypes.h>

enum {
    LONGEST_LEASE_MS = 2 * 60 * 1000
};

bool transaction_has_ended(const struct transaction *change)
{
    return change->state == TRANSACTION_COMMITTED || change->state == TRANSACTION_ABORTED ||
           change->state == TRANSACTION_UNRESOLVED;
}

static void move_to(struct transaction *change, enum transaction_state next)
{
    assert(!transaction_has_ended(change) && next != TRANSACTION_NEW);
    assert(next != TRANSACTION_OPEN || change->state == TRANSACTION_NEW);
    assert(next != TRANSACTION_PREPARED || change->state == TRANSACTION_OPEN);
    change->state = next;
}

/* ---- Beginning ---- */

struct begin_context {
    struct transaction *change;
    struct chunk_cache *seen;
};

static int compose_begin(void *arg, struct state *now, struct record *out)
{
    struct begin_context *job = arg;
    struct transaction *change = job->change;
    TRY(admit_begin(&change->wish, now, out));
    if (out->kind != RECORD_BEGIN)
        return CKPT_OK;
    if (state_require_whole(now, "deduplication, retention and cleanup") != CKPT_OK)
        store_warn(change->store, "%s", ckpt_error_message());
    return reuse_set_build(&change->pass, now, out->number, job->seen);
}

int transaction_begin(struct transaction *change, struct chunk_cache *seen)
{
    ckpt_store *store = change->store;
    const cancel_flag *cancel = &change->progress->cancel;
    struct save_request *wish = &change->wish;
    wish->lease_ms = (int64_t)min_u64((uint64_t)store->options.timeout_ms, LONGEST_LEASE_MS);
    TRY(check_free_space(store->io, store->options.min_free_bytes, 0, cancel));
    int rc = store_append(store, compose_begin, &(struct begin_context){change, seen}, cancel);
    if ((rc == CKPT_OK || rc == CKPT_EUNKNOWN) && !wish->is_needless)
        move_to(change, TRANSACTION_OPEN);
    /* With no begin record for certain there will be no commit, so the outcome is not in doubt. */
    TRY(rc == CKPT_EUNKNOWN ? CKPT_EIO : rc);
    if (change->state == TRANSACTION_NEW)
        return CKPT_OK;
    if (wish->purpose == SAVE_FOR_JOB && !wish->said.facts.claims)
        wish->job.generation = wish->said.facts.generation;
    return heartbeat_start(&change->beat, store->io, wish->save, (struct uid){0}, wish->lease_ms);
}

void transaction_learn_begin(struct transaction *change)
{
    move_to(change, TRANSACTION_OPEN);
}

/* ---- Writing and committing ---- */

static int put_object(struct transaction *change, struct object_key key,
                      const struct buffer *object)
{
    assert(change->state == TRANSACTION_OPEN || change->state == TRANSACTION_PREPARED);
    TRY(storage_put(change->store->io, key.text, &(ckpt_bytes){object->data, object->size}, 1, 0,
                    &change->progress->cancel));
    change->progress->written_bytes += object->size;
    return CKPT_OK;
}

int transaction_put_part(struct transaction *change, struct part *listed, struct buffer *object)
{
    listed->save = change->wish.save;
    TRY(part_encode(object, listed));
    return put_object(change, key_of_part(listed->save, listed->rank), object);
}

void transaction_prepare(struct transaction *change)
{
    move_to(change, TRANSACTION_PREPARED);
}

struct commit_context {
    struct transaction *change;
    const struct assembly *whole;
    struct object_ref root;
};

static int compose_commit(void *arg, struct state *now, struct record *out)
{
    struct commit_context *job = arg;
    out->said = job->whole->top.said;
    out->root = job->root;
    out->packs = job->whole->packs.items;
    out->pack_count = job->whole->packs.count;
    return admit_commit(&job->change->wish, now, out);
}

static void warn_about_retention(const struct transaction *change)
{
    const struct save_request *wish = &change->wish;
    if (wish->warning)
        store_warn(change->store, "%s", wish->warning);
    if (wish->removed_itself && wish->purpose != SAVE_FOR_COPY)
        store_warn(change->store,
                   "no rule of the policy keeps %s@%" PRId64 ", so it was removed at once",
                   wish->said.run, wish->said.facts.step);
}

/* Packs, then parts, then the root, then the record: each is durable before anything names it, so a
 * crash leaves garbage and never a promise of bytes that did not arrive. */
int transaction_commit(struct transaction *change, struct assembly *whole)
{
    struct buffer object = {0};
    int rc = root_encode(&object, &whole->top);
    if (rc == CKPT_OK) {
        transaction_prepare(change);
        rc = put_object(change, key_of_root(change->wish.save), &object);
    }
    struct commit_context job = {change, whole, object_ref_of(&object)};
    buffer_free(&object);
    TRY(rc);
    TRY(store_append(change->store, compose_commit, &job, &change->progress->cancel));
    move_to(change, TRANSACTION_COMMITTED);
    warn_about_retention(change);
    if (!*change->wish.said.facts.attachment) /* the next commit tries again if this fails */
        marker_note_commits(change->store, true, &change->progress->cancel);
    return CKPT_OK;
}

/* ---- Ending ---- */

struct abort_context {
    struct transaction *change;
    const struct failure *cause;
    bool was_open, has_committed, is_forgotten; /* by the log */
};

/* A repeat of a step leaves its own id nowhere once it has been replaced and swept, so the log no
 * longer says whether it committed. */
static bool may_be_forgotten(const struct save_request *wish, const struct run_state *run)
{
    bool is_swept = false, was_replaced = false;
    VEC_EACH (save, &run->swept)
        is_swept |= uid_equal(*save, wish->save);
    VEC_EACH (saved, &run->checkpoints)
        was_replaced |= saved->facts.step == wish->said.facts.step &&
                        !uid_equal(saved->held.save, saved->facts.id);
    return is_swept && was_replaced;
}

/* A repeat of a step commits under the first one's id, and may have been replaced in its turn. */
static struct uid find_committed_id(const struct save_request *wish, const struct run_state *run)
{
    struct uid found = wish->said.facts.id;
    if (run_find(run, found))
        return found;
    VEC_EACH (saved, &run->checkpoints) {
        if (uid_equal(saved->held.save, wish->save))
            return saved->facts.id;
        if (saved->facts.step == wish->said.facts.step &&
            !uid_equal(saved->held.save, saved->facts.id))
            found = saved->facts.id;
    }
    return found;
}

static int compose_abort(void *arg, struct state *now, struct record *out)
{
    struct abort_context *job = arg;
    struct save_request *wish = &job->change->wish;
    struct run_state *run;
    TRY(state_find_run(&run, now, wish->said.run));
    job->has_committed = run && run_has_committed(run, wish->save);
    if (job->has_committed)
        wish->said.facts.id = find_committed_id(wish, run);
    job->is_forgotten = run && may_be_forgotten(wish, run);
    job->was_open = state_find_open(now, wish->save) || (run && run_find_held(run, wish->save));
    if (!job->was_open)
        return job->has_committed ? admit_policy_alone(wish, run, out)
                                  : state_require_whole(now, "the save's outcome");
    out->kind = RECORD_ABORT;
    out->run = wish->said.run;
    out->save = wish->save;
    out->status = job->cause->status;
    out->message = job->cause->message;
    return CKPT_OK;
}

static void report_unknown_outcome(struct failure *cause)
{
    ckpt_error_set(CKPT_EUNKNOWN, "outcome unknown: %s", cause->message);
    *cause = (struct failure){0};
    failure_keep(cause, CKPT_EUNKNOWN);
}

/* An abort competes with a commit that may still be on its way, and the log takes only one. */
static void abort_save(struct transaction *change, struct failure *cause)
{
    struct abort_context job = {.change = change, .cause = cause};
    bool may_have_root = change->state == TRANSACTION_PREPARED;
    /* To a rank that has yet to read the begin record, an open save would look like an ended one.
     */
    if ((may_have_root && log_confirm_end(&change->store->log, NULL) != CKPT_OK) ||
        store_append(change->store, compose_abort, &job, NULL) != CKPT_OK) {
        move_to(change, TRANSACTION_UNRESOLVED);
        if (may_have_root)
            report_unknown_outcome(cause);
        else if (cause->status == CKPT_ECORRUPT) /* or it was aborted, and cleanup came by */
            cause->status = CKPT_EIO;
        return;
    }
    if (job.has_committed) {
        move_to(change, TRANSACTION_COMMITTED);
        *cause = (struct failure){0};
        return;
    }
    move_to(change, TRANSACTION_ABORTED);
    if (job.is_forgotten && may_have_root && cause->status != CKPT_ECONFLICT)
        report_unknown_outcome(cause);
    else if (cause->status == CKPT_EUNKNOWN)
        cause->status = CKPT_EIO;
    if (cause->status == CKPT_ECORRUPT && !job.was_open) { /* nothing kept what it reused */
        *cause = (struct failure){0};
        failure_keep(cause, fail(CKPT_ECONFLICT, "the save was aborted by a cleanup, which took "
                                                 "its writer for dead or fenced"));
    }
    /* A save that committed and has since been replaced looks like one that another process
     * aborted, yet its packs may be in use. */
    if (job.was_open || !may_have_root)
        gc_aborted(change->store, change->wish.save, ALL_RANKS);
    else
        gc_ended(change->store, change->wish.save);
}

int transaction_end(struct transaction *change, int status)
{
    struct failure cause = {0};
    failure_keep(&cause, status);
    heartbeat_stop(&change->beat);
    if (change->state == TRANSACTION_OPEN || change->state == TRANSACTION_PREPARED) {
        abort_save(change, &cause);
        if (change->state != TRANSACTION_UNRESOLVED)
            store_after_change(change->store);
    } else if (status == CKPT_OK) {
        store_after_change(change->store);
    }
    return failure_raise(&cause);
}

void transaction_learn_outcome(struct transaction *change, int status)
{
    if (status == CKPT_OK)
        move_to(change, TRANSACTION_COMMITTED);
    else
        move_to(change, status == CKPT_EUNKNOWN ? TRANSACTION_UNRESOLVED : TRANSACTION_ABORTED);
}

void transaction_free(struct transaction *change)
{
    VEC_FREE(&change->pass.damaged);
}
