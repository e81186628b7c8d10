/* Claiming a job's generation in its mirror, which fences older jobs on other disks and has later
 * ones start above it. The claim is a save that is begun and at once aborted.
 *
 * Saves do not wait for the mirror, so two jobs can take the same generation on their own disks,
 * and the second to claim it finds a tie. If its claim is prompt, then its first save was the later
 * one, and it outbids the other as it would in one store. If the mirror has been out of its reach,
 * or the claim was held up, the other may be its successor, and it yields. */
#ifndef ENGINE_SYNC_MIRROR_GENERATION_H
#define ENGINE_SYNC_MIRROR_GENERATION_H

#include "engine/store/store.h"

/* Start it zeroed but for the stores and the run. The numbers are generations, or 0 for none. */
struct mirror_generation {
    ckpt_store *local, *remote;
    const char *run;
    _Atomic uint64_t wanted;          /* the job's */
    _Atomic int64_t wanted_at_ms;     /* by the wall clock, which counts a suspension too */
    _Atomic uint64_t outbid, yielded; /* as in mirrored_run */

    /* The mirror's thread owns these. */
    uint64_t late; /* what was wanted when the mirror last failed */
    uint64_t attempted, settled;
    struct uid save; /* of the attempt */
};

/* Sets `wanted`, unless the generation is 0, and returns whether that changed it. */
bool mirror_generation_want(struct mirror_generation *mirror_generation, uint64_t generation);

/* Claims `wanted`, unless that is settled. After a failure, call it again. */
int mirror_generation_claim(struct mirror_generation *generation, const cancel_flag *cancel);

bool mirror_generation_is_yielded(const struct mirror_generation *mirror_generation,
                                  uint64_t generation);

#endif
