/* Chunkpoint: an embeddable checkpoint storage engine.
 *
 * A store holds runs, a run holds checkpoints, and a checkpoint holds tensors, blobs and files.
 *
 * Errors. Functions that return `int` return a ckpt_status, and ckpt_error_message() says why. On
 * failure an output handle is NULL. Callbacks that return `int` return one too, and set the message
 * with ckpt_error_set. The library never exits, prints or installs a signal handler.
 *
 * Ownership. Arguments are copied unless a comment says otherwise. Each close or free function
 * accepts NULL. Handles keep alive what they were opened from, so they close in any order. A call
 * that gives a ckpt_op has only started the work: wait for its result, then close it.
 *
 * Growth. Start a struct that has a `struct_size` from its CKPT_*_INIT. Zero is the default of each
 * field, and NULL options are all defaults. In an array, every element has the first one's size. A
 * later release may add fields at the end, and values to any enum; a flag or field that the linked
 * release lacks gives CKPT_EUNSUPPORTED.
 *
 * Threads. Stores, checkpoints and operations may be shared by threads. A run, a save or a load is
 * used by one thread at a time. Every rank must call a "collective" function, in the same order;
 * if it fails on one rank it fails on all.
 *
 * Fork. In a child process an inherited handle gives CKPT_EFORKED, and closing it does nothing. The
 * child may open the store again.
 *
 * Addresses. A checkpoint is "RUN@REF", or "RUN" for "RUN@latest". REF is a step, "latest", "best",
 * "best:METRIC", "best:METRIC:min", "best:METRIC:max", a tag, or 8 or more digits of an id. */
#ifndef CHUNKPOINT_CHUNKPOINT_H
#define CHUNKPOINT_CHUNKPOINT_H

#include <chunkpoint/comm.h>
#include <chunkpoint/status.h>
#include <chunkpoint/table.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPT_VERSION "0.1.0"

/* The version of the library that is linked. */
CKPT_API const char *ckpt_version(void);

/* Input past a limit gives CKPT_ELIMIT. */
enum {
    CKPT_MAX_DIMS = 32,
    CKPT_MAX_NAME_BYTES = 4096, /* of a tensor, blob or file */
    CKPT_MAX_LABEL_BYTES = 256, /* of a run, metric, tag or attachment */
    CKPT_MAX_ENTRIES = 4000000, /* tensors, blobs and files in one checkpoint */
    CKPT_MAX_METRICS = 10000,   /* metrics, and tags, given in one call */
    CKPT_MAX_RULES = 256,       /* in one policy */
    CKPT_MAX_METADATA_BYTES = 1 << 22,
    CKPT_MAX_RANKS = 1 << 20,
    CKPT_ID_SIZE = 33 /* 32 hex digits and a terminator */
};

typedef struct ckpt_store ckpt_store;
typedef struct ckpt_run ckpt_run;
typedef struct ckpt_save ckpt_save;
typedef struct ckpt_checkpoint ckpt_checkpoint;
typedef struct ckpt_load ckpt_load;
typedef struct ckpt_list ckpt_list;
typedef struct ckpt_op ckpt_op;
typedef struct ckpt_watch ckpt_watch;
typedef struct ckpt_weights ckpt_weights;

/* ---- Tensors ---- */

typedef enum ckpt_dtype {
    CKPT_DTYPE_NONE = 0,
    CKPT_BOOL = 1,
    CKPT_U8 = 2,
    CKPT_I8 = 3,
    CKPT_U16 = 4,
    CKPT_I16 = 5,
    CKPT_U32 = 6,
    CKPT_I32 = 7,
    CKPT_U64 = 8,
    CKPT_I64 = 9,
    CKPT_F16 = 10,
    CKPT_BF16 = 11,
    CKPT_F32 = 12,
    CKPT_F64 = 13,
    CKPT_C64 = 14,
    CKPT_C128 = 15,
    CKPT_F8_E4M3 = 16,
    CKPT_F8_E5M2 = 17,
    CKPT_F8_E8M0 = 18,
    CKPT_F8_E4M3FNUZ = 19,
    CKPT_F8_E5M2FNUZ = 20,
    CKPT_F4 = 21,
    CKPT_F6_E2M3 = 22,
    CKPT_F6_E3M2 = 23
} ckpt_dtype;

/* Names are those of safetensors ("BF16"), and are parsed in either case. An unknown dtype gives
 * NULL, CKPT_DTYPE_NONE or 0. */
CKPT_API const char *ckpt_dtype_name(ckpt_dtype dtype);
CKPT_API ckpt_dtype ckpt_dtype_parse(const char *name);
CKPT_API unsigned ckpt_dtype_bits(ckpt_dtype dtype);

/* Each kind has its own names. Blobs and files read as one-dimensional CKPT_U8 tensors. */
typedef enum ckpt_kind {
    CKPT_TENSOR = 0,
    CKPT_BLOB = 1,
    CKPT_FILE = 2 /* a blob named by a relative path, which export writes as a file */
} ckpt_kind;

