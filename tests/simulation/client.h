/* What every actor does: using the public API, and checking its answers against the model. */
#ifndef TESTS_SIMULATION_CLIENT_H
#define TESTS_SIMULATION_CLIENT_H

#include "tests/simulation/model.h"

/* Whether a call succeeded. Besides a refusal, given as 1 << status in `refusals`, only storage
 * that has misbehaved may make it fail. */
bool succeeds(const char *call, int status, unsigned refusals);

#define NOT_FOUND (1u << CKPT_ENOTFOUND)
#define EXISTS (1u << CKPT_EEXISTS)
#define CONFLICT (1u << CKPT_ECONFLICT)
#define CANCELED (1u << CKPT_ECANCELED)
#define DAMAGED (1u << CKPT_ECORRUPT)

ckpt_store *client_open(enum site where, unsigned flags); /* or NULL */

/* Takes what the call that starts an operation gave, and gives the operation's result. */
int client_finish(int status, ckpt_op **op);

struct address {
    char text[64];
};

struct address address_of(struct ref wanted);
struct address address_by_id(const struct manifest *stored);
struct ref any_ref(int run);
int any_checkpoint(void); /* live or not; NONE if there has been none */

/* The start of a call, with the earliest record whose state it may be answered from. */
struct horizon {
    uint64_t record;
    int64_t time;
};

struct horizon client_horizon(void);

/* DAMAGED if a checkpoint of the run may have seemed damaged to the call, and else 0. */
unsigned damage_in_run(int run, struct horizon since);

/* Checks that `wanted` has meant this checkpoint, or with NONE nothing, at some moment since.
 * "latest" and "best" may pass over such ones, but "latest" not so as to mean nothing. */
void check_resolved(struct ref wanted, int checkpoint, struct horizon since);

/* These give whether they succeeded. */
bool check_load(ckpt_store *store, struct ref wanted);
bool check_opened(ckpt_checkpoint *checkpoint, struct horizon since);
bool check_list(ckpt_store *store, int run);

/* For a store that the model does not follow: the address must give this checkpoint, whole. */
void check_loads_as(ckpt_store *store, struct address name, const struct manifest *expected);

#endif
