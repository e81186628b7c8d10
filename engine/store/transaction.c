/* Moves a transaction through the states that transaction.h draws.
 *
 * The state runs ahead of storage: a write that fails may have arrived all the same, so it counts
 * as made. Objects are deleted only once the log shows that the save has ended. */
#include "engine/store/transaction.h"

#include "engine/pipeline/packer.h"
#include "engine/store/change.h"
#include "engine/store/gc.h"
#include "engine/store/marker.h"
#include "engine/store/metadata.h"

#include <assert.h>
#include <inttypes.h>

enum {
    LONGEST_SILENCE_MS = 2 * 60 * 1000
};

bool transaction_has_ended(const struct transaction *transaction)
{
    return transaction->state == TRANSACTION_COMMITTED ||
           transaction->state == TRANSACTION_ABORTED ||
           transaction->state == TRANSACTION_UNRESOLVED;
}

static void move_to(struct transaction *transaction, enum transaction_state next)
{
    assert(!transaction_has_ended(transaction) && next != TRANSACTION_NEW);
    assert(next != TRANSACTION_OPEN || transaction->state == TRANSACTION_NEW);
    assert(next != TRANSACTION_PREPARED || transaction->state == TRANSACTION_OPEN);
    transaction->state = next;
}

/* ---- Beginning ---- */

struct begin_context {
    struct transaction *transaction;
    struct chunk_cache *cache;
};

static int compose_begin(void *arg, struct state *state, struct record *out)
{
    struct begin_context *context = arg;
    struct transaction *transaction = context->transaction;
    TRY(admit_begin(&transaction->request, state, out));
    if (out->kind != RECORD_BEGIN)
        return CKPT_OK;
    if (state_require_undamaged(state, "deduplication, retention and cleanup") != CKPT_OK)
        store_warn(transaction->store, "%s", ckpt_error_message());
    return reuse_set_build(&transaction->reuse_set, state, out->number, context->cache);
}

int transaction_begin(struct transaction *transaction, struct chunk_cache *cache)
{
    ckpt_store *store = transaction->store;
    const cancel_flag *cancel = &transaction->meter->cancel;
    struct save_request *request = &transaction->request;
    request->timeout_ms = (int64_t)min_u64((uint64_t)store->options.timeout_ms, LONGEST_SILENCE_MS);
    TRY(check_free_space(store->storage, store->options.min_free_bytes, 0, cancel));
    int rc =
        store_append(store, compose_begin, &(struct begin_context){transaction, cache}, cancel);
    if ((rc == CKPT_OK || rc == CKPT_EUNKNOWN) && !request->is_needless)
        move_to(transaction, TRANSACTION_OPEN);
    /* With no begin record for certain there will be no commit, so the outcome is not in doubt. */
    TRY(rc == CKPT_EUNKNOWN ? CKPT_EIO : rc);
    if (transaction->state == TRANSACTION_NEW)
        return CKPT_OK;
    if (request->purpose == SAVE_FOR_JOB && !request->description.summary.claims_at_commit)
        request_take_claim(request);
    return heartbeat_start(&transaction->heartbeat, store->storage, request->save, (struct uid){0},
                           request->timeout_ms);
}

void transaction_learn_begin(struct transaction *transaction)
{
    move_to(transaction, TRANSACTION_OPEN);
}

/* ---- Writing and committing ---- */

static int put_object(struct transaction *transaction, struct object_key key,
                      const struct buffer *object)
{
    assert(transaction->state == TRANSACTION_OPEN || transaction->state == TRANSACTION_PREPARED);
    TRY(storage_put(transaction->store->storage, key.text,
                    &(ckpt_bytes){object->data, object->size}, 1, 0, &transaction->meter->cancel));
    transaction->meter->written_bytes += object->size;
    return CKPT_OK;
}

int transaction_put_part(struct transaction *transaction, struct part *part, struct buffer *object)
{
    part->save = transaction->request.save;
    TRY(part_encode(object, part));
    return put_object(transaction, key_of_part(part->save, part->rank), object);
}

int transaction_offer_part(struct transaction *transaction, struct part *part)
{
    struct buffer object = {0};
    part->save = transaction->request.save;
    int rc = part_encode(&object, part);
    bool is_note = part->status != CKPT_OK;
    if (rc == CKPT_OK)
        rc = storage_put(transaction->store->storage, key_of_part(part->save, part->rank).text,
                         &(ckpt_bytes){object.data, object.size}, 1,
                         CKPT_PUT_IF_ABSENT | (is_note ? CKPT_PUT_ESSENTIAL : 0),
                         is_note ? NULL : &transaction->meter->cancel);
    transaction->meter->written_bytes += rc == CKPT_OK ? object.size : 0;
    buffer_free(&object);
    return rc == CKPT_EEXISTS ? CKPT_OK : rc;
}

