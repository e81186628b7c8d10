/* Checking that the shares of a save will make one whole checkpoint. Rank 0 cannot read the other
 * nodes' parts, so the ranks tell it what they hold before any of them writes. */
#ifndef ENGINE_NODES_COVERAGE_H
#define ENGINE_NODES_COVERAGE_H

#include "engine/manifest/assemble.h"
#include "engine/manifest/outline.h"
#include "engine/ranks/replicas.h"
#include "engine/store/store.h"

/* For each class of pieces, what was last checked. Zero is empty. */
struct coverage {
    struct checksum digests[PIECE_CLASSES]; /* of this rank's */
    struct assembly joined[PIECE_CLASSES];  /* on rank 0 */
};

/* Collective, for a plan whose sources know their holders. A class is checked only if it has
 * changed on some rank. */
int coverage_check(struct coverage *coverage, struct group *group, const struct plan *plan);

/* On rank 0: replaces `outline`, and gives the size, of what was last checked. */
int coverage_describe(struct outline *outline, uint64_t *logical_bytes,
                      const struct coverage *coverage);
void coverage_free(struct coverage *coverage);

/* Collective, for a save whose shares do not balance: fails with the piece whose copies differ.
 * `disk` is NULL except on each node's first rank. */
int coverage_name_differing(struct group *group, ckpt_store *disk, struct uid save);

#endif
