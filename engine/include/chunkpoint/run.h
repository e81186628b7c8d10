/* A training job: its run, its saves, and its ranks, GPUs and nodes. Include chunkpoint.h. */
#ifndef CHUNKPOINT_RUN_H
#define CHUNKPOINT_RUN_H

#include <chunkpoint/comm.h>
#include <chunkpoint/store.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Runs ---- */

/* What a commit did. It is valid during the callback, and a later release may add fields. */
typedef struct ckpt_commit_event {
    const ckpt_info *saved;
    const ckpt_info *best;   /* by the run's first best rule, or NULL */
    const char *best_metric; /* NULL with `best` */
    double best_value;
    size_t best_count; /* how many checkpoints that rule now holds */
    size_t removed_count;
    uint64_t elapsed_us; /* since the save was submitted */
    uint64_t stall_us;   /* how much of that the submit has held rank 0's caller */
} ckpt_commit_event;

enum {
    /* Not a training job: saves come in any order, claim no generation and fence nobody. */
    CKPT_RUN_IMPORT = 1 << 0,
    /* Store the policy in `rules` even if it is empty. */
    CKPT_RUN_SET_POLICY = 1 << 1,
    /* Likewise for `mirror_rules`: the mirror then keeps everything. */
    CKPT_RUN_SET_MIRROR_POLICY = 1 << 2,
    /* Saves bring all pieces to a few writer ranks: see "Gathers" below. */
    CKPT_RUN_GATHER = 1 << 3,
    /* Each node may have a folder of its own, as it may with a mirror: see "Nodes" below. */
    CKPT_RUN_NODE_LOCAL = 1 << 4
};

typedef struct ckpt_run_options {
    uint32_t struct_size;
    uint32_t flags;
    const ckpt_comm *comm; /* NULL for one process; its `arg` must outlive the run */
    /* The run's policy from this job's first commit on. The stored one stays if there are no rules,
     * or if they are the same as the last job's, so a restart leaves a person's change alone. */
    const ckpt_rule *rules;
    size_t rule_count;
    int64_t every_steps, every_ms; /* for ckpt_run_due */
    /* Called on rank 0, on the save's thread, once a checkpoint is durable and before its operation
     * ends. It may use the store, and those functions of the run that say so. */
    void (*on_commit)(void *arg, const ckpt_commit_event *event);
    void *on_commit_arg;
    /* For ranks that cannot run collectives, whose `comm` has no all_gather: text that they share
     * and that no run has used before. Each piece must then be added by one rank only, and
     * "collective" functions act on their own rank alone. */
    const char *job;
    /* A second store, to which the ranks copy the run in the background. A checkpoint that the
     * mirror is to keep stays in this store until it has been copied. Refs and resumes look at both
     * stores, and a chunk that is damaged here is read from there. Every rank passes it. */
    ckpt_store *mirror;
    /* The run's policy in the mirror. Without rules it follows the run's, unless it has been given
     * its own. */
    const ckpt_rule *mirror_rules;
    size_t mirror_rule_count;
    /* For CKPT_RUN_GATHER, and the same on every rank. The writers are chosen among the ranks that
     * see rank 0's store; by default there is one on each node that does. The window is the memory
     * through which a rank sends and receives: at least 4 MiB, and by default 256 MiB. */
    uint64_t writers;
    uint64_t window_bytes;
} ckpt_run_options;

#define CKPT_RUN_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_run_options)

/* Collective. Checks that all ranks see one store, unless they gather or may be on nodes. The run
 * appears with its first save. A name is UTF-8 text without '@' or control characters. */
CKPT_API int ckpt_run_open(ckpt_run **run, ckpt_store *store, const char *name,
                           const ckpt_run_options *options);

/* Waits for the save in flight, as ckpt_op_wait does. A background failure that no ckpt_op_wait has
 * returned comes back once from the next ckpt_run_wait, ckpt_save_submit or ckpt_run_close. That
 * submit still starts its own save, whose result the next wait gives. */
CKPT_API int ckpt_run_wait(ckpt_run *run, int64_t timeout_ms);

/* Waits for the save in flight, then for the mirror: for up to the store's timeout if that keeps
 * failing. Check the result, which may be the last save's. The run is closed whatever it is. */
CKPT_API int ckpt_run_close(ckpt_run *run);

/* Starts an operation that ends once the save in flight has, and the mirror has all that it is to
 * keep, with the metrics, tags and attachments of this moment. If the mirror keeps failing, it
 * fails after the store's timeout. Only rank 0 reports such a failure, and the others wait for as
 * long as they have something to send: follow with ckpt_run_agree. */
CKPT_API int ckpt_run_await_mirror(ckpt_op **op, ckpt_run *run);