enum {
    /* The piece is elements [first, first + count) of the flattened tensor. */
    CKPT_PIECE_FLAT = 1 << 0,
    /* Each rank has its own entry of this name: RNG state, a data cursor. */
    CKPT_PIECE_PER_RANK = 1 << 1,
    /* Copies on several ranks may differ, and the lowest rank's is saved: BatchNorm statistics.
     * Without this flag, differing copies fail the save. */
    CKPT_PIECE_LOWEST_RANK = 1 << 2,
    /* A hint that the values will not change, so they are packed apart from those that will. */
    CKPT_PIECE_FROZEN = 1 << 3,
    /* `data` is memory of the calling thread's current CUDA device: see "GPUs" below. */
    CKPT_PIECE_DEVICE = 1 << 4,
    /* For a device piece of a save: it will not change before ckpt_run_fence is called, so its
     * stream need not wait for the copy until then. */
    CKPT_PIECE_DEFERRED = 1 << 5
};

/* Supplies (for a save) or takes (for a load) `size` bytes at `offset` of a piece's row-major
 * bytes. It is called from several threads at once, in any order. `bytes` may have any alignment,
 * and in a load it must not be changed. */
typedef int (*ckpt_stream_fn)(void *arg, uint64_t offset, void *bytes, size_t size);

/* All or part of a tensor, and the memory that holds it or is to receive it.
 *
 * A piece is the whole tensor, a box (`offset` and `extent`) or a flat range. The pieces of a save,
 * over all ranks, must tile each tensor. Pieces of dtypes narrower than a byte must start and end
 * their rows on whole bytes, and take no strides. */
typedef struct ckpt_piece {
    uint32_t struct_size;
    uint32_t flags;
    const char *name;
    ckpt_kind kind;
    ckpt_dtype dtype; /* a load checks it unless it is 0 */
    uint32_t ndim;
    uint32_t rank;         /* for a load with CKPT_PIECE_PER_RANK: whose entry */
    const int64_t *shape;  /* of the whole tensor; a load checks it unless it is NULL */
    const int64_t *offset; /* of a box; NULL with an extent means the origin */
    const int64_t *extent;
    int64_t first, count;
    const int64_t *strides; /* in elements, one for each dimension of a box or whole tensor and one
                               for a flat range; NULL for row-major */
    void *data;             /* the piece's first element; may be NULL if it has none */
    uint64_t size;         /* in bytes: the length of a saved blob or file. Elsewhere, if not 0, the
                              room at `data`, which is checked for row-major pieces */
    ckpt_stream_fn stream; /* in place of `data` */
    void *stream_arg;
    void *device_stream; /* a cudaStream_t, the same for all device pieces of a save or load */
} ckpt_piece;

#define CKPT_PIECE_INIT CKPT_STRUCT_INIT(ckpt_piece)

/* ---- Operations ---- */

typedef struct ckpt_progress {
    uint32_t struct_size;
    uint64_t done_bytes, total_bytes; /* before compression; the total may grow while it runs */
    uint64_t written_bytes;           /* put in storage by this process */
    uint64_t read_bytes;              /* of packs, fetched from storage */
    uint64_t reused_bytes;            /* of total_bytes, found to be stored already */
    uint64_t freed_bytes;
    uint64_t stall_us; /* how long submitting a save held the caller */
    uint64_t elapsed_us;
    char id[CKPT_ID_SIZE]; /* the checkpoint that a finished save or import made */
} ckpt_progress;

#define CKPT_PROGRESS_INIT CKPT_STRUCT_INIT(ckpt_progress)
#define CKPT_FOREVER (-1)

/* Returns the operation's result and sets its message, or CKPT_EPENDING after `timeout_ms`, which
 * may be 0 or CKPT_FOREVER. A captured save whose storage is stuck in a system call gives
 * CKPT_ETIMEDOUT, and so does every later save of its run until that call returns. */
CKPT_API int ckpt_op_wait(ckpt_op *op, int64_t timeout_ms);

/* Asks the operation to stop, and does not wait. A save that has committed still succeeds. */
CKPT_API void ckpt_op_cancel(ckpt_op *op);

/* Fills in `progress`, which starts as CKPT_PROGRESS_INIT, during the operation or after it. */
CKPT_API int ckpt_op_progress(ckpt_progress *progress, ckpt_op *op);

/* Why it failed, or "" if it has not. The handle owns the text. */
CKPT_API const char *ckpt_op_error(ckpt_op *op);

/* The findings of a finished operation, also of a failed one; else NULL. The handle owns them. */
CKPT_API const ckpt_table *ckpt_op_report(ckpt_op *op);

/* Waits for the operation to end, except a captured save, which goes on under its run. */
CKPT_API void ckpt_op_close(ckpt_op *op);

