/* The run handle: one job's place in a run, and what it keeps from one save to the next. */
#ifndef ENGINE_RUN_RUN_H
#define ENGINE_RUN_RUN_H

#include "engine/gather/state.h"
#include "engine/pipeline/chunk_cache.h"
#include "engine/pipeline/from_device.h"
#include "engine/ranks/replicas.h"
#include "engine/run/job_policy.h"
#include "engine/run/predecessors.h"
#include "engine/state/admission.h"
#include "engine/store/read_back.h"
#include "engine/store/store.h"
#include "engine/sync/mirror.h"

/* A job's saves share the end of their names, which shows when its `job` text is used again. */
enum {
    JOB_MARK_AT = 8
};

struct ckpt_run {
    atomic_uint references;
    ckpt_store *store;
    ckpt_store *remote;  /* the mirror's store, or NULL */
    struct mirror *copy; /* on rank 0 */
    struct arena memory;
    const char *name;
    ckpt_run_options options; /* without its pointers to the caller's data */
    struct job_policy keeping;
    struct uid token; /* shared by the ranks; with a count, it names each save */
    struct gather_state gather;
    /* Each rank that sees the store writes a part, numbered by its place among those. */
    uint32_t seat, seat_count;
    struct chunk_cache seen;
    atomic_bool requested;

    /* The caller's thread owns these. */
    struct group ranks;
    struct replica_map sharing;
    bool untold; /* there are blind ranks, and they have yet to hear of `in_flight` */
    uint64_t saves;
    ckpt_op *in_flight;
    int64_t saved_at_ms;
    bool closed;

    /* The save in flight owns these, and the caller's thread when there is none. */
    struct workspace space;
    struct from_device feed; /* which the caller may fence at any time */
    struct job_history job;
    struct uid last_save; /* that was acknowledged, since it started or resumed */
    struct read_back *read_back;
    struct predecessors outlines;
    struct map mended;        /* the damaged locations that it has dealt with */
    ckpt_list *mirrored_base; /* remembered, so that saves need not wait for the mirror */
    const char *mirrored_base_address;
    VEC(struct uid) signalled; /* earlier saves whose signals are still in the store */
};

int run_check(const ckpt_run *run);

ckpt_run *run_retain(ckpt_run *run);
void run_release(ckpt_run *run);

/* Waits for the save in flight. Unless it is stuck, its failure is left for the next call that
 * reports one. */
int run_join(ckpt_run *run);

static inline bool run_gathers(const ckpt_run *run)
{
    return run->options.flags & CKPT_RUN_GATHER;
}

static inline bool run_is_blind(const ckpt_run *run)
{
    return run->seat == run->seat_count;
}

/* As run_check, for calls that use the store without the other ranks. */
int run_check_sees(const ckpt_run *run);

static inline bool run_is_job(const ckpt_run *run)
{
    return !(run->options.flags & CKPT_RUN_IMPORT);
}

#endif
