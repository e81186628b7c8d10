/* Whether runs in two stores are one run. A name does not say: many experiments share a default. */
#ifndef ENGINE_SYNC_RUN_IDENTITY_H
#define ENGINE_SYNC_RUN_IDENTITY_H

#include "engine/store/list.h"

/* CKPT_ECONFLICT if the run `as` in `to` has checkpoints of another history than `run` in `from`,
 * or if `to` has checkpoints of `run` under another name. A run that was saved for this very mirror
 * passes there even so: it began while the mirror was as empty, and the mirror's log decides
 * between the two. */
int run_identity_check(ckpt_store *from, const char *run, ckpt_store *to, const char *as,
                       bool is_mirror, const cancel_flag *cancel);

/* Whether `to` has removed that history of the run, under the name `as`. */
int run_identity_is_erased(bool *is_erased, ckpt_store *from, const char *run, ckpt_store *to,
                           const char *as);

int run_identity_lineage(struct uid *lineage, ckpt_store *store, const char *run);

/* A list of the checkpoint with this id, removed or not, in whichever run has it; or an empty one.
 */
int run_identity_find(ckpt_list **out, ckpt_store *store, struct uid id, const cancel_flag *cancel);

#endif
