/* One save as the log sees it: begun once, then ended once, by a commit or an abort. */
#ifndef ENGINE_STORE_TRANSACTION_H
#define ENGINE_STORE_TRANSACTION_H

#include "engine/manifest/assemble.h"
#include "engine/pipeline/dedup.h"
#include "engine/state/admission.h"
#include "engine/store/heartbeat.h"
#include "engine/store/store.h"

/* What this process knows of the save's place in the log. One thread at a time uses it.
 *
 *   NEW ---1---> OPEN ---2---> PREPARED ---3---> COMMITTED
 *                 |               |
 *                 +-------+-------+
 *                         4
 *                         v
 *          COMMITTED, ABORTED or UNRESOLVED
 *
 *      Rank 0, or a copy     The other ranks
 *   1  transaction_begin     signal_await_begin
 *   2  transaction_commit    transaction_prepare
 *   3  transaction_commit    signal_await_outcome
 *   4  transaction_end       signal_await_outcome, or transaction_end if no signal comes
 *
 * signal_await_begin also goes from NEW straight to an end, if rank 0's first signal is its last.
 *
 * NEW         No begin record is known, and this process has written nothing. One that is refused,
 *             or turns out to be needless, stays so.
 * OPEN        The begin record may be in the log. Packs and parts become durable, but there is no
 *             root, so a crash leaves only garbage.
 * PREPARED    The root may be durable, and then so is all that it names. Anyone may commit it, so
 *             from here on only the log can say that the save failed.
 * COMMITTED   The commit record is durable, or for one node's share the record that holds it.
 * ABORTED     It can no longer commit, and the log shows no commit of it. Where the log may have
 *             forgotten one, transaction_end says so by CKPT_EUNKNOWN.
 * UNRESOLVED  The log could not be told or asked. Nothing is deleted, and cleanup ends the save. */
enum transaction_state {
    TRANSACTION_NEW,
    TRANSACTION_OPEN,
    TRANSACTION_PREPARED,
    TRANSACTION_COMMITTED,
    TRANSACTION_ABORTED,
    TRANSACTION_UNRESOLVED
};

struct transaction {
    enum transaction_state state;
    ckpt_store *store;
    struct meter *meter;
    struct save_request request;
    struct reuse_set reuse_set;
    struct heartbeat heartbeat;
    bool may_have_metadata;
};

/* Appends the begin record and builds the reuse set, unless `request.is_needless` comes back set.
 * `cache` may be NULL. Whatever it returns, finish with transaction_end. */
int transaction_begin(struct transaction *transaction, struct chunk_cache *cache);

/* Call it before any write that could lead to a root: the root itself, or on another rank the part
 * that rank 0 is waiting for. */
void transaction_prepare(struct transaction *transaction);

/* Encodes a part into `object` and makes it durable. */
int transaction_put_part(struct transaction *transaction, struct part *part, struct buffer *object);

/* The same, unless the save has that part already, which rank 0 may have read. A part whose status
 * is a failure is a note that lets rank 0 fail the save at once. */
int transaction_offer_part(struct transaction *transaction, struct part *part);

/* Writes the root of a finished assembly, and appends the commit record; for a share, a hold. */
int transaction_commit(struct transaction *transaction, struct assembly *assembly);

/* Given the save's status so far, returns its outcome. A save that is still open is aborted and its
 * objects deleted, unless the log shows that it committed after all. */
int transaction_end(struct transaction *transaction, int status);
void transaction_free(struct transaction *transaction);

/* For the other ranks, which learn of the begin and the outcome from rank 0. */
void transaction_learn_begin(struct transaction *transaction);
void transaction_learn_outcome(struct transaction *transaction, int status);

/* Gives the warnings that admit_commit has left in a request. */
void request_warn_of_retention(ckpt_store *store, const struct save_request *request);

bool transaction_has_ended(const struct transaction *transaction);

#endif
