/* One save as the log sees it: begun once, then ended once, by a commit or an abort. */
#ifndef ENGINE_STORE_TRANSACTION_H
#define ENGINE_STORE_TRANSACTION_H

#include "engine/manifest/assemble.h"
#include "engine/pipeline/dedup.h"
#include "engine/state/admission.h"
#include "engine/store/heartbeat.h"
#include "engine/store/store.h"

typedef struct transaction {
    ckpt_store *store;
    meter *progress;
    intent wish;
    ticket pass;
    heartbeat beat;
    bool maybe_open;      /* its begin record may be in the log, and no end is known */
    bool maybe_committed; /* it may have a root, which anyone may commit */
    bool committed;
} transaction;

/* Appends the begin record and issues the ticket, unless `wish.is_needless` comes back set. `seen`
 * may be NULL. Whatever it returns, finish with transaction_end. */
int transaction_begin(transaction *change, memo *seen);

/* Encodes a part into `object` and makes it durable. */
int transaction_put_part(transaction *change, part *listed, buffer *object);

/* Writes the root of a finished assembly, and appends the commit record. */
int transaction_commit(transaction *change, assembly *whole);

/* Given the save's status so far, returns its outcome. A save that is still open is aborted and its
 * objects deleted, unless the log shows that it committed after all. */
int transaction_end(transaction *change, int status);
void transaction_free(transaction *change);

#endif
