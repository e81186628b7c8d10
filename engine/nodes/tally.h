/* Rank 0's part of a census: from the nodes' reports to the job's history. */
#ifndef ENGINE_NODES_TALLY_H
#define ENGINE_NODES_TALLY_H

#include "engine/nodes/census.h"

/* Zero is empty. */
struct tally {
    struct arena arena;
    VEC(struct history_report) reports;
    VEC(struct counted_checkpoint *) checkpoints;
    struct map by_id, tags;
};

/* `by_rank` has the report of each node's first rank. `save`, which may be NULL, is filled in, and
 * is left out of the history. */
int tally_reports(struct tally *tally, struct nodes *nodes, const struct buffer *by_rank,
                  struct census_save *save);

/* Whether any disk has some of the checkpoint. */
bool tally_has(const struct tally *tally, struct uid id);
void tally_free(struct tally *tally);

#endif