/* ---- Stores ---- */

enum {
    /* Give CKPT_ENOTFOUND if there is no store at the address, as after a typing mistake. */
    CKPT_STORE_MUST_EXIST = 1 << 0,
    /* Write nothing to the store, not even a note of damage. */
    CKPT_STORE_READ_ONLY = 1 << 1,
    CKPT_STORE_NO_COMPRESSION = 1 << 2,
    /* Resolve "latest", "best" and tags although the log is damaged and may be hiding a change. */
    CKPT_STORE_FORCE = 1 << 3,
    /* Saves and imports store a chunk that has changed little as a delta from its last version.
     * Reading needs no flag. */
    CKPT_STORE_DELTAS = 1 << 4
};

typedef struct ckpt_store_options {
    uint32_t struct_size;
    uint32_t flags;
    /* For copying, hashing and coding; at most 64 are used. The default is one for each core, up to
     * 8, where the ranks of a run on one host divide its cores unless they gather. */
    uint32_t threads;
    /* The most buffer memory that one run's saves use, at least 16 MiB. A larger state holds the
     * caller until the rest fits. Default: one copy of the state, plus buffers for writing. */
    uint64_t staging_bytes;
    uint64_t min_free_bytes; /* refuse a save that would leave less free space than this */
    int64_t timeout_ms;      /* for one storage call, or a silent rank; default 10 minutes */
} ckpt_store_options;

#define CKPT_STORE_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_store_options)

/* `address` is a path or a URL whose scheme has a backend. Opening writes nothing: a store that
 * does not exist yet reads as empty, and is created by the first write. */
CKPT_API int ckpt_store_open(ckpt_store **store, const char *address,
                             const ckpt_store_options *options);

/* The last handle to close waits for background cleanup. */
CKPT_API void ckpt_store_close(ckpt_store *store);

/* Takes the oldest waiting warning, such as a resume that fell back, into `text`. Returns 1 if
 * there was one, else 0. The newest 64 are kept; 1024 bytes hold any of them. */
CKPT_API unsigned ckpt_store_next_warning(ckpt_store *store, char *text, size_t size);

/* ---- Listing ---- */

typedef struct ckpt_metric {
    const char *name;
    double value; /* NaN and infinities are kept, and never rank */
} ckpt_metric;

typedef enum ckpt_state {
    CKPT_STATE_LIVE = 0,
    CKPT_STATE_DAMAGED = 1,
    CKPT_STATE_REMOVED = 2
} ckpt_state;

/* The library owns these, and a later release may add fields at the end. */
typedef struct ckpt_info {
    const char *id;
    const char *run;
    int64_t step;
    uint64_t generation; /* a run's checkpoints order by generation, then step */
    ckpt_state state;
    uint32_t world_size;
    int64_t created_ms, removed_ms; /* since 1970; removed_ms is 0 until then */
    uint64_t logical_bytes;         /* of its tensors, blobs and files */
    uint64_t new_bytes;             /* that its save added to the store as packs */
    const char *parent;             /* the id that it continued from, or NULL */
    const char *base;               /* "RUN@ID" of the checkpoint that it needs, or NULL */
    const char *metadata;           /* JSON text, or NULL */
    const ckpt_metric *metrics;     /* by name */
    size_t metric_count;
    const char *const *tags;
    size_t tag_count;
    const char *const *attachments; /* their names */
    size_t attachment_count;
    /* On one node's disk, this is share number `share`, from 0, of `share_count`, and `new_bytes`
     * is that node's. A count of 0 means a whole checkpoint. */
    uint32_t share, share_count;
} ckpt_info;

enum {
    CKPT_LIST_REMOVED = 1 << 0, /* include removed checkpoints */
    CKPT_LIST_METADATA =
        1 << 1, /* fill in `metadata`, at one read for each checkpoint that has any */
    /* For ckpt_store_list: `run` may be a pattern, and end in "@REF" for that one of each run. */
    CKPT_LIST_PATTERN = 1 << 2
};

/* The runs that a pattern matches, or with NULL all, by name. A pattern is a shell's, in which '*'
 * also matches '/', and a run's own name matches that run alone. No match gives CKPT_ENOTFOUND.
 * Columns: run. */
CKPT_API int ckpt_store_runs(ckpt_table **table, ckpt_store *store, const char *pattern);

/* Lists a run, or with NULL every run by name, oldest checkpoint first. */
CKPT_API int ckpt_store_list(ckpt_list **list, ckpt_store *store, const char *run, unsigned flags);

/* A list of the one checkpoint at `address`, without reading its manifest. Here and in
 * ckpt_checkpoint_open, a pattern before "@best" means the best checkpoint of all those runs. */
CKPT_API int ckpt_store_resolve(ckpt_list **list, ckpt_store *store, const char *address,
                                unsigned flags);

