/* Loading, resuming and watching. Include chunkpoint.h. */
#ifndef CHUNKPOINT_LOAD_H
#define CHUNKPOINT_LOAD_H

#include <chunkpoint/store.h>

#ifdef __cplusplus
extern "C" {
#endif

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

/* Whether its save found NaN in the entry at this index. */
CKPT_API unsigned ckpt_checkpoint_has_nan(const ckpt_checkpoint *checkpoint, size_t index);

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

#ifdef __cplusplus
}
#endif
#endif
