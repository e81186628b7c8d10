/* Harm that is done to the packs of the jobs' store behind the engine's back. It is the only excuse
 * for damage, and only for the checkpoints that it touches. */
#ifndef TESTS_SIMULATION_HARM_H
#define TESTS_SIMULATION_HARM_H

#include "tests/simulation/ledger.h"

enum {
    MOST_SAVES_ON_ROT = 32
};

struct harm;

void harms_clear(void);

/* These give NULL for a pack that is gone or rotten already. */
struct harm *harm_delete(struct pack_id pack);
struct harm *harm_rot(struct location byte);
void harm_undo(struct harm *done); /* as from a backup */

bool harm_was_done(void);
bool harm_was_done_to(struct pack_id pack);

/* Whether a pack of the manifest has been gone or rotten at any time since then. */
bool harm_touches(const struct manifest *stored, int64_t since);

/* Whether a byte that it needs has been gone or rotten all the time since then. */
bool harm_breaks(const struct manifest *stored, int64_t since);

/* Holds an acknowledged save to the rules of reuse. */
void harm_check_save(const struct manifest *stored);

#endif
