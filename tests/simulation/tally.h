/* Counts of what the seeds have brought about. A check of something that never happens is none. */
#ifndef TESTS_SIMULATION_TALLY_H
#define TESTS_SIMULATION_TALLY_H

#include <stdbool.h>

#define EVENTS(X)                                                      \
    X(REUSE, "a save reuses a chunk")                                  \
    X(REPEAT, "a step is saved again with the same contents")          \
    X(REVISION, "a step is saved again with other contents")           \
    X(HOLD, "a save is held")                                          \
    X(HOLD_ENDS, "a higher step ends a hold")                          \
    X(HOLD_REMOVED, "a person removes a held save")                    \
    X(RECOVERY, "a resume adopts a save")                              \
    X(LEASE, "a load outlasts its checkpoint's removal")               \
    X(KEPT_BEFORE_NAN, "a fallback is kept for a metric")              \
    X(KEPT_FOR_ROLLBACK, "a fallback is kept for a rollback")          \
    X(KEPT_FOR_PARTS, "a fallback is kept for its parts")              \
    X(CHAIN, "a chunk is stored as a chain")                           \
    X(KEPT_AS_SPARE, "a spare is kept")                                \
    X(POLICY_CHANGED, "a person changes a policy")                     \
    X(POLICY_SURVIVES, "that policy survives a restart of the script") \
    X(PACK_DELETED, "a pack is deleted")                               \
    X(PACK_ROTS, "a pack rots")                                        \
    X(PACK_PUT_BACK, "a pack is put back")                             \
    X(LOSS_FOUND, "a save finds a pack lost or rotten")                \
    X(ROT_OUTLIVED, "a long job gets past rot in what it reuses")      \
    X(MARK, "a checkpoint is marked as damaged")                       \
    X(MARK_CLEARS, "a mark clears")                                    \
    X(REPAIRING, "a job mends an older checkpoint")                    \
    X(FALLS_BACK, "a damaged checkpoint is passed over")               \
    X(LIVE_COPY, "a store changes while it is copied")                 \
    X(COPY_RECOVERS, "a resume in the copy finds what its log lacks")  \
    X(HALF_COPY, "a resume refuses a half-copied store")               \
    X(PURGE, "a store is purged by age")                               \
    X(PURGE_UNDER_JOB, "a job saves on after a purge")                 \
    X(WIPE, "a store that is wiped under a job gets its policy again") \
    X(REPAIR, "a repair finds a checkpoint that a resume could not")   \
    X(WHOLE_SYNC, "a sync of whole runs delivers a checkpoint")        \
    X(NAMED_SYNC, "a sync of one checkpoint delivers it")              \
    X(SYNC_PRUNES, "a sync prunes")                                    \
    X(SYNC_RESTORES, "a sync restores what the archive had removed or lost")

#define CLUSTER_EVENTS(X)                                                           \
    X(NODES_SAVE, "several nodes save a checkpoint")                                \
    X(NODES_REPEAT, "several nodes save a step again with the same contents")       \
    X(NODES_REUSE, "a share reuses a chunk")                                        \
    X(LATE_METRIC, "a rank on another node than rank 0's scores a checkpoint")      \
    X(MIRRORED, "a checkpoint is reported as mirrored")                             \
    X(MIRRORED_EARLY, "the mirror commits a save before any node has")              \
    X(SHARE_ROTATES, "a policy removes a share")                                    \
    X(MIRROR_ROTATES, "the mirror's policy removes a checkpoint")                   \
    X(RESUME_REORDERED, "a job resumes on the same disks in another order")         \
    X(RESUME_MIXED, "a job resumes from disks and the mirror together")             \
    X(RESUME_ELSEWHERE, "a job resumes on wholly new disks")                        \
    X(RESUME_RESHARDED, "a job resumes at another world size")                      \
    X(RESUME_UNACKNOWLEDGED, "a job resumes a save that was never acknowledged")    \
    X(RESUME_WITHOUT_EXCHANGE, "several nodes resume without an exchange function") \
    X(RESUME_FALLS_BACK, "a resume falls back for a missing share")                 \
    X(RESUME_REFUSED, "a resume refuses to start afresh")                           \
    X(SET_ASIDE, "a stale disk's checkpoint is set aside")                          \
    X(FENCED, "a job is fenced")                                                    \
    X(YIELDED, "a job that could not reach the mirror yields")                      \
    X(DISK_REFUSES, "a save fails on a full or read-only disk")                     \
    X(DISK_WIPED, "a disk that holds a checkpoint is wiped")                        \
    X(DELIVERED, "a drain delivers a share")                                        \
    X(DRAIN_COMMITS, "a drain joins the shares of a checkpoint")                    \
    X(DRAIN_BESIDE_JOB, "a drain commits while a successor is running")             \
    X(SENT_AGAIN, "a checkpoint that has lost a pack in the mirror is sent again")  \
    X(REMOVED_EVERYWHERE, "a checkpoint is removed everywhere")

enum event {
#define X(name, text) name,
    EVENTS(X) CLUSTER_EVENTS(X)
#undef X
};

void tally(enum event event, bool happens);

/* Prints the counts of one kind of scenario to stderr, and gives whether each is above 0. */
bool tally_report(bool of_clusters);

#endif