/* An item lasts until the list is freed. An index out of range gives NULL. */
CKPT_API size_t ckpt_list_count(const ckpt_list *list);
CKPT_API const ckpt_info *ckpt_list_get(const ckpt_list *list, size_t index);
CKPT_API void ckpt_list_free(ckpt_list *list);

/* ---- Retention ---- */

typedef enum ckpt_rule_kind {
    CKPT_KEEP_LAST = 1,      /* the last `count` */
    CKPT_KEEP_LOWEST = 2,    /* the `count` with the lowest `metric`, from `from_step` on */
    CKPT_KEEP_HIGHEST = 3,   /* likewise, the highest */
    CKPT_KEEP_EVERY = 4,     /* steps that are multiples of `count` */
    CKPT_KEEP_YOUNGER = 5,   /* those saved within the last `count` seconds */
    CKPT_KEEP_UNMEASURED = 6 /* those still without `metric`, from `from_step` on */
} ckpt_rule_kind;

/* A policy is a union of rules. No rules, or a count of 0, keeps everything. The latest checkpoint,
 * tagged ones and bases in use are always kept. So is a fallback while newer checkpoints look
 * worse: the last before a metric turned non-finite, before a rollback, or before saves with fewer
 * parts. The first lowest or highest rule defines "best". */
typedef struct ckpt_rule {
    uint32_t struct_size;
    ckpt_rule_kind kind;
    int64_t count;
    const char *metric;
    int64_t from_step;
} ckpt_rule;

#define CKPT_RULE_INIT CKPT_STRUCT_INIT(ckpt_rule)

/* Replaces a run's policy, from its next commit or prune on. The run need not exist. */
CKPT_API int ckpt_store_set_policy(ckpt_store *store, const char *run, const ckpt_rule *rules,
                                   size_t count);

/* Columns: run, rule (as text), kind ("last", "lowest", "highest", "every", "younger" or
 * "unmeasured"), count, metric, from_step. NULL means every run. */
CKPT_API int ckpt_store_policy(ckpt_table **table, ckpt_store *store, const char *run);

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

/* ---- Loading ---- */

/* The library owns these, and a later release may add fields at the end. */
typedef struct ckpt_entry {
    const char *name;
    ckpt_kind kind;
    ckpt_dtype dtype;
    uint32_t ndim;
    int32_t rank; /* whose it is, for a per-rank entry; else CKPT_SHARED */
    const int64_t *shape;
    uint64_t size; /* in bytes */
} ckpt_entry;

#define CKPT_SHARED (-1)

/* Resolves the address once and reads the list of entries. Until it is closed, a lease keeps its
 * bytes although it is removed, if the store can be written to and has format 2. */
CKPT_API int ckpt_checkpoint_open(ckpt_checkpoint **checkpoint, ckpt_store *store,
                                  const char *address);

/* Opens files attached to a checkpoint, which may itself have been removed. */
CKPT_API int ckpt_checkpoint_open_attachment(ckpt_checkpoint **checkpoint, ckpt_store *store,
                                             const char *address, const char *name);

/* Collective. Opens the same checkpoint on every rank. `ref` is a REF of this run (NULL for the
 * latest) or any "RUN@REF". The run's next save need not hash again what is loaded from it. */
CKPT_API int ckpt_run_checkpoint(ckpt_checkpoint **checkpoint, ckpt_run *run, const char *ref);
CKPT_API void ckpt_checkpoint_close(ckpt_checkpoint *checkpoint);

/* What these return lasts until the checkpoint is closed. Entries are sorted by kind, name and
 * rank; one that is absent gives NULL. */
CKPT_API const ckpt_info *ckpt_checkpoint_info(const ckpt_checkpoint *checkpoint);
CKPT_API size_t ckpt_checkpoint_count(const ckpt_checkpoint *checkpoint);
CKPT_API const ckpt_entry *ckpt_checkpoint_entry(const ckpt_checkpoint *checkpoint, size_t index);
CKPT_API const ckpt_entry *ckpt_checkpoint_find(const ckpt_checkpoint *checkpoint, ckpt_kind kind,
                                                const char *name, int32_t rank);

/* How many bytes of packs its finished loads have fetched in this process. */
CKPT_API uint64_t ckpt_checkpoint_read_bytes(const ckpt_checkpoint *checkpoint);

/* Does no I/O. End it with ckpt_load_submit or ckpt_load_discard. */
CKPT_API int ckpt_load_begin(ckpt_load **load, ckpt_checkpoint *checkpoint);

/* Checks names, dtypes and shapes, and changes no data. The pieces need not match how the tensor
 * was saved, nor cover it, but a whole one needs a `shape` or a `size`. After a failure here,
 * submitting fails. */
CKPT_API int ckpt_load_add(ckpt_load *load, const ckpt_piece *pieces, size_t count);