typedef struct ckpt_mirror_lag {
    uint32_t struct_size;
    uint64_t checkpoints;   /* committed here and still to be copied */
    uint64_t logical_bytes; /* of those */
    int64_t behind_ms;      /* the age of the oldest of those, or 0 */
    int64_t mirrored_step;  /* of the mirror's latest checkpoint, or -1 */
    int32_t status;         /* of the last attempt to copy; a failed one is tried again */
    char message[1024];
} ckpt_mirror_lag;

#define CKPT_MIRROR_LAG_INIT CKPT_STRUCT_INIT(ckpt_mirror_lag)

/* On rank 0. It does not touch the mirror, so it answers while that is down. */
CKPT_API int ckpt_run_mirror_lag(ckpt_mirror_lag *lag, ckpt_run *run);

/* Whether the mirror, as this rank last saw it, has all of the checkpoint with this id. It then
 * survives the loss of every disk. This does not touch the mirror either. */
CKPT_API int ckpt_run_is_mirrored(unsigned *mirrored, ckpt_run *run, const char *id);

/* Collective. Whether every_steps divides `step`, every_ms has passed since the last save, or any
 * rank requested a save. */
CKPT_API int ckpt_run_due(unsigned *due, ckpt_run *run, int64_t step);

/* As ckpt_store_list and ckpt_store_resolve, over the run's store and its mirror together. A run
 * that has yet to save lists as empty. `ref` is as for ckpt_run_checkpoint. They may be called by
 * on_commit. */
CKPT_API int ckpt_run_list(ckpt_list **list, ckpt_run *run, unsigned flags);
CKPT_API int ckpt_run_resolve(ckpt_list **list, ckpt_run *run, const char *ref, unsigned flags);

/* As ckpt_store_set_metrics and ckpt_store_attach, with a `ref` as for ckpt_run_checkpoint. One
 * rank's call is enough, and on_commit may make it. */
CKPT_API int ckpt_run_set_metrics(ckpt_run *run, const char *ref, const ckpt_metric *metrics,
                                  size_t count);
CKPT_API int ckpt_run_attach(ckpt_op **op, ckpt_run *run, const char *ref, const char *path,
                             const char *name);

/* Makes ckpt_run_due true until the next save. Safe in a signal handler and from any thread. */
CKPT_API void ckpt_run_request_save(ckpt_run *run);

/* Collective; rank 0's value counts. Whether a checkpoint at `step` with this value would enter the
 * best k of `metric` (NULL for the first best rule), counting the save in flight. */
CKPT_API int ckpt_run_would_be_best(unsigned *best, ckpt_run *run, const char *metric, double value,
                                    int64_t step);

/* Collective. Gives every rank the status and message of the lowest rank that failed, so that a
 * check made by the application stops all ranks together. */
CKPT_API int ckpt_run_agree(ckpt_run *run, int status);

/* ---- Saving ---- */

enum {
    /* Allow a step at or below the run's latest, or other tensors than it has, and replace a
     * checkpoint of the same step unless it is tagged or a base. */
    CKPT_SAVE_OVERWRITE = 1 << 0,
    /* Make no copy: submitting returns when the save has ended. */
    CKPT_SAVE_BLOCKING = 1 << 1,
    /* Saved only for its metric, so it takes no keep-last slot. */
    CKPT_SAVE_BEST_ONLY = 1 << 2
};

/* With several ranks, rank 0's options describe the checkpoint. */
typedef struct ckpt_save_options {
    uint32_t struct_size;
    uint32_t flags;
    const ckpt_metric *metrics;
    size_t metric_count;
    const char *const *tags;
    size_t tag_count;
    const char *metadata; /* JSON text */
    const char *base;     /* the address of a checkpoint to keep for as long as this one */
} ckpt_save_options;

#define CKPT_SAVE_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_save_options)

/* Does no I/O. Steps are 0 or more. A job's second save at one step is a checkpoint of its own,
 * which the step then names; if its contents are the same, it adds its metrics and tags to the
 * first. With several ranks, bad options fail ckpt_save_submit instead. */
CKPT_API int ckpt_save_begin(ckpt_save **save, ckpt_run *run, int64_t step,
                             const ckpt_save_options *options);

/* Copies the descriptions; the data is read by ckpt_save_submit. After a failure here, submitting
 * fails too, on every rank. Ranks that add the same piece share the work of writing it. */
CKPT_API int ckpt_save_add(ckpt_save *save, const ckpt_piece *pieces, size_t count);

/* Collective. Waits for the run's previous save, captures the data and returns: the memory is the
 * caller's again. Nobody sees the checkpoint until it is whole and durable, and then the operation
 * succeeds. Frees `save`, even on failure. `op` may be NULL. */
