/* Recovery: committing a save whose manifest is whole but whose commit record is missing, on behalf
 * of its writer. If the writer turns out to be alive, it finds its save committed. */
#ifndef ENGINE_STORE_RECOVERY_H
#define ENGINE_STORE_RECOVERY_H

#include "engine/store/store.h"

struct recovery {
    ckpt_store *store;
    const char *run;
    uint64_t generation; /* the newest that any other store has seen of the run */
    bool awaits_mirror;
    struct failure
        unrecoverable; /* why the newest save that it came across could not be recovered */
};

/* For a resume: recovers each save with a root and no outcome that verifies, is newer than
 * "latest", and whose writer is silent and was not fenced. */
int recovery_before_resume(struct recovery *recovery);

/* For a job whose acknowledged save the log no longer has, as when two writers were both told that
 * they had appended one record. It does no I/O if the log has it. */
int recovery_of_own_save(struct recovery *recovery, struct uid save, const cancel_flag *cancel);

/* CKPT_ECORRUPT if the store shows that it has had checkpoints which are yet to be copied in. */
int recovery_check_fresh_start(ckpt_store *store);

#endif