/* Starts filling the pieces, whose memory must stay valid until the operation ends. Every chunk is
 * checked: damage gives CKPT_ECORRUPT and names the tensor, and the memory is then undefined. Frees
 * `load`, even on failure.
 *
 * Except from a checkpoint that a resume gave, it reads only what the memory does not hold yet,
 * judged by its bytes: nothing for an equal chunk, and the deltas for one that is some saves
 * behind.
 */
CKPT_API int ckpt_load_submit(ckpt_op **op, ckpt_load *load);

/* The same, but it changes no memory. What it has fetched and checked stays with the checkpoint, so
 * a load of the same pieces then needs no storage. The first `staging_bytes`, or by default 1 GiB,
 * are kept in memory, and the rest in a file under TMPDIR. */
CKPT_API int ckpt_load_prefetch(ckpt_op **op, ckpt_load *load);
CKPT_API void ckpt_load_discard(ckpt_load *load);

/* Begins, adds, submits and waits. */
CKPT_API int ckpt_checkpoint_load(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces,
                                  size_t count);

typedef enum ckpt_resume_mode {
    CKPT_RESUME_AUTO = 0, /* start fresh if the run has no checkpoint and none was named */
    CKPT_RESUME_MUST = 1, /* fail in that case */
    CKPT_RESUME_FRESH = 2 /* load nothing, and fail if the run has checkpoints */
} ckpt_resume_mode;

enum {
    /* Load an entry that is shorter than its piece's `size`, and leave the rest of that memory. */
    CKPT_RESUME_ALLOW_SHORTER = 1 << 0,
    /* Pass over saved entries that no piece names. Every rank must allow it. */
    CKPT_RESUME_ALLOW_UNUSED = 1 << 1
};

typedef struct ckpt_resume_options {
    uint32_t struct_size;
    ckpt_resume_mode mode;
    const char *ref;          /* as for ckpt_run_checkpoint; another run's makes this one a fork */
    const ckpt_piece *pieces; /* loaded first */
    size_t piece_count;
    /* Then called, if set, to load whatever depends on the checkpoint's contents. It is called on
     * all ranks or none. Returning CKPT_ECORRUPT on any rank tries the checkpoint before. */
    int (*restore)(void *arg, ckpt_checkpoint *checkpoint);
    void *restore_arg;
    uint32_t flags;
    /* "RUN@REF": what to fork from while this run has no checkpoint of its own, in any mode. With
     * it, `ref` must be "latest". A job that is started again then goes on from its own latest. */
    const char *start_from;
} ckpt_resume_options;

#define CKPT_RESUME_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_resume_options)

/* Collective. Loads a checkpoint and makes it the parent of the next save, which starts a new
 * generation. From "latest" it first commits a newer save that is whole and lacks only its commit.
 * It falls back past damaged checkpoints, with a warning; if none loads, or the store is half
 * copied, that is an error. `*resumed` is NULL after a fresh start; otherwise close it.
 *
 * Pieces that do not fit the checkpoint fail the resume before any memory changes, and with no
 * fallback. Beyond the checks of a load, CKPT_EINVAL refuses a whole piece without a `shape` whose
 * `size` is not the saved one, and saved entries that no rank's pieces name. Entries are left to
 * the caller if there is a `restore`, or if no rank gives any pieces. */
CKPT_API int ckpt_run_resume(ckpt_checkpoint **resumed, ckpt_run *run,
                             const ckpt_resume_options *options);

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

/* ---- Watching ---- */

enum {
    /* Skip to the newest checkpoint. Its `pieces` are prefetched on every rank before any changes,
     * so after a failure they hold what they did. Every rank passes it, and must see the store. */
    CKPT_WATCH_NEWEST = 1 << 0
};

/* With several ranks, rank 0's options choose the checkpoints. */
typedef struct ckpt_watch_options {
    uint32_t struct_size;
    const char *metric; /* pass over checkpoints that have it, so that a restart continues */
    int64_t from_step;
    /* A step in digits, or a tag. The watch ends once the run's latest checkpoint is at or past
     * that step or has that tag, and nothing is left to give. Later steps are not given. */
    const char *until;
    /* After waiting this long for one checkpoint the watch ends, or with `until` gives
     * CKPT_ETIMEDOUT. Default: no limit. */
    int64_t idle_ms;
    int64_t poll_ms; /* the longest pause between looks at the log; default 2 seconds */
    /* Loaded from each checkpoint, as for a resume. They must outlive the watch. */
    const ckpt_piece *pieces;
    size_t piece_count;
    int (*restore)(void *arg, ckpt_checkpoint *checkpoint);
    void *restore_arg;
    uint32_t flags;
} ckpt_watch_options;

#define CKPT_WATCH_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_watch_options)

/* Collective. Follows the run in its own store, and not in a mirror. Neither the store nor the run
 * need exist yet. A watch claims no generation, so the job that is saving goes on undisturbed. It
 * is used by the thread that uses the run. */
CKPT_API int ckpt_watch_open(ckpt_watch **watch, ckpt_run *run, const ckpt_watch_options *options);

