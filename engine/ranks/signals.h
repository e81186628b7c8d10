/* How the ranks of a save coordinate through the store, where background threads can reach.
 *
 * Rank 0 alone deals with the log. It tells the others of the save's begin and outcome in two small
 * objects that they poll; they answer with their parts. Nothing's safety rests on a signal. */
#ifndef ENGINE_RANKS_SIGNALS_H
#define ENGINE_RANKS_SIGNALS_H

#include "engine/store/signal_expiry.h"
#include "engine/store/transaction.h"

/* Polling slows with the wait, so it adds a small share to it and costs few requests. */
int64_t signal_poll_limit_ms(int64_t waited_ms);

/* The more ranks poll one store, the less often each does. */
int64_t signal_shortest_poll_ms(uint32_t world_size);

/* Rank 0: tells the others that they may write, or with `ended` how the save ended. */
int signal_send(const struct transaction *transaction, const char *name, bool ended, int status);

/* Other ranks: waits for the begin signal, takes the reuse set from it, and opens the transaction.
 * If the save ended there, it ends the transaction and returns the outcome. After any other failure
 * it opens it only if the log shows that rank 0 has begun, and so is waiting for this rank. */
int signal_await_begin(struct transaction *transaction);

/* Other ranks: waits for the outcome, ends the transaction, and returns the outcome. The
 * transaction stays as it was if rank 0 fell silent. */
int signal_await_outcome(struct transaction *transaction);

/* A probe that rank 0 leaves while a run opens, so that the others can see that they share its
 * store. Without it they get CKPT_ENOTFOUND. */
int signal_put_hello(ckpt_store *store, struct uid token);
int signal_find_hello(ckpt_store *store, struct uid token);

enum {
    MOST_HELLOS = 10 /* that are left, if each is deleted before the others have looked */
};

int signal_fail_deleted(const char *sought);

/* Gives the first rank that made this call in this store, so ranks that get the same see the same.
 */
int signal_elect(uint32_t *first, ckpt_store *store, struct uid token, uint32_t rank);

void signal_remove(ckpt_store *store, struct uid save, const char *name);

#endif