void transaction_prepare(struct transaction *transaction)
{
    move_to(transaction, TRANSACTION_PREPARED);
}

struct commit_context {
    struct transaction *transaction;
    const struct assembly *assembly;
    struct object_ref root;
};

static int compose_commit(void *arg, struct state *state, struct record *out)
{
    struct commit_context *context = arg;
    out->description = context->assembly->root.description;
    out->root = context->root;
    out->packs = context->assembly->packs.items;
    out->pack_count = context->assembly->packs.count;
    return admit_commit(&context->transaction->request, state, out);
}

void request_warn_of_retention(ckpt_store *store, const struct save_request *request)
{
    if (request->purpose == SAVE_FOR_COPY) /* the run's own store has been warned */
        return;
    if (request->warning)
        store_warn(store, "%s", request->warning);
    if (request->removed_itself)
        store_warn(store, "no rule of the policy keeps %s@%" PRId64 ", so it was removed at once",
                   request->description.run, request->description.summary.step);
}

/* Packs, parts and metadata, then the root, then the record: each is durable before anything names
 * it, so a crash leaves garbage and never a promise of bytes that did not arrive. */
int transaction_commit(struct transaction *transaction, struct assembly *assembly)
{
    transaction->may_have_metadata = *assembly->root.description.metadata != '\0';
    TRY(metadata_put(&assembly->root.description, transaction->store, transaction->request.save,
                     &transaction->meter->cancel));
    struct buffer object = {0};
    int rc = root_encode(&object, &assembly->root);
    if (rc == CKPT_OK) {
        transaction_prepare(transaction);
        rc = put_object(transaction, key_of_root(transaction->request.save), &object);
    }
    struct commit_context context = {transaction, assembly, object_ref_of(&object)};
    buffer_free(&object);
    TRY(rc);
    TRY(store_append(transaction->store, compose_commit, &context, &transaction->meter->cancel));
    move_to(transaction, TRANSACTION_COMMITTED);
    request_warn_of_retention(transaction->store, &transaction->request);
    /* The next commit tries again if this fails. */
    if (!*transaction->request.description.summary.attachment &&
        transaction->request.purpose != SAVE_FOR_SHARE)
        marker_note_commits(transaction->store, true, &transaction->meter->cancel);
    return CKPT_OK;
}

/* ---- Ending ---- */

struct abort_context {
    struct transaction *transaction;
    const struct failure *cause;
    bool was_open, has_committed, is_forgotten; /* by the log */
};

/* A repeat of a step leaves its own id nowhere once it has been replaced and swept, so the log no
 * longer says whether it committed. */
static bool may_be_forgotten(const struct save_request *request, const struct run_state *run)
{
    bool is_swept = false, was_replaced = false;
    VEC_EACH (save, &run->swept)
        is_swept |= uid_equal(*save, request->save);
    VEC_EACH (checkpoint, &run->checkpoints)
        was_replaced |= checkpoint->summary.step == request->description.summary.step &&
                        !uid_equal(checkpoint->references.save, checkpoint->summary.id);
    return is_swept && was_replaced;
}

/* A repeat of a step commits under the first one's id, and may have been replaced in its turn. */
static struct uid find_committed_id(const struct save_request *request, const struct run_state *run)
{
    struct uid found = request->description.summary.id;
    if (run_find(run, found))
        return found;
    VEC_EACH (checkpoint, &run->checkpoints) {
        if (uid_equal(checkpoint->references.save, request->save))
            return checkpoint->summary.id;
        if (checkpoint->summary.step == request->description.summary.step &&
            !uid_equal(checkpoint->references.save, checkpoint->summary.id))
            found = checkpoint->summary.id;
    }
    return found;
}