/* Collective. Loads and gives the run's oldest checkpoint that has not been given yet, which the
 * caller closes, or NULL at the end. One that is damaged, or removed first, is passed over with a
 * warning. After `timeout_ms` it gives CKPT_EPENDING; after that or a failure it may be called
 * again. */
CKPT_API int ckpt_watch_next(ckpt_checkpoint **checkpoint, ckpt_watch *watch, int64_t timeout_ms);
CKPT_API void ckpt_watch_close(ckpt_watch *watch);

/* ---- Files in and out ---- */

enum {
    CKPT_IMPORT_RAW = 1 << 0 /* keep every file byte for byte, unparsed */
};

/* Reads weights in PyTorch's own formats, which the engine cannot; the Python package has one. It
 * is called on the operation's thread, and gives whole tensors and blobs as pieces that stay valid
 * until its next call or the operation's end. Columns of `files`: root and path (together, the name
 * for messages), format ("torch.save", "dcp.metadata", "dcp.data" or "zero"), prefix (for its
 * tensors' names; files that share one belong together), local (a path to open) and names (a JSON
 * array of the tensors that an index puts in the file, or null). */
typedef int (*ckpt_pickle_fn)(void *arg, const ckpt_table *files, const ckpt_piece **pieces,
                              size_t *count);

typedef struct ckpt_import_options {
    uint32_t struct_size;
    uint32_t flags;
    const ckpt_save_options *save;
    ckpt_pickle_fn read_pickles; /* without it, such weights give CKPT_EPICKLED */
    void *read_pickles_arg;
} ckpt_import_options;

#define CKPT_IMPORT_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_import_options)

/* Saves a safetensors file, a model folder, or any other file or folder as a checkpoint. The source
 * is a path, or an s3:// or hf:// address. It is checked before the store is touched. */
CKPT_API int ckpt_store_import(ckpt_op **op, ckpt_store *store, const char *source, const char *run,
                               int64_t step, const ckpt_import_options *options);

/* Imports each folder in `source` that is named for a step, such as checkpoint-500 or
 * global_step500, with the metrics that its trainer_state.json has for that step. Unless the save's
 * flags say to overwrite, a step that the run has is compared with its folder byte for byte, and
 * one that has been removed stays so. A folder that differs, is half-written or is refused is
 * skipped, and gives CKPT_EINCOMPLETE at the end. The save's options may hold no metrics or tags.
 * Report: folder, step, action ("imported", "present", "removed" or "skipped"), id, logical_bytes,
 * new_bytes, problem. */
CKPT_API int ckpt_store_import_run(ckpt_op **op, ckpt_store *store, const char *source,
                                   const char *run, const ckpt_import_options *options);

/* Attaches a file or folder to a checkpoint, live or removed, under `name` (NULL for the source's
 * own). It replaces an attachment of that name, and outlives the checkpoint's weights. */
CKPT_API int ckpt_store_attach(ckpt_op **op, ckpt_store *store, const char *address,
                               const char *source, const char *name);

enum {
    CKPT_EXPORT_OVERWRITE = 1 << 0, /* replace files that are in the way */
    /* Add the frozen tensors that a save left to its base. A model's folder always has them. */
    CKPT_EXPORT_WITH_BASE = 1 << 1
};

/* A save from Python describes its transformers and PEFT models. A folder of one has its weights
 * under the names that its library gives them on disk, with its config and tokenizer. */
typedef enum ckpt_export_format {
    /* The model whose prefix `strip` or `only` is, or with neither the state's only module, if it
     * is such a model and the destination is a folder. Otherwise as below. */
    CKPT_FORMAT_AUTO = 0,
    CKPT_FORMAT_SAFETENSORS = 1, /* the tensors under their stored names */
    CKPT_FORMAT_TRANSFORMERS = 2,
    CKPT_FORMAT_PEFT = 3,
    /* A torch.save file, and a torch.distributed.checkpoint folder. These give CKPT_EPICKLED. */
    CKPT_FORMAT_PT = 4,
    CKPT_FORMAT_DCP = 5
} ckpt_export_format;

typedef struct ckpt_export_options {
    uint32_t struct_size;
    uint32_t flags;
    const char *const *only; /* prefixes of the tensors to export; none means all */
    size_t only_count;
    const char *strip; /* a prefix to take off the names that have it, with a following . or / */
    /* Cast F16, BF16, F32 and F64 tensors to one of these, except scalars named "*.step". */
    ckpt_dtype dtype;
    uint64_t max_shard_bytes; /* default: the files that were imported, or shards of 5 GB */
    ckpt_export_format format;
} ckpt_export_options;

#define CKPT_EXPORT_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_export_options)

