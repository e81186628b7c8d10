/* The run handle: one job's place in a run, and what it keeps from one save to the next. */
#ifndef ENGINE_RUN_RUN_H
#define ENGINE_RUN_RUN_H

#include "engine/gather/state.h"
#include "engine/mirror/mirror.h"
#include "engine/nodes/nodes.h"
#include "engine/pipeline/chunk_cache.h"
#include "engine/pipeline/from_device.h"
#include "engine/ranks/replicas.h"
#include "engine/run/job_policy.h"
#include "engine/run/predecessors.h"
#include "engine/state/admission.h"
#include "engine/store/read_back.h"
#include "engine/store/store.h"

/* A job's saves share the end of their names, which shows when its `job` text is used again. */
enum {
    JOB_MARK_AT = 8
};

/* A save on several nodes, from its admission until the ranks have learnt its outcome. */
struct unsettled_save {
    struct arena arena;
    struct save_request request; /* as the job's history admitted it */
    int64_t submitted_us;
    bool repeats; /* this node's share is the same as that of `request.same_step` */
};

struct ckpt_run {
    atomic_uint references;
    ckpt_store *store;
    ckpt_store *history;      /* whose log has its checkpoints: `store`, or that of `nodes` */
    ckpt_store *mirror_store; /* the mirror's store, or NULL */
    struct mirror *mirror;    /* on the ranks that send to it */
    struct arena arena;
    const char *name;
    ckpt_run_options options; /* without its pointers to the caller's data */
    struct job_policy job_policy;
    struct uid token; /* shared by the ranks; with a count, it names each save */
    struct gather_state gather;
    /* Each rank that sees the store writes a part, numbered by its place among those. */
    uint32_t part_number, part_count;
    struct chunk_cache cache;
    atomic_bool requested;

    /* The caller's thread owns these. */
    struct group group;
    struct replica_map map;
    struct nodes nodes;
    bool outcome_pending; /* blind ranks, or other nodes, have yet to hear of `in_flight` */
    int64_t blind_step;   /* the latest that a blind rank's own disk has of the run, or -1 */
    uint64_t saves;
    ckpt_op *in_flight;
    int64_t saved_at_ms;
    bool closed;

    /* On rank 0, the number of the history's last record when the job last resumed or saved. */
    _Atomic uint64_t active_at;

    /* The save in flight owns these, and the caller's thread when there is none. */
    struct workspace workspace;
    struct from_device from_device; /* which the caller may fence at any time */
    struct job_history job;
    struct unsettled_save unsettled;
    struct uid last_save; /* that was acknowledged, since it started or resumed */
    struct read_back *read_back;
    struct predecessors predecessors;
    struct map repaired;      /* the damaged locations that repair_after_save has dealt with */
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

static inline bool run_has_nodes(const ckpt_run *run)
{
    return run->nodes.map.count > 0;
}

/* Whether this rank writes the log of the store that it sees. */
static inline bool run_leads_store(const ckpt_run *run)
{
    return run_has_nodes(run) ? run->nodes.map.place == 0 : run->group.comm.rank == 0;
}

static inline bool run_is_blind(const ckpt_run *run)
{
    return run->part_number == run->part_count;
}

/* As run_check, for calls that use the store without the other ranks. */
int run_check_sees(const ckpt_run *run);

static inline bool run_is_job(const ckpt_run *run)
{
    return !(run->options.flags & CKPT_RUN_IMPORT);
}

#endif
