/* What every actor does: using the public API, and holding its answers against the model. */
#ifndef TESTS_SIMULATION_CLIENT_H
#define TESTS_SIMULATION_CLIENT_H

#include "tests/simulation/model.h"

/* Whether a call succeeded. Besides a refusal, given as 1 << status in `refusals`, only storage
 * that has misbehaved may make it fail, and nothing may make it find damage. */
bool succeeds(const char *call, int status, unsigned refusals);

#define NOT_FOUND (1u << CKPT_ENOTFOUND)
#define EXISTS (1u << CKPT_EEXISTS)
#define CONFLICT (1u << CKPT_ECONFLICT)
#define CANCELED (1u << CKPT_ECANCELED)

ckpt_store *client_open(unsigned flags); /* or NULL */
int client_finish(ckpt_op *op);

typedef struct address {
    char text[64];
} address;

address address_of(ref wanted);
ref any_ref(int run);
int any_checkpoint(void); /* live or not; NONE if there has been none */
keeping any_policy(void);
size_t rules_of(ckpt_rule rules[3], keeping wanted);

/* For the start of a seed. In a few, the tensor that all ranks hold is longer than a chunk, so they
 * share its writing, and saves reuse a part of it. */
void share_choose_size(void);

/* One rank's share of a checkpoint: a range of the weights, a tensor that all hold, and its own
 * cursor. */
typedef struct share {
    uint32_t weights[96], *frozen, cursor[4];
    ckpt_piece pieces[3];
} share;

void share_init(share *own, uint32_t rank, uint32_t world_size);
void share_free(share *own); /* spoils its bytes first, as training would */
void share_fill(share *own, variants bytes);

/* Checks the first `count` pieces, which were loaded from this checkpoint. */
void share_check(const share *loaded, size_t count, int checkpoint);

/* The earliest record whose state a call that starts now may be answered from. */
uint64_t client_horizon(void);

/* Checks that `wanted` has meant this checkpoint, or with NONE nothing, at some moment since. */
void check_resolved(ref wanted, int checkpoint, uint64_t since);

/* These give whether they succeeded. */
bool check_load(ckpt_store *store, ref wanted);
bool check_list(ckpt_store *store, int run);

#endif
