/* Opening a store, listing it, and the policies of its runs. Include chunkpoint.h. */
#ifndef CHUNKPOINT_STORE_H
#define CHUNKPOINT_STORE_H

#include <chunkpoint/core.h>

#ifdef __cplusplus
extern "C" {
#endif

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
    CKPT_STORE_DELTAS = 1 << 4,
    /* Removals, cleanups, drains and syncs into the store report what they would do, and change
     * only this handle's view, which is of the moment when it opened. Saves are refused. */
    CKPT_STORE_DRY_RUN = 1 << 5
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
    /* How many of its tensors hold NaN, or -1 if its save did not look; and the first few names. */
    int64_t nan_count;
    const char *const *nan_tensors;
    size_t nan_tensor_count;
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
 * worse: the last before a metric turned non-finite or tensors NaN, before a rollback, or before
 * saves with fewer parts. The first lowest or highest rule defines "best". */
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
 * "unmeasured"), count, metric, from_step. `run` may be a pattern, and NULL means every run. */
CKPT_API int ckpt_store_policy(ckpt_table **table, ckpt_store *store, const char *run);

#ifdef __cplusplus
}
#endif
#endif