CKPT_API int ckpt_save_submit(ckpt_op **op, ckpt_save *save);

/* Frees a save in place of submitting it. */
CKPT_API void ckpt_save_discard(ckpt_save *save);

/* Collective. Begins, adds, submits without a copy, and returns the result. */
CKPT_API int ckpt_run_save(ckpt_run *run, int64_t step, const ckpt_piece *pieces, size_t count,
                           const ckpt_save_options *options);

/* ---- GPUs ----
 *
 * Device pieces go in the same calls as others. The calling thread's current device must be theirs,
 * and stay the same from the first ckpt_save_add or ckpt_load_add until the submit.
 *
 * A save copies what `device_stream` will have written by the point of the submit, into pinned
 * memory and on a stream of its own. The submit returns once `device_stream` has been told to wait
 * for the copy: work that is ordered after it may change or free the memory, and nothing else may
 * until the operation ends. The stream does not wait for CKPT_PIECE_DEFERRED pieces.
 *
 * A load writes after the work that `device_stream` had at the submit. Once the operation has
 * ended, the data is there for every stream. */

/* CKPT_OK if device pieces can be used. Otherwise CKPT_EUNSUPPORTED if the GPU module or the CUDA
 * Runtime is missing, or CKPT_EDEVICE if there is no driver or no device. */
CKPT_API int ckpt_device_check(void);

/* Makes a cudaStream_t wait until the run's latest save has copied all its device pieces. Call it
 * before the optimizer's step. It holds the caller only until the copies are queued, for which they
 * may need staging memory, and does nothing if there is no such save. If the stream cannot be made
 * to wait, the caller waits instead, and gets the error. */
CKPT_API int ckpt_run_fence(ckpt_run *run, void *device_stream);

/* ---- Gathers ----
 *
 * With CKPT_RUN_GATHER, ckpt_save_submit sends the pieces through the communicator to the writers,
 * which cut chunks from whole tensors. So the chunks are the same for any sharding, and only the
 * writers need the store. It returns once the data has arrived, CKPT_PIECE_DEFERRED or not.
 *
 * A rank that cannot see the store is "blind". If the run has any, ckpt_run_wait, ckpt_run_close
 * and ckpt_run_await_mirror are collective, and they and the next save or resume bring it the
 * outcome of a save. Until then, its ckpt_op_wait with CKPT_FOREVER gives CKPT_EUNKNOWN. A blind
 * rank cannot list, resolve, set metrics or attach. In a read-only run, no rank counts as blind
 * while the store is empty. */

typedef struct ckpt_role {
    uint32_t struct_size;
    uint32_t writers, blind_ranks; /* how many the run has */
    uint32_t writes, is_blind;     /* 1 or 0, for this rank */
    uint64_t nodes;                /* 1 if the ranks share one store */
    uint64_t node;                 /* this rank's, from 0 */
} ckpt_role;

#define CKPT_ROLE_INIT CKPT_STRUCT_INIT(ckpt_role)

CKPT_API int ckpt_run_role(ckpt_role *role, ckpt_run *run);

/* Collective. Loads, on all ranks together, from a checkpoint that their run opened or resumes. Any
 * rank may ask for any pieces, or none. ckpt_run_resume uses it for `pieces`.
 *
 * In a run that gathers it is the inverse: each chunk is read by one rank, and sent to all whose
 * pieces need it, while what different pieces want of one chunk fits in `window_bytes`. It is the
 * only way for a blind rank to load. In another run whose communicator has `exchange`, it brings
 * chunks from other nodes' disks, and reads once from remote storage what several ranks need. */
CKPT_API int ckpt_checkpoint_scatter(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces,
                                     size_t count);

/* ---- Nodes ----
 *
 * With a mirror or CKPT_RUN_NODE_LOCAL, the ranks need not see one folder. Those that see the same
 * are a node, and each node's disk gets its share of a checkpoint. The ranks learn that all the
 * shares are durable in ckpt_run_wait, ckpt_run_close, ckpt_run_await_mirror or the next save or
 * resume, which are then collective, or in a ckpt_run_due that finds them so. Until then,
 * ckpt_op_wait with CKPT_FOREVER gives CKPT_EUNKNOWN. on_commit runs in that call. */

/* Sends what a dead job has left on this disk to its runs' mirrors, or to the store at `to` unless
 * that is NULL. A share is held there for a week, and the drain that finds all of a checkpoint's
 * commits it. It claims no generation, and fences no job. The report is that of ckpt_store_sync,
 * with "delivered" for a share that waits for others. */
CKPT_API int ckpt_store_drain(ckpt_op **op, ckpt_store *store, const char *to);

#ifdef __cplusplus
}
#endif
#endif