/* Writes one file if `destination` ends in ".safetensors", else a folder with the checkpoint's
 * files too. It is a path or an s3:// address. Nothing appears under its final name until it is
 * whole. With CKPT_FORMAT_AUTO, a name such as "X.pt" asks for a torch.save file, which only the
 * Python package writes: the call gives CKPT_EPICKLED. A name with the ending of any other format
 * than the one to be written, such as "X.gguf", gives CKPT_EINVAL. Report: path, bytes. */
CKPT_API int ckpt_checkpoint_export(ckpt_op **op, ckpt_checkpoint *checkpoint,
                                    const char *destination, const ckpt_export_options *options);

/* ---- Safetensors without a store ---- */

typedef struct ckpt_weights_options {
    uint32_t struct_size;
    uint32_t flags;     /* 0 */
    int64_t timeout_ms; /* for one storage call; default 10 minutes */
} ckpt_weights_options;

#define CKPT_WEIGHTS_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_weights_options)

/* Reads the headers of a safetensors file, an index or a model folder, at a path or an s3:// or
 * hf:// address. "ORG/REPO[/PATH]" means the Hub if nothing local is named ORG. Of a folder it
 * takes the weights that from_pretrained would, or failing those all, named as an import names
 * them. PyTorch's formats give CKPT_EPICKLED, and others CKPT_EUNSUPPORTED. Threads may share the
 * handle. */
CKPT_API int ckpt_weights_open(ckpt_weights **weights, const char *address,
                               const ckpt_weights_options *options);
CKPT_API void ckpt_weights_close(ckpt_weights *weights);

/* What these return lasts until the handle is closed. Entries are tensors, sorted by name; one that
 * is absent gives NULL. */
CKPT_API size_t ckpt_weights_count(const ckpt_weights *weights);
CKPT_API const ckpt_entry *ckpt_weights_entry(const ckpt_weights *weights, size_t index);
CKPT_API const ckpt_entry *ckpt_weights_find(const ckpt_weights *weights, const char *name);

/* The files' __metadata__ as one JSON object. Where they disagree on a key, the first wins. */
CKPT_API const char *ckpt_weights_metadata(const ckpt_weights *weights);

/* Checks the pieces as ckpt_load_add does, and starts filling them. Their memory must stay valid
 * until the operation ends. A Hub file of which they need three quarters is downloaded to the cache
 * and checked, as is one that the cache has already; of any other file, only their ranges are read,
 * which no checksum covers. */
CKPT_API int ckpt_weights_load(ckpt_op **op, ckpt_weights *weights, const ckpt_piece *pieces,
                               size_t count);

/* Identifies the weights in a file or folder by their bytes alone, so that neither a move nor a new
 * README changes it. A checkpoint knows a base at a path by this. Report: sha256. */
CKPT_API int ckpt_weights_digest(ckpt_op **op, const char *path);

/* ---- Changing checkpoints ---- */

/* Adds or replaces metrics. A removed checkpoint takes them too, by step or id. If the run has a
 * CKPT_KEEP_UNMEASURED rule for one of them, its policy is then applied. */
CKPT_API int ckpt_store_set_metrics(ckpt_store *store, const char *address,
                                    const ckpt_metric *metrics, size_t count);

/* A tag names one checkpoint of its run, so tagging another moves it. It is not a number, "latest"
 * or "best", and has no ':' or '@'. */
CKPT_API int ckpt_store_tag(ckpt_store *store, const char *address, const char *tag);
CKPT_API int ckpt_store_untag(ckpt_store *store, const char *address, const char *tag);

enum {
    CKPT_REMOVE_TAGGED = 1 << 0,     /* remove it although it is tagged */
    CKPT_REMOVE_EVERYWHERE = 1 << 1, /* from the run's mirror too, and so from its other disks */
    CKPT_REMOVE_LOCAL_ONLY = 1 << 2  /* leave the mirror's copy, from which a job may resume */
};

/* Removes a checkpoint, even on a full disk; its space comes back in the background. A base in use
 * is refused. A step or an id may also name a held save. A run that has a mirror needs one of the
 * last two flags. */
CKPT_API int ckpt_store_remove(ckpt_store *store, const char *address, unsigned flags);

/* Removes the attachment of this name. */
CKPT_API int ckpt_store_detach(ckpt_store *store, const char *address, const char *name);

enum {
    CKPT_PRUNE_DRY_RUN = 1 << 0
};

/* Applies the policy of a run, or with NULL of every run.
 * Columns: run, step, id, action ("keep" or "remove"), kept_by (the rules, or null). */
CKPT_API int ckpt_store_prune(ckpt_table **table, ckpt_store *store, const char *run,
                              unsigned flags);

/* ---- Upkeep ---- */

typedef struct ckpt_gc_options {
    uint32_t struct_size;
    /* Give up on a save that has been silent for this long; default: the time that it asked for.
     * One that is written whole is held, and otherwise a writer that is still alive fails cleanly.
     */
    int64_t silent_ms;
} ckpt_gc_options;

#define CKPT_GC_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_gc_options)