static int compose_abort(void *arg, struct state *state, struct record *out)
{
    struct abort_context *context = arg;
    struct save_request *request = &context->transaction->request;
    struct run_state *run;
    TRY(state_find_run(&run, state, request->description.run));
    /* A share that is held may have gone to the mirror, so only all the nodes can drop it. */
    context->has_committed =
        run && request->purpose == SAVE_FOR_SHARE && run_find_held(run, request->save);
    if (context->has_committed)
        return CKPT_OK;
    context->has_committed = run && run_has_committed(run, request->save);
    if (context->has_committed)
        request->description.summary.id = find_committed_id(request, run);
    context->is_forgotten = run && may_be_forgotten(request, run);
    context->was_open =
        state_find_open(state, request->save) || (run && run_find_held(run, request->save));
    if (!context->was_open)
        return context->has_committed ? admit_policy_alone(request, run, out)
                                      : state_require_undamaged(state, "the save's outcome");
    out->kind = RECORD_ABORT;
    out->run = request->description.run;
    out->save = request->save;
    out->status = context->cause->status;
    out->message = context->cause->message;
    return CKPT_OK;
}

static void report_unknown_outcome(struct failure *cause)
{
    ckpt_error_set(CKPT_EUNKNOWN, "outcome unknown: %s", cause->message);
    *cause = (struct failure){0};
    failure_keep(cause, CKPT_EUNKNOWN);
}

/* After a save that failed, or that took another's place. What this leaves, `gc` deletes. */
static void sweep_metadata(struct transaction *transaction)
{
    if (transaction->may_have_metadata)
        metadata_sweep(&(struct deleted_objects){0}, transaction->store,
                       transaction->request.description.run, NULL);
}

/* An abort competes with a commit that may still be on its way, and the log takes only one. */
static void abort_save(struct transaction *transaction, struct failure *cause)
{
    struct abort_context context = {.transaction = transaction, .cause = cause};
    bool may_have_root = transaction->state == TRANSACTION_PREPARED;
    /* To a rank that has yet to read the begin record, an open save would look like an ended one.
     */
    if ((may_have_root && log_confirm_end(&transaction->store->log, NULL) != CKPT_OK) ||
        store_append(transaction->store, compose_abort, &context, NULL) != CKPT_OK) {
        move_to(transaction, TRANSACTION_UNRESOLVED);
        if (may_have_root)
            report_unknown_outcome(cause);
        else if (cause->status == CKPT_ECORRUPT) /* or it was aborted, and cleanup came by */
            cause->status = CKPT_EIO;
        return;
    }
    if (context.has_committed) {
        move_to(transaction, TRANSACTION_COMMITTED);
        *cause = (struct failure){0};
        return;
    }
    move_to(transaction, TRANSACTION_ABORTED);
    if (context.is_forgotten && may_have_root && cause->status != CKPT_ECONFLICT)
        report_unknown_outcome(cause);
    else if (cause->status == CKPT_EUNKNOWN)
        cause->status = CKPT_EIO;
    if (cause->status == CKPT_ECORRUPT && !context.was_open) { /* nothing kept what it reused */
        *cause = (struct failure){0};
        failure_keep(cause, fail(CKPT_ECONFLICT, "the save was aborted by a cleanup, which took "
                                                 "its writer for dead or fenced"));
    }
    /* A save that committed and has since been replaced looks like one that another process
     * aborted, yet its packs may be in use. */
    if (context.was_open || !may_have_root)
        gc_aborted(transaction->store, transaction->request.save, ALL_RANKS);
    else
        gc_ended(transaction->store, transaction->request.save);
    sweep_metadata(transaction);
}

int transaction_end(struct transaction *transaction, int status)
{
    struct failure cause = {0};
    failure_keep(&cause, status);
    heartbeat_stop(&transaction->heartbeat);
    if (transaction->state == TRANSACTION_OPEN || transaction->state == TRANSACTION_PREPARED) {
        abort_save(transaction, &cause);
        if (transaction->state != TRANSACTION_UNRESOLVED)
            store_after_change(transaction->store);
    } else if (status == CKPT_OK) {
        const struct save_request *request = &transaction->request;
        if (uid_is_set(request->same_step) || uid_is_set(request->replaced_save))
            sweep_metadata(transaction);
        store_after_change(transaction->store);
    }
    return failure_raise(&cause);
}

void transaction_learn_outcome(struct transaction *transaction, int status)
{
    if (status == CKPT_OK)
        move_to(transaction, TRANSACTION_COMMITTED);
    else
        move_to(transaction,
                status == CKPT_EUNKNOWN ? TRANSACTION_UNRESOLVED : TRANSACTION_ABORTED);
}

void transaction_free(struct transaction *transaction)
{
    VEC_FREE(&transaction->reuse_set.damaged);
}
