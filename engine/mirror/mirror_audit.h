/* Finding copies that a mirror has lost. They are marked as damaged there, and so are pending
 * again. */
#ifndef ENGINE_MIRROR_MIRROR_AUDIT_H
#define ENGINE_MIRROR_MIRROR_AUDIT_H

#include "engine/store/store.h"

/* Looks for the files of the checkpoints that both stores have: of them all, or else of the newest
 * and, only if that is lost, of the rest. */
int mirror_audit(ckpt_store *local, ckpt_store *remote, const char *run, bool all,
                 const cancel_flag *cancel);

#endif