/* Deletes what no checkpoint, reader, or open or held save needs. It is safe beside any other use
 * of the store. A folder that cannot be cleaned is passed over, and gives its error at the end.
 * Report: action ("deleted", "aborted", "open", "held", "unknown" or "failed"), save, objects,
 * bytes. */
CKPT_API int ckpt_store_gc(ckpt_op **op, ckpt_store *store, const ckpt_gc_options *options);

/* Checks every chunk of a checkpoint against its hashes, or with NULL the whole store and its log.
 * Damage is recorded in the store and gives CKPT_ECORRUPT; a mark is cleared if the bytes are back.
 * A check of the whole store also compares the catalog with the log, and rebuilds it with a warning
 * if they differ. Report, a row for each finding: run, step, id, entry, object, problem. */
CKPT_API int ckpt_store_verify(ckpt_op **op, ckpt_store *store, const char *address);

/* Rebuilds a damaged log from the manifests, then repairs damaged checkpoints with good copies of
 * their chunks from this store or from `donor`, which may be NULL. Damage that remains gives
 * CKPT_ECORRUPT. Report: action, run, step, id, detail. */
CKPT_API int ckpt_store_repair(ckpt_op **op, ckpt_store *store, ckpt_store *donor);

enum {
    CKPT_SYNC_PRUNE = 1 << 0 /* afterwards, apply the destination's policy to the selected runs */
};

typedef struct ckpt_sync_options {
    uint32_t struct_size;
    uint32_t flags;
    const char *as; /* the name that the one selected run has in the destination */
} ckpt_sync_options;

#define CKPT_SYNC_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_sync_options)

/* Copies checkpoints that `destination` lacks or has lost, with their ids, order, bases, metrics,
 * tags and attachments. Each of `selection` is a run or a "RUN@REF"; none means everything. A whole
 * run that is new there gets its policy too. Only missing chunks are sent, each checked against its
 * SHA-256, and what an interrupted sync has sent is not sent again.
 *
 * It removes nothing, and skips what the destination has itself removed unless that is named or is
 * a base. A run there of the same name and another history gives CKPT_ECONFLICT. A damaged
 * checkpoint is passed over, and gives CKPT_ECORRUPT at the end. Report: action ("copied",
 * "restored", "updated", "skipped", "damaged" or "removed"), run, step, id, attachment, sent_bytes.
 */
CKPT_API int ckpt_store_sync(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                             const char *const *selection, size_t count);
CKPT_API int ckpt_store_sync_with(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                                  const char *const *selection, size_t count,
                                  const ckpt_sync_options *options);

/* ---- Questions ---- */

/* Compares two checkpoints from their manifests, and reads only chunks that were stored apart under
 * one checksum. Columns: name, kind, rank, change, bytes, changed_bytes. `change` is "same",
 * "changed", "added", "removed", "reshaped" (dtype or shape) or "resharded" (cut differently, so
 * some bytes cannot be compared; they count as changed). */
CKPT_API int ckpt_checkpoint_diff(ckpt_table **table, ckpt_checkpoint *from, ckpt_checkpoint *to);

/* Space by run, and in a last row whose run is null for the whole store. It counts only bytes that
 * are present. Columns:
 *
 *     run, checkpoints
 *     logical_bytes  the checkpoints as plain files
 *     stored_bytes   what they need here
 *     shared_bytes   the part of that which other runs need too
 *     dead_bytes     what ended saves left, and nothing needs
 *     held_bytes     what only held saves need; such a save is written whole, and has no outcome
 *     disk_bytes     stored, dead and held bytes, and those of saves under way. The last row adds
 *                    unknown saves, the log, its snapshots, and the catalog if it lies in the
 * store. A backend's hidden files, such as half-written objects, are not counted. held_saves
 * "STEP:ID" for each of a run's, with spaces between, or null
 */
CKPT_API int ckpt_store_usage(ckpt_table **table, ckpt_store *store);

/* The size of the live checkpoints after each change, as the log has it. Columns: time_ms,
 * logical_bytes, stored_bytes, which counts their packs whole, dead bytes included. */
CKPT_API int ckpt_store_history(ckpt_table **table, ckpt_store *store);

/* Runs one read-only SQL statement on the catalog, after bringing it up to date. Its views are the
 * interface; tables whose names start with '_' may change in any release. */
CKPT_API int ckpt_store_query(ckpt_table **table, ckpt_store *store, const char *sql);

/* The same, with a value for each of the statement's parameters. */
CKPT_API int ckpt_store_query_with(ckpt_table **table, ckpt_store *store, const char *sql,
                                   const ckpt_value *values, size_t count);

/* Brings the catalog up to date and gives its file, for other SQLite clients. The store owns the
 * text. */
CKPT_API int ckpt_store_catalog_path(const char **path, ckpt_store *store);

#ifdef __cplusplus
}
#endif
#endif
